"""The model as the graphs that decoding runs and that exports hold.

B sentences, N = B * beam hypotheses, S source length, T cache slots, H heads, D head size.
"""

from __future__ import annotations

import mindspore as ms
from mindspore import Tensor, nn, ops

from transformer.kernels.basic_ops import cast, reshape, row_sums
from transformer.kernels.losses import Objective, TokenLosses
from transformer.kernels.projection import OutputProjection
from transformer.model.transformer import Transformer


class EncoderGraph(nn.Cell):
    """Sources [B, S] to each decoder layer's cross-attention key and value, [B, H, S, D].

    With no encoder the sources are prompts, padded on the left, and these are their own keys and
    values: the cache that the steps go on from.
    """

    def __init__(self, model: Transformer) -> None:
        super().__init__(auto_prefix=False)
        self.model = model

    def construct(self, source_ids: Tensor, source_mask: Tensor) -> tuple[Tensor, ...]:
        decoder = self.model.decoder
        outputs: tuple[Tensor, ...] = ()
        if self.model.has_encoder:
            states = self.model.encode(source_ids, source_mask, None)
            for layer in decoder.layers:
                outputs += layer.cross_attention.project_memory(states, source_ids.shape[0])
            return outputs
        states = decoder.embed(self.model.target_embedding, source_ids, source_mask, None)
        mask, distances = decoder.self_mask(source_mask), decoder.distances(source_mask)
        for layer in decoder.layers:
            outputs += layer.self_attention.start_cache(states, source_ids.shape[0], distances)
            states = layer(states, mask, distances, None)
        return outputs


class StepGraph(nn.Cell):
    """One token more for each hypothesis. Returns log-probabilities [N, V], the new cache, and the
    logits' log-sum-exp [N, 1].

    `tokens` and `parents` are [N] and `position` is [1]. `tensors` holds an encoder's outputs,
    then each layer's cached keys and values, [N, H, T, D]. Hypothesis n goes on from row
    `parents[n]` of the cache.
    """

    def __init__(self, model: Transformer) -> None:
        super().__init__(auto_prefix=False)
        self.model = model
        self.depth = model.spec.decoder_layers
        self.memory_count = 2 * self.depth * model.has_encoder
        self.last_position = model.spec.max_positions - 1
        self.projection = OutputProjection(
            model.spec.vocab_size, model.backend, *model.spec.logit_shape
        )
        self.adds_bias = model.spec.biases_attention

    def construct(
        self,
        tokens: Tensor,
        parents: Tensor,
        position: Tensor,
        source_mask: Tensor,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        decoder = self.model.decoder
        memory, cache = tensors[: self.memory_count], tensors[self.memory_count :]
        slots = cast(ops.range(0, cache[0].shape[2], 1), ms.int32)
        new_slots = ops.select(slots == position, ops.zeros_like(slots) + slots[-1:] + 1, slots)
        prepare = decoder.layers[0].self_attention.step_attention.prepare
        visible, positions = reshape(cast(slots <= position, ms.float32), (1, -1)), position
        if not self.model.has_encoder:
            starts = self._prompt_starts(source_mask, tokens)
            visible = visible * cast(starts <= slots, ms.float32)  # [N, T]
            # A row whose sentence is finished may run past the last position.
            positions = ops.minimum(position - reshape(starts, (-1,)), self.last_position)
        self_mask = prepare(ops.expand_dims(visible, 1))
        distances = decoder.relative_bias(position, slots) if decoder.has_distances else None
        if self.adds_bias:
            self_mask = self_mask + distances
        cross_mask = prepare(ops.expand_dims(cast(source_mask > 0, ms.float32), 1))

        states = decoder.embedding(self.model.target_embedding, tokens, positions, None)
        new_cache: tuple[Tensor, ...] = ()
        for index in range(self.depth):
            layer = decoder.layers[index]
            keys = ops.gather(cache[2 * index], parents, 0)
            values = ops.gather(cache[2 * index + 1], parents, 0)
            states, keys, values = layer.self_attention.step(
                states, keys, values, new_slots, self_mask, distances
            )
            new_cache += (keys, values)
            if self.model.has_encoder:
                key, value = memory[2 * index], memory[2 * index + 1]
                states = layer.cross_attention.step(states, key, value, cross_mask)
            states = layer.feed_forward(states, None)
        table = self.projection.narrow_table(self.model.output_table())
        bias = self.model.output_bias if self.model.has_output_bias else None
        log_probs, logsumexp = self.projection(self.model.scaled(decoder.norm(states)), table, bias)
        return (log_probs,) + new_cache + (logsumexp,)

    def _prompt_starts(self, source_mask: Tensor, tokens: Tensor) -> Tensor:
        """[N, 1]: the slot of each hypothesis's first token, after its prompt's padding."""
        padding = cast(row_sums(cast(source_mask <= 0, ms.float32)), ms.int32)  # [B, 1]
        beams = reshape(tokens, (source_mask.shape[0], -1)) * 0
        return reshape(beams + padding, (-1, 1))


class ScoreGraph(nn.Cell):
    """The training graph without dropout or smoothing: each label's loss, [rows, length]."""

    def __init__(self, model: Transformer) -> None:
        super().__init__(auto_prefix=False)
        self.model = model
        self.token_losses = TokenLosses(
            Objective(model.spec.vocab_size, 0.0, *model.spec.logit_shape), model.backend
        )

    def construct(
        self, source_ids: Tensor, source_mask: Tensor, inputs: Tensor, mask: Tensor, labels: Tensor
    ) -> Tensor:
        states, table = self.model.logit_factors(self.model(source_ids, source_mask, inputs, mask))
        losses = self.token_losses(states, table, reshape(labels, (-1, 1)))
        return reshape(losses, labels.shape)
