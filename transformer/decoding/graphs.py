"""The graphs for inference: the encoder, one decoding step, and scoring. Exports hold them too.

In shapes, B is sentences, N = B * beam is hypotheses, S is the source length, T is the slots of the
KV cache, H is heads, D is the head size and V is the vocabulary size.
"""

from __future__ import annotations

import mindspore as ms
from mindspore import Tensor, nn, ops

from transformer.kernels.basic_ops import cast, reshape, row_sums
from transformer.kernels.losses import Objective, TokenLosses
from transformer.kernels.projection import OutputProjection
from transformer.model.transformer import Transformer


class EncoderGraph(nn.Cell):
    """Encodes sources [B, S] into each decoder layer's cross-attention keys and values.

    Each output is [B, H, S, D]. For a decoder-only model, the sources are prompts that are padded
    on the left. The outputs are then the prompts' self-attention keys and values, which start the
    KV cache.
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
        mask = decoder.self_mask(source_mask)
        position_encoding = decoder.position_encoding(source_mask)
        for layer in decoder.layers:
            outputs += layer.self_attention.prompt_keys_and_values(
                states, source_ids.shape[0], position_encoding
            )
            states = layer(states, mask, position_encoding, None)
        return outputs


class StepGraph(nn.Cell):
    """Runs one decoding step for every hypothesis.

    `tokens` and `parents` are [N], and `position` is [1]. `tensors` holds the outputs of
    `EncoderGraph` if the model has an encoder, and then each layer's cached keys and values, [N, H,
    T, D]. Hypothesis n continues from row `parents[n]` of the cache.

    The outputs are the log-probabilities [N, V], the updated cache, and the log-sum-exp of the
    logits [N, 1].
    """

    def __init__(self, model: Transformer) -> None:
        super().__init__(auto_prefix=False)
        self.model = model
        self.depth = model.spec.decoder_layers
        self.memory_count = 2 * self.depth if model.has_encoder else 0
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
        # The slot at `position` takes the new token, whose index is T. The other slots stay.
        slot_sources = ops.select(slots == position, ops.zeros_like(slots) + slots[-1:] + 1, slots)
        prepare = decoder.layers[0].self_attention.step_attention.prepare
        visible = reshape(cast(slots <= position, ms.float32), (1, -1))
        positions = position
        if not self.model.has_encoder:
            starts = self._prompt_starts(source_mask, tokens)
            visible = visible * cast(starts <= slots, ms.float32)  # [N, T]
            # A row whose sentence is finished may run past the last position.
            positions = ops.minimum(position - reshape(starts, (-1,)), self.last_position)
        self_mask = prepare(ops.expand_dims(visible, 1))
        position_encoding = (
            decoder.relative_bias(position, slots) if decoder.has_position_encoding else None
        )
        if self.adds_bias:
            self_mask = self_mask + position_encoding
        cross_mask = prepare(ops.expand_dims(cast(source_mask > 0, ms.float32), 1))

        states = decoder.embedding(self.model.target_embedding, tokens, positions, None)
        new_cache: tuple[Tensor, ...] = ()
        for index in range(self.depth):
            layer = decoder.layers[index]
            keys = ops.gather(cache[2 * index], parents, 0)
            values = ops.gather(cache[2 * index + 1], parents, 0)
            states, keys, values = layer.self_attention.step(
                states, keys, values, slot_sources, self_mask, position_encoding
            )
            new_cache += (keys, values)
            if self.model.has_encoder:
                key, value = memory[2 * index], memory[2 * index + 1]
                states = layer.cross_attention.step(states, key, value, cross_mask)
            states = layer.feed_forward(states, None)
        table = self.projection.prepare_table(self.model.output_table())
        bias = self.model.output_bias if self.model.has_output_bias else None
        log_probs, logsumexp = self.projection(
            self.model.scale_final_states(decoder.norm(states)), table, bias
        )
        return (log_probs,) + new_cache + (logsumexp,)

    def _prompt_starts(self, source_mask: Tensor, tokens: Tensor) -> Tensor:
        """Return the cache slot [N, 1] of each hypothesis's first token, after the padding."""
        padding = cast(row_sums(cast(source_mask <= 0, ms.float32)), ms.int32)  # [B, 1]
        beams = reshape(tokens, (source_mask.shape[0], -1)) * 0
        return reshape(beams + padding, (-1, 1))


class ScoreGraph(nn.Cell):
    """Computes the loss of each label, [rows, length], without dropout or label smoothing."""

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
