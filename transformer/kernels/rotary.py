"""Rotary position embedding (RoPE). In shapes, B is rows, T tokens and D the head size.

Each pair of channels (i, i + D / 2) of a query or key is rotated by an angle that depends on the
position. `cos_sin` [T, D] holds the cosines, followed by the sines. Attention scores depend only on
the distance between two tokens, so the columns of a packed row can be used as positions.
"""

from __future__ import annotations

import mindspore as ms
from mindspore import Tensor, nn, ops

from transformer.kernels import cpu_operators
from transformer.kernels.basic_ops import cast, reshape
from transformer.kernels.heads import AttentionHeads


class PortableRotation(nn.Cell):
    """Rotates the queries and keys in a stacked QKV tensor with standard MindSpore operators."""

    def __init__(self, heads: AttentionHeads) -> None:
        super().__init__()
        self.head_size = heads.size
        self.rotated_heads = heads.count + heads.kv_count  # The value heads are not rotated.
        self.all_heads = heads.count + 2 * heads.kv_count
        self.halves = ops.Split(-1, 2)

    def construct(self, qkv: Tensor, cos_sin: Tensor) -> Tensor:
        # qkv [B * T, all heads * D]
        heads = reshape(qkv, (-1, cos_sin.shape[0], self.all_heads, self.head_size))
        first, second = self.halves(cast(heads[:, :, : self.rotated_heads], ms.float32))
        cos, sin = self.halves(reshape(cos_sin, (1, -1, 1, self.head_size)))
        rotated = ops.concat((first * cos - second * sin, second * cos + first * sin), 3)
        heads = ops.concat((cast(rotated, qkv.dtype), heads[:, :, self.rotated_heads :]), 2)
        return reshape(heads, (-1, self.all_heads * self.head_size))


class FusedRotation(nn.Cell):
    """Rotates the queries and keys in a stacked QKV tensor with the C++ operator."""

    def __init__(self, heads: AttentionHeads) -> None:
        super().__init__()
        self.rotate = cpu_operators.rotate()
        # The options are the number of heads to rotate, and the direction of the rotation.
        self.options = Tensor([heads.count + heads.kv_count, 1], ms.float32)

    def construct(self, qkv: Tensor, cos_sin: Tensor) -> Tensor:
        return self.rotate(qkv, cos_sin, self.options)
