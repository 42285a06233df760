"""Rotary position embedding (RoPE). In shapes, B is rows, T tokens and D the head size.

Each pair of channels (i, i + D / 2) of a query or key is rotated by an angle that depends on the
position. `cos_sin` [T, D] holds the cosines, followed by the sines. Attention scores depend only on
the distance between two tokens, so the columns of a packed row can be used as positions.
"""

from __future__ import annotations

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, mint, nn, ops

from transformer.kernels import cpu_operators
from transformer.kernels.basic_ops import cast, reshape, zeros_like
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


class AclnnRotation(nn.Cell):
    """Rotates the queries and keys in a stacked QKV tensor with aclnn operators.

    The value heads are rotated by the angle 0, so that the tensor need not be cut and joined.
    """

    def __init__(self, heads: AttentionHeads) -> None:
        super().__init__()
        self.head_size = heads.size
        self.all_heads = heads.count + 2 * heads.kv_count
        is_rotated = np.arange(self.all_heads) < heads.count + heads.kv_count
        self.is_rotated = Tensor(is_rotated.reshape(-1, 1))
        self.cos_of_zero = Tensor(1.0, ms.float32)
        self.sin_of_zero = Tensor(0.0, ms.float32)
        self.split = ops.auto_generate.SplitTensor()
        self.rotate = _RotatePairs()

    def construct(self, qkv: Tensor, cos_sin: Tensor) -> Tensor:
        length = cos_sin.shape[0]
        # The compiler computes these tables once for all layers.
        cos, sin = self.split(reshape(cos_sin, (length, 1, -1)), self.head_size // 2, 2)
        cos = mint.where(self.is_rotated, ops.concat((cos, cos), 2), self.cos_of_zero)
        sin = mint.where(self.is_rotated, ops.concat((-sin, sin), 2), self.sin_of_zero)
        heads = reshape(qkv, (-1, length, self.all_heads, self.head_size))
        rotated = self.rotate(heads, ops.stop_gradient(cos), ops.stop_gradient(sin))
        return reshape(rotated, qkv.shape)


class _RotatePairs(nn.Cell):
    """Rotates [B, T, heads, D] in fp32. The backward pass rotates back, and keeps no activation.

    `cos` and `sin` are [T, heads, D], and the first half of `sin` is negated.
    """

    def __init__(self) -> None:
        super().__init__()
        self.zero = Tensor(0.0, ms.float32)
        self.split = ops.auto_generate.SplitTensor()
        self.addcmul = ops.auto_generate.AddcmulExt()

    def construct(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return self._rotate(x, cos, sin, 1.0)

    def bprop(self, x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, dout: Tensor) -> Any:
        return self._rotate(dout, cos, sin, -1.0), zeros_like(cos), zeros_like(sin)

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
        first, second = self.split(x, x.shape[3] // 2, 3)
        swapped = ops.concat((second, first), 3)
        rotated = self.addcmul(self.addcmul(self.zero, x, cos, 1.0), swapped, sin, direction)
        return cast(rotated, x.dtype)


class FusedRotation(nn.Cell):
    """Rotates the queries and keys in a stacked QKV tensor with the C++ operator."""

    def __init__(self, heads: AttentionHeads) -> None:
        super().__init__()
        self.rotate = cpu_operators.rotate()
        # The options are the number of heads to rotate, and the direction of the rotation.
        self.options = Tensor([heads.count + heads.kv_count, 1], ms.float32)

    def construct(self, qkv: Tensor, cos_sin: Tensor) -> Tensor:
        return self.rotate(qkv, cos_sin, self.options)
