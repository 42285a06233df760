"""Converts weight matrices to int8. This module does not import MindSpore."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

INT8_LIMIT = 127  # The range is symmetric, so -128 is not used.
# A scale keeps 17 of its 24 significant bits. Its product with a 7-bit integer is then exact in
# fp32, and that is why quantizing a dequantized matrix gives the same values and scales again.
_SCALE_MASK = np.uint32(0xFFFFFF80)
_BLOCK_ELEMENTS = 2**20  # A large matrix is converted in blocks, to keep temporary arrays small.


class QuantizedMatrix(NamedTuple):
    """A matrix whose row `i` is `values[i] * scales[i]`."""

    values: np.ndarray  # int8 [outputs, inputs]
    scales: np.ndarray  # fp32 [outputs]

    def dequantize(self) -> np.ndarray:
        """Return the matrix in fp32."""
        with np.errstate(invalid="ignore"):  # An infinite scale gives a row of NaN.
            return np.multiply(self.values, self.scales[:, None], dtype=np.float32)


def quantize_rows(matrix: np.ndarray) -> QuantizedMatrix:
    """Round each row to integers from -127 to 127, with one scale for the row.

    A row of zeros has the scale 0. A row that contains NaN or infinity has the values 0 and a scale
    that is not finite, so every product with that row is NaN.
    """
    rows, columns = matrix.shape
    quantized = QuantizedMatrix(np.empty(matrix.shape, np.int8), np.empty(rows, np.float32))
    rows_per_block = max(1, _BLOCK_ELEMENTS // max(1, columns))
    for start in range(0, rows, rows_per_block):
        block = slice(start, start + rows_per_block)
        quantized.values[block], quantized.scales[block] = _quantize_block(matrix[block])
    return quantized


def _quantize_block(block: np.ndarray) -> QuantizedMatrix:
    block = block.astype(np.float32, copy=False)
    scales = np.abs(block).max(axis=1, initial=0) / np.float32(INT8_LIMIT)
    scales = (scales.view(np.uint32) & _SCALE_MASK).view(np.float32)
    scales[scales < np.finfo(np.float32).tiny] = 0  # A subnormal scale has too few bits.
    is_usable = np.isfinite(scales) & (scales > 0)
    ratios = np.divide(block, scales[:, None], np.zeros_like(block), where=is_usable[:, None])
    return QuantizedMatrix(np.rint(ratios, ratios).astype(np.int8), scales)
