"""Activation recomputation, which is also called gradient checkpointing.

The forward pass keeps only the input of each layer, and the backward pass computes the rest again.
MindSpore's `Cell.recompute` creates a cycle in the graph when dropout is hashed, and a custom
`bprop` cannot return the gradients of weights. This module therefore applies the chain rule itself,
one stage at a time. A stage is the embedding, a layer, a final norm or the loss.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from mindspore import ParameterTuple, Tensor, nn, ops

from transformer.model.split_transformer import SplitTransformer
from transformer.training.step.loss import TransformerNetworkWithLoss


class _StageBackward(nn.Cell):
    """The backward pass of one stage.

    It takes the stage's inputs, followed by the gradient of the stage's output. It returns the
    gradients of the inputs and the gradients of `weights`.
    """

    def __init__(self, stage: nn.Cell, weights: list[Any]) -> None:
        super().__init__(auto_prefix=False)
        self.stage = stage
        self.weights = ParameterTuple(weights)
        self.has_weights = bool(weights)
        self.gradient = ops.GradOperation(True, self.has_weights, sens_param=True)

    def construct(self, *inputs_and_gradient: Any) -> Any:
        if self.has_weights:
            return self.gradient(self.stage, self.weights)(*inputs_and_gradient)
        return self.gradient(self.stage)(*inputs_and_gradient), ()


def _has_position_gradient(model: nn.Cell) -> bool:
    """Return False if the layers get no position encoding, or only the buckets of their biases."""
    return bool(model.decoder.has_position_encoding and not model.spec.has_layer_biases)


class _EmbeddingStage(nn.Cell):
    """The first stage of a stack. It returns the embeddings, and the position encoding if any."""

    def __init__(self, model: nn.Cell, is_encoder: bool) -> None:
        super().__init__(auto_prefix=False)
        self.model = model
        self.is_encoder = is_encoder
        self.returns_position_encoding = _has_position_gradient(model)

    def construct(
        self, ids: Tensor, mask: Tensor, dropout_seed: Tensor | None
    ) -> tuple[Tensor, ...]:
        stack = self.model.encoder if self.is_encoder else self.model.decoder
        table = self.model.source_table() if self.is_encoder else self.model.target_table()
        states = stack.embed(table, ids, mask, dropout_seed)
        return (
            (states, stack.position_encoding(mask)) if self.returns_position_encoding else (states,)
        )


class _LayerStage(nn.Cell):
    """One layer, with each tensor as an input of its own, so that each gets a gradient."""

    def __init__(self, layer: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.layer = layer

    def construct(
        self,
        states: Tensor,
        self_mask: Tensor,
        position_encoding: Tensor | None,
        memory: Tensor | None,
        cross_mask: Tensor | None,
        dropout_seed: Tensor | None,
    ) -> Tensor:
        metadata = (self_mask, position_encoding, cross_mask)
        return self.layer(states, metadata, memory, dropout_seed)[0]


class _FinishStage(nn.Cell):
    """The last stage of the encoder, which applies its final norm."""

    def __init__(self, stack: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.stack = stack

    def construct(self, states: Tensor) -> Tensor:
        return self.stack.finish(states)


class _LossStage(nn.Cell):
    """The last stage. It applies the decoder's final norm, and returns (scaled loss, loss)."""

    def __init__(self, network: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.network = network

    def construct(self, states: Tensor, factor: Tensor, labels: Tensor, mask: Tensor) -> Any:
        model = self.network.transformer
        states, table = model.logit_factors(model.decoder.finish(states))
        loss = self.network.loss(states, table, labels, mask)
        return loss * factor, ops.stop_gradient(loss)


class _RecomputedStack(nn.Cell):
    """The forward and backward pass of an encoder or a decoder, without its final norm.

    `claim_weights` returns the trainable weights whose names start with the given prefixes. The
    inputs `memory` and `source_mask` are None if there is no cross-attention.
    """

    def __init__(
        self, model: nn.Cell, is_encoder: bool, claim_weights: Callable[..., list[Any]]
    ) -> None:
        super().__init__(auto_prefix=False)
        name = "encoder" if is_encoder else "decoder"
        table_side = "source" if is_encoder and not model.share_embeddings else "target"
        self.stack = getattr(model, name)
        self.has_position_gradient = _has_position_gradient(model)
        # A position encoding that is None has no entry in the gradients of a layer's inputs.
        self.memory_index = 2 + self.stack.has_position_encoding
        self.depth = len(self.stack.layers)
        self.recomputes_dropout = model.backend.recomputes_dropout
        self.embedding_stage = _EmbeddingStage(model, is_encoder)
        # The last layer comes first, because `backward` returns the gradients in that order.
        self.layers = nn.CellList(
            [
                _StageBackward(
                    _LayerStage(self.stack.layers[index]), claim_weights(f"{name}.layers.{index}.")
                )
                for index in reversed(range(self.depth))
            ],
            auto_prefix=False,
        )
        prefixes = (f"{table_side}_embedding", f"{name}.embedding.", f"{name}.relative_bias.")
        self.embedding_backward = _StageBackward(self.embedding_stage, claim_weights(*prefixes))

    def construct(
        self,
        ids: Tensor,
        mask: Tensor,
        memory: Tensor | None,
        source_mask: Tensor | None,
        dropout_seed: Tensor | None,
    ) -> Any:
        """Return the saved states and the attention metadata.

        The saved states are the input of each layer, followed by the output of the last layer.
        """
        states = self.embedding_stage(ids, mask, dropout_seed)[0]
        metadata = self.stack.metadata(mask, source_mask)
        memories = None if memory is None else (memory,) * self.depth
        return self.stack.run_layers(states, metadata, memories, dropout_seed)[0], metadata

    def backward(self, inputs: Any, outputs: Any, gradient: Tensor) -> Any:
        """Return the gradients of the weights, and the gradient of the memory or None.

        `inputs` and `outputs` are those of `construct`. `gradient` belongs to the output of the
        last layer.
        """
        ids, mask, memory, _, dropout_seed = inputs
        saved, metadata = outputs
        self_mask, position_encoding, cross_mask = metadata
        weight_grads: tuple[Tensor, ...] = ()
        position_grads: Any = (
            (ops.zeros_like(position_encoding),) if self.has_position_gradient else ()
        )
        memory_grad = None
        for index in range(self.depth):
            # These inputs wait for the gradient, so the compiler cannot reuse the forward pass.
            states = ops.depend(saved[self.depth - 1 - index], gradient)
            delayed_memory = None if memory is None else ops.depend(memory, gradient)
            if dropout_seed is not None and self.recomputes_dropout:
                dropout_seed = ops.depend(dropout_seed, gradient)
            input_grads, layer_grads = self.layers[index](
                states,
                self_mask,
                position_encoding,
                delayed_memory,
                cross_mask,
                dropout_seed,
                gradient,
            )
            weight_grads += layer_grads
            if self.has_position_gradient:
                position_grads = (position_grads[0] + input_grads[2],)
            if memory is not None:
                addend = input_grads[self.memory_index]
                memory_grad = addend if memory_grad is None else memory_grad + addend
            # The next layer waits until this layer has finished and has freed its activations.
            results = layer_grads + position_grads + (() if memory is None else (memory_grad,))
            gradient = ops.depend(input_grads[0], results) if results else input_grads[0]
        output_grads = (gradient,) + position_grads
        embedding_grads = self.embedding_backward(ids, mask, dropout_seed, output_grads)[1]
        return weight_grads + embedding_grads, memory_grad


class RecomputedGradients(nn.Cell):
    """Computes the loss and the gradients of `weights` with activation recomputation.

    A training cell uses it in place of `ms.value_and_grad`. It takes a loss factor and a batch,
    and returns `(scaled loss, loss), gradients`.
    """

    def __init__(self, network: TransformerNetworkWithLoss, weights: ParameterTuple) -> None:
        super().__init__(auto_prefix=False)
        self.network = network
        model = network.transformer
        name_by_id = {id(weight): name for name, weight in model.named_weights().items()}
        if isinstance(model, SplitTransformer):
            for entry in model.shard_copies:
                name_by_id[id(entry.copy)] = name_by_id[id(entry.shard)]
        names = [name_by_id[id(weight)] for weight in weights]
        # For each weight, this lists the indices of its gradients among those of all stages.
        gradient_indices: list[list[int]] = [[] for _ in weights]
        next_index = itertools.count()

        def claim_weights(*prefixes: str) -> list[Any]:
            """Return the weights of a stage. Call this in the order of the backward pass."""
            claimed = []
            for name, weight, indices in zip(names, weights, gradient_indices):
                if name.startswith(prefixes):
                    claimed.append(weight)
                    indices.append(next(next_index))
            return claimed

        table = model.spec.output_table_name
        head_weights = ParameterTuple(claim_weights("decoder.norm.", "output_bias", table))
        self.head_has_weights = len(head_weights) > 0
        self.has_encoder = model.has_encoder
        self.head = ops.value_and_grad(_LossStage(network), 0, head_weights or None, has_aux=True)
        self.decoder = _RecomputedStack(model, False, claim_weights)
        if self.has_encoder:
            self.encoder_norm = _StageBackward(
                _FinishStage(model.encoder), claim_weights("encoder.norm.")
            )
            self.encoder = _RecomputedStack(model, True, claim_weights)
        self.gradient_indices = tuple(tuple(indices) for indices in gradient_indices)

    def construct(self, factor: Tensor, *batch: Tensor) -> Any:
        model = self.network.transformer
        batch, source_dropout_seed, target_dropout_seed = self.network.with_dropout_seeds(batch)
        source_ids, source_mask, target_ids, target_mask, labels, label_mask = batch
        cross_inputs: Any = (None, None)
        if self.has_encoder:
            source = (source_ids, source_mask, None, None, source_dropout_seed)
            encoded = self.encoder(*source)
            cross_inputs = (model.encoder.norm(encoded[0][-1]), source_mask)
        target = (target_ids, target_mask) + cross_inputs + (target_dropout_seed,)
        decoded = self.decoder(*target)

        losses, head_grads = self.head(decoded[0][-1], factor, labels, label_mask)
        states_grad, stage_grads = head_grads if self.head_has_weights else (head_grads, ())
        decoder_grads, memory_grad = self.decoder.backward(target, decoded, states_grad)
        stage_grads += decoder_grads
        if self.has_encoder:
            input_grads, norm_grads = self.encoder_norm(encoded[0][-1], memory_grad)
            stage_grads += norm_grads + self.encoder.backward(source, encoded, input_grads[0])[0]

        gradients: tuple[Tensor, ...] = ()
        for indices in self.gradient_indices:  # Up to three stages use a shared token table.
            summed = stage_grads[indices[0]]
            for index in indices[1:]:
                summed = summed + stage_grads[index]
            gradients += (summed,)
        return losses, gradients
