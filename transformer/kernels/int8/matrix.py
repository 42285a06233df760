"""The product with an int8 matrix of any size, and the look-up of its rows.

In a graph, an int8 matrix is a tuple with the values and the scales of each block of rows in turn.
Only a matrix with more than `BLOCK_ROWS` rows, such as mT5's token table, has several blocks.
"""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

from transformer.kernels.basic_ops import cast, reshape
from transformer.kernels.int8.ascend import MAX_AXIS_SIZE, AscendW8A8Matmul, AscendWeightOnlyMatmul
from transformer.kernels.int8.portable import PortableW8A8Matmul, PortableWeightOnlyMatmul

BLOCK_ROWS = MAX_AXIS_SIZE // 128 * 128  # An NPU's matmul works best on aligned sizes.

Int8Matrix = tuple[Tensor, ...]

_KERNELS: dict[tuple[str, str], type[nn.Cell]] = {
    ("weight_only", "portable"): PortableWeightOnlyMatmul,
    ("weight_only", "ascend"): AscendWeightOnlyMatmul,
    ("w8a8", "portable"): PortableW8A8Matmul,
    ("w8a8", "ascend"): AscendW8A8Matmul,
}


class Int8Matmul(nn.Cell):
    """Computes `x @ matrix.T` in `dtype`. The matrix must have its scales in `scale_dtype`."""

    def __init__(self, quantization: str, kernel: str, dtype: Any) -> None:
        super().__init__()
        self.kernel = _KERNELS[quantization, kernel](dtype)
        self.scale_dtype = self.kernel.scale_dtype

    def construct(self, x: Tensor, matrix: Int8Matrix) -> Tensor:
        products: tuple[Tensor, ...] = ()
        for index in range(0, len(matrix), 2):
            products += (self.kernel(x, matrix[index], matrix[index + 1]),)
        return products[0] if len(products) == 1 else ops.concat(products, 1)


def take_int8_rows(matrix: Int8Matrix, ids: Tensor) -> Tensor:
    """Return the rows of `matrix` for `ids` [N], in fp32 [N, K]."""
    if len(matrix) == 2:
        return _block_rows(matrix[0], matrix[1], ids)
    rows = None
    for block in range(len(matrix) // 2):
        values, scales = matrix[2 * block], matrix[2 * block + 1]
        offsets = ids - block * BLOCK_ROWS
        clamped = ops.minimum(ops.maximum(offsets, 0), values.shape[0] - 1)
        # Each block gives zeros for the ids that belong to other blocks.
        is_in_block = reshape(cast(offsets == clamped, ms.float32), (-1, 1))
        block_rows = _block_rows(values, scales, clamped) * is_in_block
        rows = block_rows if rows is None else rows + block_rows
    return rows


def _block_rows(values: Tensor, scales: Tensor, ids: Tensor) -> Tensor:
    row_scales = reshape(cast(ops.gather(scales, ids, 0), ms.float32), (-1, 1))
    return cast(ops.gather(values, ids, 0), ms.float32) * row_scales
