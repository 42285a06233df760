"""The graphs of an export, which are the encoder and one decoding step, and the graph that scores.

In shapes, B is sentences, N = B * beam is hypotheses, S is the source length, T is the slots of the
KV cache, H is heads, D is the head size and V is the vocabulary size.
"""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

from transformer.kernels.attention import PortableAttention
from transformer.kernels.basic_ops import cast, reshape, row_sums
from transformer.kernels.dropout import NoDropout
from transformer.kernels.heads import AttentionHeads
from transformer.kernels.losses import Objective, TokenLosses
from transformer.kernels.projection import OutputProjection, whole_vocabulary_projection
from transformer.model.transformer import Transformer


class _PaddedAttention(nn.Cell):
    """The base class of the kernels for a cache of padded tensors. layers.py calls them."""

    def __init__(self, heads: AttentionHeads) -> None:
        super().__init__()
        self.attention = PortableAttention(heads, NoDropout())


class _PromptAttention(_PaddedAttention):
    """Self-attention over whole prompts. It returns their keys and values [B, H, S, D]."""

    def add_bias(self, mask: Tensor, bias: Tensor) -> Tensor:
        return mask + bias

    def construct(self, qkv: Tensor, keys: None, values: None, mask: Tensor) -> Any:
        query, key, value = self.attention.split_qkv(qkv, mask.shape[0])
        context = self.attention.attend_grouped(query, key, value, mask, None)
        return self.attention.merge_heads(context), (key, value)


class _StepSelfAttention(_PaddedAttention):
    """Self-attention for one new token in each row. It returns the updated keys and values.

    `mask` holds the values to add to the scores, the `parents` of the rows, and `slot_sources` [T].
    The last gives the source of each updated slot: the same slot, or T for the new token.
    """

    def add_bias(self, mask: Any, bias: Tensor) -> Any:
        return mask[0] + bias, mask[1], mask[2]

    def construct(self, qkv: Tensor, keys: Tensor, values: Tensor, mask: Any) -> Any:
        penalties, parents, slot_sources = mask
        kernel = self.attention
        heads = reshape(qkv, (-1, kernel.heads + 2 * kernel.kv_heads, 1, kernel.head_size))
        query, key, value = kernel.split_stacked_heads(heads)
        keys = ops.gather(ops.concat((ops.gather(keys, parents, 0), key), 2), slot_sources, 2)
        values = ops.gather(ops.concat((ops.gather(values, parents, 0), value), 2), slot_sources, 2)
        context = kernel.attend_grouped(query, keys, values, penalties, None)
        return reshape(context, (-1, kernel.heads * kernel.head_size)), (keys, values)


class _StepCrossAttention(_PaddedAttention):
    """Cross-attention in which the beams of a sentence are its queries, and share its keys."""

    def construct(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        kernel = self.attention
        query = kernel.split_heads(query, mask.shape[0], kernel.heads)
        return kernel.merge_heads(kernel.attend_grouped(query, keys, values, mask, None))


class EncoderGraph(nn.Cell):
    """Encodes sources [B, S] into each decoder layer's cross-attention keys and values.

    Each output is [B, H, S, D]. For a decoder-only model, the sources are prompts that are padded
    on the left. The outputs are then the prompts' self-attention keys and values, which start the
    KV cache.
    """

    def __init__(self, model: Transformer) -> None:
        super().__init__(auto_prefix=False)
        self.model = model
        self.attention = PortableAttention(model.spec.attention_heads, NoDropout())
        self.prompt_attention = _PromptAttention(model.spec.attention_heads)
        self.adds_bias = model.spec.has_shared_bias

    def construct(self, source_ids: Tensor, source_mask: Tensor) -> tuple[Tensor, ...]:
        decoder = self.model.decoder
        if self.model.has_encoder:
            memory = self.model.encode(source_ids, source_mask, None)
            outputs: tuple[Tensor, ...] = ()
            for kv in self.model.project_memory(memory):
                outputs += self.attention.split_kv(kv, source_ids.shape[0])
            return outputs
        states = decoder.embed(self.model.target_embedding, source_ids, source_mask, None)
        mask = self.attention.mask(source_mask, source_mask, True)
        position_encoding = decoder.position_encoding(source_mask)
        if self.adds_bias:
            mask = mask + position_encoding
        metadata = (mask, position_encoding, None)
        empty_cache = (self.prompt_attention, (None, None) * decoder.depth)
        return decoder.run_layers(states, metadata, None, None, empty_cache)[1]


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
        self.memory_count = 2 * model.spec.decoder_layers if model.has_encoder else 0
        self.attention = PortableAttention(model.spec.attention_heads, NoDropout())
        self.self_attention = _StepSelfAttention(model.spec.attention_heads)
        self.cross_attention = _StepCrossAttention(model.spec.attention_heads)
        self.last_position = model.spec.max_positions - 1
        self.projection = OutputProjection(
            model.spec.vocab_size, model.backend, *model.spec.logit_shape
        )
        self.adds_bias = model.spec.has_shared_bias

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
        prepare = self.attention.prepare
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
        hidden_states, new_cache = decoder.run_layers(
            states,
            ((self_mask, parents, slot_sources), position_encoding, cross_mask),
            None,
            None,
            (self.self_attention, cache),
            (self.cross_attention, memory) if self.model.has_encoder else None,
        )
        table = self.projection.prepare_table(self.model.output_table())
        bias = self.model.output_bias if self.model.has_output_bias else None
        log_probs, logsumexp = self.projection(
            self.model.scale_final_states(decoder.norm(hidden_states[-1])), table, bias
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
        spec = model.spec
        self.token_losses = TokenLosses(
            Objective(spec.vocab_size, 0.0, *spec.logit_shape), model.backend
        )
        self.token_losses.projection = whole_vocabulary_projection(
            spec.vocab_size, model.backend, *spec.logit_shape
        )

    def construct(
        self, source_ids: Tensor, source_mask: Tensor, inputs: Tensor, mask: Tensor, labels: Tensor
    ) -> Tensor:
        states = self.model.scale_final_states(self.model(source_ids, source_mask, inputs, mask))
        bias = self.model.output_bias if self.model.has_output_bias else None
        table = self.model.output_table()
        losses = self.token_losses(states, table, reshape(labels, (-1, 1)), bias)
        return reshape(losses, labels.shape)
