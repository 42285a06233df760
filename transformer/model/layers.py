"""The blocks of a layer. B rows, H heads, T queries, S keys, D head size, C hidden size.

Hidden states are fp32 [B * T, C]. Only matmuls and what lies between them use the compute type.
"""

from __future__ import annotations

import mindspore as ms
from mindspore import Tensor, nn, ops

from transformer.kernels.attention import PortableAttention
from transformer.kernels.basic_ops import cast, reshape
from transformer.kernels.dropout import NoDropout
from transformer.model.layer_factory import LayerFactory


class _Block(nn.Cell):
    """The norm, dropout and residual connection around a piece of work."""

    def __init__(self, parts: LayerFactory) -> None:
        super().__init__()
        self.norm = parts.norm()
        self.dropout = parts.dropout(parts.spec.dropout)
        self.is_pre_norm = parts.spec.norm_position == "pre"

    def enter(self, states: Tensor) -> Tensor:
        return self.norm(states) if self.is_pre_norm else states

    def leave(self, states: Tensor, result: Tensor, dropout_seed: Tensor | None) -> Tensor:
        states = self.dropout.add_to_residual(states, cast(result, ms.float32), dropout_seed)
        return states if self.is_pre_norm else self.norm(states)


class FeedForward(_Block):
    def __init__(self, parts: LayerFactory) -> None:
        super().__init__(parts)
        spec = parts.spec
        width, inner = spec.hidden_size, spec.ffn_size
        self.activation, self.is_gated = parts.activation(), spec.gated_ffn
        self.up = parts.linear(width, inner, spec.ffn_bias)
        if self.is_gated:
            self.gate = parts.linear(width, inner, spec.ffn_bias)
        self.down = parts.linear(inner, width, spec.ffn_bias, ends_block=True)
        self.inner_dtype = ms.float32 if parts.has_wide_outputs else parts.backend.dtype
        # A site only if there is dropout, since the sites' numbers seed the masks of stored runs.
        self.inner_dropout = parts.dropout(spec.ffn_dropout) if spec.ffn_dropout else NoDropout()

    def construct(self, states: Tensor, dropout_seed: Tensor | None) -> Tensor:
        entered = self.enter(states)
        inner = cast(self.up(entered), self.inner_dtype)
        if self.is_gated:
            inner = inner * self.activation(cast(self.gate(entered), self.inner_dtype))
        else:
            inner = self.activation(inner)
        return self.leave(states, self.down(self.inner_dropout(inner, dropout_seed)), dropout_seed)


class _AttentionBlock(_Block):
    def __init__(self, parts: LayerFactory) -> None:
        super().__init__(parts)
        spec = parts.spec
        self.heads, self.head_size, self.width = spec.heads, spec.head_size, parts.heads.widths[0]
        self.attention = parts.attention()
        self.step_attention = PortableAttention(parts.heads, NoDropout())
        self.output = parts.linear(
            self.width, spec.hidden_size, spec.attention_bias, ends_block=True
        )

    def projection(self, parts: LayerFactory, *widths: int) -> nn.Cell:
        return parts.linear(parts.spec.hidden_size, widths, parts.spec.attention_bias)


class SelfAttention(_AttentionBlock):
    def __init__(self, parts: LayerFactory) -> None:
        super().__init__(parts)
        self.qkv = self.projection(parts, *parts.heads.widths)
        self.is_rotary = parts.spec.positions == "rotary"
        if self.is_rotary:
            self.rotation = parts.rotation()

    def projected(self, states: Tensor, distances: Tensor | None) -> Tensor:
        """`distances` are rotary turns, or else a bias for the scores."""
        qkv = self.qkv(self.enter(states))
        return self.rotation(qkv, distances) if self.is_rotary else qkv

    def construct(
        self, states: Tensor, mask: Tensor, distances: Tensor | None, dropout_seed: Tensor | None
    ) -> Tensor:
        bias = None if self.is_rotary else distances
        context = self.attention.attend_self(
            self.projected(states, distances), mask, bias, dropout_seed
        )
        return self.leave(states, self.output(context), dropout_seed)

    def start_cache(
        self, states: Tensor, rows: int, distances: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The keys and values [B, H, T, D] of a prompt."""
        _, key, value = self.step_attention.split_qkv(self.projected(states, distances), rows)
        return key, value

    def step(
        self,
        states: Tensor,
        keys: Tensor,
        values: Tensor,
        slots: Tensor,
        mask: Tensor,
        distances: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One new token a row. Its key and value join the cache [B, H, S, D], which keeps its size.

        `slots` [S] says where each slot's content comes from: the slot itself, or S for the new.
        """
        kernel, qkv = self.step_attention, self.projected(states, distances)
        heads = self.heads + 2 * kernel.key_heads
        query, key, value = kernel.apart(reshape(qkv, (-1, heads, 1, self.head_size)))
        keys = ops.gather(ops.concat((keys, key), 2), slots, 2)
        values = ops.gather(ops.concat((values, value), 2), slots, 2)
        context = reshape(kernel.grouped(query, keys, values, mask, None), (-1, self.width))
        return self.leave(states, self.output(context), None), keys, values


class CrossAttention(_AttentionBlock):
    def __init__(self, parts: LayerFactory) -> None:
        super().__init__(parts)
        self.query = self.projection(parts, self.width)
        self.kv = self.projection(parts, *parts.heads.widths[1:])

    def project_memory(self, memory: Tensor, rows: int) -> tuple[Tensor, Tensor]:
        """The encoder's states [B * S, C] as keys and values [B, H, S, D]."""
        key, value = self.step_attention.split_kv(self.kv(memory), rows)
        return key, value

    def construct(
        self, states: Tensor, memory: Tensor, mask: Tensor, dropout_seed: Tensor | None
    ) -> Tensor:
        context = self.attention.attend_cross(
            self.query(self.enter(states)), self.kv(memory), mask, dropout_seed
        )
        return self.leave(states, self.output(context), dropout_seed)

    def step(self, states: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        """A sentence's beams are its T queries, so they share one copy of the source."""
        kernel = self.step_attention
        query = kernel.by_heads(self.query(self.enter(states)), mask.shape[0], self.heads)
        context = kernel.joined(kernel.grouped(query, key, value, mask, None))
        return self.leave(states, self.output(context), None)


class SelfAttentionLayer(nn.Cell):
    """A layer of an encoder, or of a decoder that has no encoder."""

    def __init__(self, parts: LayerFactory) -> None:
        super().__init__()
        self.self_attention = SelfAttention(parts)
        self.feed_forward = FeedForward(parts)

    def construct(
        self, states: Tensor, mask: Tensor, distances: Tensor | None, dropout_seed: Tensor | None
    ) -> Tensor:
        return self.feed_forward(
            self.self_attention(states, mask, distances, dropout_seed), dropout_seed
        )


class DecoderLayer(nn.Cell):
    def __init__(self, parts: LayerFactory) -> None:
        super().__init__()
        self.self_attention = SelfAttention(parts)
        self.cross_attention = CrossAttention(parts)
        self.feed_forward = FeedForward(parts)

    def construct(
        self,
        states: Tensor,
        mask: Tensor,
        distances: Tensor | None,
        memory: Tensor,
        cross_mask: Tensor,
        dropout_seed: Tensor | None,
    ) -> Tensor:
        states = self.self_attention(states, mask, distances, dropout_seed)
        return self.feed_forward(
            self.cross_attention(states, memory, cross_mask, dropout_seed), dropout_seed
        )
