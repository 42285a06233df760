"""The Transformer layers, and the attention and feed-forward blocks inside them.

In shapes, B is rows, H heads, T queries, S keys, D the head size and C the hidden size. Hidden
states are fp32 [B * T, C]. Only the matmuls, and the activations between them, use the compute
type.
"""

from __future__ import annotations

import mindspore as ms
from mindspore import Tensor, nn, ops

from transformer.kernels.attention import PortableAttention
from transformer.kernels.basic_ops import cast, reshape
from transformer.kernels.dropout import NoDropout, hash_masks_together
from transformer.model.layer_factory import LayerFactory


class _ResidualBlock(nn.Cell):
    """The base class of a block. It holds the norm, the dropout and the residual connection."""

    def __init__(self, factory: LayerFactory) -> None:
        super().__init__()
        self.norm = factory.norm()
        self.dropout = factory.dropout(factory.spec.dropout)
        self.is_pre_norm = factory.spec.norm_position == "pre"
        self.fan_out = factory.fan_out(ms.float32 if self.is_pre_norm else factory.backend.dtype)

    def pre_norm(self, states: Tensor) -> Tensor:
        """Return the block's input, which is normalized if the model is pre-norm."""
        return self.norm(states) if self.is_pre_norm else states

    def add_residual(self, states: Tensor, output: Tensor, dropout_seed: Tensor | None) -> Tensor:
        """Apply dropout to `output` and add `states`. A post-norm model then normalizes the sum."""
        states = self.dropout.add_to_residual(states, output, dropout_seed)
        return states if self.is_pre_norm else self.norm(states)


class FeedForward(_ResidualBlock):
    """The feed-forward block: two linear layers with an activation, and optionally a gate."""

    def __init__(self, factory: LayerFactory) -> None:
        super().__init__(factory)
        spec = factory.spec
        width, inner = spec.hidden_size, spec.ffn_size
        self.activation = factory.activation()
        self.is_gated = spec.gated_ffn
        self.up = factory.linear(width, inner, spec.ffn_bias)
        if self.is_gated:
            self.gate = factory.linear(width, inner, spec.ffn_bias)
            self.gate_fan_out = factory.fan_out(factory.backend.dtype)
        self.down = factory.linear(inner, width, spec.ffn_bias, ends_block=True)
        self.inner_dtype = ms.float32 if factory.has_wide_outputs else factory.backend.dtype
        # Each call of `factory.dropout` takes the next site number, on which the masks depend.
        # An extra call for a rate of 0 would change the masks of saved runs.
        self.inner_dropout = factory.dropout(spec.ffn_dropout) if spec.ffn_dropout else NoDropout()

    def construct(self, states: Tensor, dropout_seed: Tensor | None) -> Tensor:
        states, inputs = self.fan_out(states)
        inputs = self.pre_norm(inputs)
        if self.is_gated:
            inputs, gate_inputs = self.gate_fan_out(inputs)
            inner = cast(self.up(inputs), self.inner_dtype)
            inner = inner * self.activation(cast(self.gate(gate_inputs), self.inner_dtype))
        else:
            inner = self.activation(cast(self.up(inputs), self.inner_dtype))
        return self.add_residual(
            states, self.down(self.inner_dropout(inner, dropout_seed)), dropout_seed
        )


class _AttentionBlock(_ResidualBlock):
    """The base class of self-attention and cross-attention. It holds the output projection.

    `attention` is the kernel for whole sequences. `step_attention` is the kernel for decoding.
    """

    def __init__(self, factory: LayerFactory) -> None:
        super().__init__(factory)
        spec = factory.spec
        self.heads = spec.heads
        self.head_size = spec.head_size
        self.width = factory.heads.widths[0]
        self.attention = factory.attention()
        self.step_attention = PortableAttention(factory.heads, NoDropout())
        self.output = factory.linear(
            self.width, spec.hidden_size, spec.attention_bias, ends_block=True
        )

    def input_projection(self, factory: LayerFactory, *widths: int) -> nn.Cell:
        """Return one linear layer that stacks a projection of the hidden states for each width."""
        return factory.linear(factory.spec.hidden_size, widths, factory.spec.attention_bias)


