"""The int8 matmuls in standard MindSpore operators. They save memory, but not time.

Each takes `x` [N, K] in the compute type, the int8 `values` [M, K] and their `scales` [M].
"""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

from transformer.kernels.basic_ops import cast, matmul_nt, reshape

_INT8_LIMIT = 127.0
_SMALLEST_SCALE = 1e-30  # This keeps a row of zeros from being divided by 0.


class PortableWeightOnlyMatmul(nn.Cell):
    """Converts the weights to the compute type in each call, and multiplies in that type."""

    def __init__(self, dtype: Any) -> None:
        super().__init__()
        self.dtype = dtype
        self.scale_dtype = dtype

    def construct(self, x: Tensor, values: Tensor, scales: Tensor) -> Tensor:
        weight = cast(values, self.dtype)
        if self.dtype == ms.float32:
            return matmul_nt(x, weight) * scales
        # A product with the unscaled integers could overflow fp16.
        return matmul_nt(x, weight * reshape(scales, (-1, 1)))


class PortableW8A8Matmul(nn.Cell):
    """Rounds each row of the input to integers, and multiplies the integers in fp32."""

    def __init__(self, dtype: Any) -> None:
        super().__init__()
        self.dtype = dtype
        self.scale_dtype = ms.float32
        self.row_max = ops.ReduceMax(keep_dims=True)

    def construct(self, x: Tensor, values: Tensor, scales: Tensor) -> Tensor:
        x = cast(x, ms.float32)
        token_scales = self.row_max(ops.abs(x), 1) / _INT8_LIMIT  # [N, 1]
        integers = ops.round(x / ops.maximum(token_scales, _SMALLEST_SCALE))
        sums = matmul_nt(integers, cast(values, ms.float32))
        return cast(sums * scales * token_scales, self.dtype)
