"""A backward pass that keeps only each layer's input, and computes the rest again.

MindSpore's own `Cell.recompute` makes a cycle in the graph out of hashed dropout, and a custom
`bprop` cannot reach weights. So the chain rule is spelt out here, one stage at a time.
"""

from __future__ import annotations

from typing import Any

from mindspore import ParameterTuple, Tensor, nn, ops

from transformer.training.step.loss import TransformerNetworkWithLoss


class _Backward(nn.Cell):
    """From a stage's inputs and its output's gradient to the gradients of inputs and weights."""

    def __init__(self, stage: nn.Cell, weights: list[Any]) -> None:
        super().__init__(auto_prefix=False)
        self.stage, self.weights, self.has_weights = stage, ParameterTuple(weights), bool(weights)
        self.gradient = ops.GradOperation(True, self.has_weights, sens_param=True)

    def construct(self, *inputs_and_gradient: Any) -> Any:
        if self.has_weights:
            return self.gradient(self.stage, self.weights)(*inputs_and_gradient)
        return self.gradient(self.stage)(*inputs_and_gradient), ()


class _Front(nn.Cell):
    """What a stack's layers start from: the states, and the distances if it has any."""

    def __init__(self, model: nn.Cell, is_encoder: bool) -> None:
        super().__init__(auto_prefix=False)
        self.model, self.is_encoder = model, is_encoder

    def construct(
        self, ids: Tensor, mask: Tensor, dropout_seed: Tensor | None
    ) -> tuple[Tensor, ...]:
        stack = self.model.encoder if self.is_encoder else self.model.decoder
        table = self.model.source_table() if self.is_encoder else self.model.target_embedding
        states = stack.embed(table, ids, mask, dropout_seed)
        return (states, stack.distances(mask)) if stack.has_distances else (states,)


