"""Rotary positions: each pair (i, i + D / 2) of a query or key is turned by an angle of its place.

`turns` [T, D] holds the cosines and then the sines. Only distances show in the scores, so columns
of a packed row serve as places.
"""

from __future__ import annotations

import mindspore as ms
from mindspore import Tensor, nn, ops

from transformer.kernels import cpu_operators
from transformer.kernels.basic_ops import cast, reshape
from transformer.kernels.heads import AttentionHeads


class PortableRotation(nn.Cell):
    def __init__(self, heads: AttentionHeads) -> None:
        super().__init__()
        self.size = heads.size
        self.turned, self.all = heads.count + heads.kv_count, heads.count + 2 * heads.kv_count
        self.halves = ops.Split(-1, 2)

    def construct(self, qkv: Tensor, turns: Tensor) -> Tensor:
        # qkv [B * T, all heads * D]
        heads = reshape(qkv, (-1, turns.shape[0], self.all, self.size))
        first, second = self.halves(cast(heads[:, :, : self.turned], ms.float32))
        cos, sin = self.halves(reshape(turns, (1, -1, 1, self.size)))
        turned = ops.concat((first * cos - second * sin, second * cos + first * sin), 3)
        heads = ops.concat((cast(turned, qkv.dtype), heads[:, :, self.turned :]), 2)
        return reshape(heads, (-1, self.all * self.size))


class FusedRotation(nn.Cell):
    def __init__(self, heads: AttentionHeads) -> None:
        super().__init__()
        self.rotate = cpu_operators.rotate()
        self.options = Tensor([heads.count + heads.kv_count, 1], ms.float32)

    def construct(self, qkv: Tensor, turns: Tensor) -> Tensor:
        return self.rotate(qkv, turns, self.options)