class SelfAttention(_AttentionBlock):
    """The self-attention block.

    Its input `position_encoding` holds rotary cosines and sines, or a bias for the scores, or None.
    """

    def __init__(self, factory: LayerFactory) -> None:
        super().__init__(factory)
        self.qkv = self.input_projection(factory, *factory.heads.widths)
        self.is_rotary = factory.spec.positions == "rotary"
        if self.is_rotary:
            self.rotation = factory.rotation()

    def project_qkv(self, states: Tensor, position_encoding: Tensor | None) -> Tensor:
        """Return the stacked queries, keys and values, with any rotary positions applied."""
        qkv = self.qkv(self.pre_norm(states))
        return self.rotation(qkv, position_encoding) if self.is_rotary else qkv

    def construct(
        self,
        states: Tensor,
        mask: Tensor,
        position_encoding: Tensor | None,
        dropout_seed: Tensor | None,
    ) -> Tensor:
        bias = None if self.is_rotary else position_encoding
        states, inputs = self.fan_out(states)
        context = self.attention.attend_self(
            self.project_qkv(inputs, position_encoding), mask, bias, dropout_seed
        )
        return self.add_residual(states, self.output(context), dropout_seed)

    def prompt_keys_and_values(
        self, states: Tensor, rows: int, position_encoding: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the keys and values [B, H, T, D] of a prompt, which start the KV cache."""
        _, key, value = self.step_attention.split_qkv(
            self.project_qkv(states, position_encoding), rows
        )
        return key, value

    def step(
        self,
        states: Tensor,
        keys: Tensor,
        values: Tensor,
        slot_sources: Tensor,
        mask: Tensor,
        position_encoding: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Decode one new token in each row. Return the new states and the updated KV cache.

        The cached `keys` and `values` are [B, H, S, D], and keep that shape. `slot_sources` [S]
        gives the source of each slot of the updated cache: the index of the same slot, or S for the
        new token. `mask` must already include any position bias.
        """
        kernel = self.step_attention
        qkv = self.project_qkv(states, position_encoding)
        heads = self.heads + 2 * kernel.kv_heads
        query, key, value = kernel.split_stacked_heads(reshape(qkv, (-1, heads, 1, self.head_size)))
        keys = ops.gather(ops.concat((keys, key), 2), slot_sources, 2)
        values = ops.gather(ops.concat((values, value), 2), slot_sources, 2)
        context = reshape(kernel.attend_grouped(query, keys, values, mask, None), (-1, self.width))
        return self.add_residual(states, self.output(context), None), keys, values


class CrossAttention(_AttentionBlock):
    """The block in which the decoder attends to the encoder's output, which is called `memory`."""

    def __init__(self, factory: LayerFactory) -> None:
        super().__init__(factory)
        self.query = self.input_projection(factory, self.width)
        self.kv = self.input_projection(factory, *factory.heads.widths[1:])

    def project_memory(self, memory: Tensor, rows: int) -> tuple[Tensor, Tensor]:
        """Project the encoder's output [B * S, C] to keys and values [B, H, S, D]."""
        key, value = self.step_attention.split_kv(self.kv(memory), rows)
        return key, value

    def construct(
        self, states: Tensor, memory: Tensor, mask: Tensor, dropout_seed: Tensor | None
    ) -> Tensor:
        states, inputs = self.fan_out(states)
        context = self.attention.attend_cross(
            self.query(self.pre_norm(inputs)), self.kv(memory), mask, dropout_seed
        )
        return self.add_residual(states, self.output(context), dropout_seed)

    def step(self, states: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        """Attend to the source for one decoding step.

        The beams of a sentence are treated as its T queries, so they share one copy of the source's
        keys and values.
        """
        kernel = self.step_attention
        query = kernel.split_heads(self.query(self.pre_norm(states)), mask.shape[0], self.heads)
        context = kernel.merge_heads(kernel.attend_grouped(query, key, value, mask, None))
        return self.add_residual(states, self.output(context), None)


class SelfAttentionLayer(nn.Cell):
    """A layer without cross-attention, for an encoder or for a decoder-only model."""

    def __init__(self, factory: LayerFactory) -> None:
        super().__init__()
        self.self_attention = SelfAttention(factory)
        self.feed_forward = FeedForward(factory)
        hash_masks_together(self.self_attention.dropout, self.feed_forward.dropout)

    def construct(
        self,
        states: Tensor,
        mask: Tensor,
        position_encoding: Tensor | None,
        dropout_seed: Tensor | None,
    ) -> Tensor:
        states = self.self_attention(states, mask, position_encoding, dropout_seed)
        return self.feed_forward(states, dropout_seed)


class DecoderLayer(nn.Cell):
    """A decoder layer with self-attention, cross-attention and a feed-forward block."""

    def __init__(self, factory: LayerFactory) -> None:
        super().__init__()
        self.self_attention = SelfAttention(factory)
        self.cross_attention = CrossAttention(factory)
        self.feed_forward = FeedForward(factory)
        hash_masks_together(
            self.self_attention.dropout, self.cross_attention.dropout, self.feed_forward.dropout
        )

    def construct(
        self,
        states: Tensor,
        mask: Tensor,
        position_encoding: Tensor | None,
        memory: Tensor,
        cross_mask: Tensor,
        dropout_seed: Tensor | None,
    ) -> Tensor:
        states = self.self_attention(states, mask, position_encoding, dropout_seed)
        states = self.cross_attention(states, memory, cross_mask, dropout_seed)
        return self.feed_forward(states, dropout_seed)