class _Head(nn.Cell):
    def __init__(self, network: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.network = network

    def construct(self, states: Tensor, factor: Tensor, labels: Tensor, mask: Tensor) -> Any:
        model = self.network.transformer
        states, table = model.logit_factors(model.decoder.norm(states))
        loss = self.network.loss(states, table, labels, mask)
        return loss * factor, ops.stop_gradient(loss)


class _RecomputedStack(nn.Cell):
    """`context` is what a layer takes before the noise: nothing, or memory and its mask."""

    def __init__(self, model: nn.Cell, is_encoder: bool, owned: Any) -> None:
        super().__init__(auto_prefix=False)
        name = "encoder" if is_encoder else "decoder"
        own_table = "source" if is_encoder and not model.share_embeddings else "target"
        self.stack = getattr(model, name)
        self.has_distances, self.depth = self.stack.has_distances, len(self.stack.layers)
        # MindSpore's CPU operators keep 16 bytes an element for each hash; a kept mask takes 4.
        self.replays_dropout = model.backend.broadcasts_masks or model.backend.is_fused
        self.front = _Front(model, is_encoder)
        # In the order in which `backward` returns their weights' gradients.
        self.layers = nn.CellList(
            [
                _Backward(self.stack.layers[at], owned(f"{name}.layers.{at}."))
                for at in reversed(range(self.depth))
            ],
            auto_prefix=False,
        )
        prefixes = (f"{own_table}_embedding", f"{name}.embedding.", f"{name}.relative_bias.")
        self.front_backward = _Backward(self.front, owned(*prefixes))

    def construct(
        self, ids: Tensor, mask: Tensor, context: Any, dropout_seed: Tensor | None
    ) -> Any:
        """The input of each layer, then the output of the last; their mask and their distances."""
        kept: tuple[Tensor, ...] = self.front(ids, mask, dropout_seed)[:1]
        self_mask, distances = self.stack.self_mask(mask), self.stack.distances(mask)
        for layer in self.stack.layers:
            kept += (layer(kept[-1], self_mask, distances, *context, dropout_seed),)
        return kept, self_mask, distances

    def backward(self, inputs: Any, forward: Any, gradient: Tensor) -> Any:
        """The weights' gradients, and the memory's if there is one."""
        (ids, mask, context, dropout_seed), (kept, self_mask, distances) = inputs, forward
        of_weights: tuple[Tensor, ...] = ()
        of_distances: Any = (ops.zeros_like(distances),) if self.has_distances else ()
        of_memory = None
        for at in range(self.depth):
            # Waiting for the gradient is what keeps the compiler from reusing the forward pass.
            states = ops.depend(kept[self.depth - 1 - at], gradient)
            late = (ops.depend(context[0], gradient), context[1]) if context else ()
            if dropout_seed is not None and self.replays_dropout:
                dropout_seed = ops.depend(dropout_seed, gradient)
            of_inputs, own = self.layers[at](
                states, self_mask, distances, *late, dropout_seed, gradient
            )
            of_weights += own
            if self.has_distances:
                of_distances = (of_distances[0] + of_inputs[2],)
            if context:
                share = of_inputs[2 + len(of_distances)]  # an input that is None has no gradient
                of_memory = share if of_memory is None else of_memory + share
            # All of this layer is done, and so freed, before the next starts.
            done = own + of_distances + ((of_memory,) if context else ())
            gradient = ops.depend(of_inputs[0], done) if done else of_inputs[0]
        return of_weights + self.front_backward(
            ids, mask, dropout_seed, (gradient,) + of_distances
        )[1], of_memory


class RecomputedGradients(nn.Cell):
    """Takes and gives what `value_and_grad` of the scaled loss does in the training cells."""

    def __init__(self, network: TransformerNetworkWithLoss, weights: ParameterTuple) -> None:
        super().__init__(auto_prefix=False)
        self.network, model = network, network.transformer
        names = {id(weight): name for name, weight in model.named_weights().items()}
        order: list[int] = []  # for each gradient that a stage returns, the place of its weight

        def owned(*prefixes: str) -> list[Any]:
            places = [at for at, one in enumerate(weights) if names[id(one)].startswith(prefixes)]
            order.extend(places)
            return [weights[at] for at in places]

        tables = ("target_embedding",) if model.tie_output else ("output_embedding",)
        head_weights = ParameterTuple(owned("decoder.norm.", "output_bias", *tables))
        self.head_has_weights, self.has_encoder = len(head_weights) > 0, model.has_encoder
        self.head = ops.value_and_grad(_Head(network), 0, head_weights or None, has_aux=True)
        self.decoder = _RecomputedStack(model, False, owned)
        if self.has_encoder:
            self.encoder_norm = _Backward(model.encoder.norm, owned("encoder.norm."))
            self.encoder = _RecomputedStack(model, True, owned)
        self.shares = tuple(
            tuple(at for at, place in enumerate(order) if place == own)
            for own in range(len(weights))
        )

    def construct(self, factor: Tensor, *batch: Tensor) -> Any:
        model = self.network.transformer
        batch, source_dropout_seed, target_dropout_seed = self.network.with_dropout_seeds(batch)
        context: tuple[Tensor, ...] = ()
        if self.has_encoder:
            source = (batch[0], batch[1], (), source_dropout_seed)
            encoded = self.encoder(*source)
            cross_mask = model.decoder.attention_mask(batch[3], batch[1], False)
            context = (model.encoder.norm(encoded[0][-1]), cross_mask)
        target = (batch[2], batch[3], context, target_dropout_seed)
        decoded = self.decoder(*target)

        losses, of_head = self.head(decoded[0][-1], factor, batch[4], batch[5])
        gradient, found = of_head if self.head_has_weights else (of_head, ())
        of_decoder, of_memory = self.decoder.backward(target, decoded, gradient)
        found += of_decoder
        if self.has_encoder:
            of_states, of_norm = self.encoder_norm(encoded[0][-1], of_memory)
            found += of_norm + self.encoder.backward(source, encoded, of_states[0])[0]

        gradients: tuple[Tensor, ...] = ()
        for shares in self.shares:  # a table may be used in three places
            summed = found[shares[0]]
            for at in shares[1:]:
                summed = summed + found[at]
            gradients += (summed,)
        return losses, gradients
