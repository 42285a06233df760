"""Converts weight matrices to int8, fp16 or bf16. This module does not import MindSpore."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from transformer.utils.errors import UserError

INT8_LIMIT = 127  # The range is symmetric, so -128 is not used.
# A scale keeps 17 of its 24 significant bits. Its product with a 7-bit integer is then exact in
# fp32, and that is why quantizing a dequantized matrix gives the same values and scales again.
_SCALE_MASK = np.uint32(0xFFFFFF80)
_OUTLIER_FACTOR = 4
_MAX_OUTLIERS = 32
_BF16_NAN = 0x7FC0
_BLOCK_ELEMENTS = 2**20  # A large matrix is converted in blocks, to keep temporary arrays small.


class QuantizedMatrix(NamedTuple):
    """A matrix whose row `i` is `values[i] * scales[i]`."""

    values: np.ndarray  # int8 [outputs, inputs]
    scales: np.ndarray  # fp32 [outputs]

    def dequantize(self) -> np.ndarray:
        """Return the matrix in fp32."""
        with np.errstate(invalid="ignore"):  # An infinite scale gives a row of NaN.
            return np.multiply(self.values, self.scales[:, None], dtype=np.float32)


def quantize_rows(matrix: np.ndarray, limit: int = INT8_LIMIT) -> QuantizedMatrix:
    """Round each row to integers from `-limit` to `limit`, with one scale for the row.

    A row of zeros has the scale 0. A row that contains NaN or infinity has the values 0 and a scale
    that is not finite, so every product with that row is NaN.
    """
    quantized = QuantizedMatrix(np.empty(matrix.shape, np.int8), np.empty(len(matrix), np.float32))
    for rows in _row_blocks(matrix):
        quantized.values[rows], quantized.scales[rows] = _quantize_block(matrix[rows], limit)
    return quantized


def outlier_columns(final_norm_gain: np.ndarray) -> np.ndarray:
    """Return the columns that the decoder's last norm makes much larger than the others.

    GPT-2 and T5 have a few such columns. They would set the scale of each row, and the other
    columns would round to almost nothing. So the output projection multiplies them in fp32.
    """
    sizes = np.abs(final_norm_gain)
    largest = np.argsort(-sizes, kind="stable")[:_MAX_OUTLIERS]
    return np.sort(largest[sizes[largest] > _OUTLIER_FACTOR * np.median(sizes)])


def to_fp16(weight: np.ndarray, name: str) -> np.ndarray:
    """Round a weight to fp16. Raise a UserError that names the weight if a value is too large."""
    with np.errstate(over="ignore"):
        rounded = weight.astype(np.float16)
    overflowed = weight[np.isinf(rounded)]
    overflowed = overflowed[np.isfinite(overflowed)]
    if overflowed.size:
        raise UserError(
            f"the weight {name} has the value {overflowed[0]:.6g}, which is too large for fp16. "
            "Use bf16 or fp32 for this model."
        )
    return rounded


def to_bf16_bits(matrix: np.ndarray) -> np.ndarray:
    """Round an fp32 matrix to bf16, with ties to even. NumPy has no bf16, so return uint16 bits."""
    rounded = np.empty(matrix.shape, np.uint16)
    for rows in _row_blocks(matrix):
        block = matrix[rows].astype(np.float32, copy=False)
        bits = block.view(np.uint32)
        upper_halves = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
        # Rounding the bits of a NaN could turn it into infinity or zero.
        rounded[rows] = np.where(np.isnan(block), _BF16_NAN, upper_halves)
    return rounded


def _row_blocks(matrix: np.ndarray) -> list[slice]:
    rows, columns = matrix.shape
    rows_per_block = max(1, _BLOCK_ELEMENTS // max(1, columns))
    return [slice(start, start + rows_per_block) for start in range(0, rows, rows_per_block)]


def _quantize_block(block: np.ndarray, limit: int) -> QuantizedMatrix:
    block = block.astype(np.float32, copy=False)
    scales = np.abs(block).max(axis=1, initial=0) / np.float32(limit)
    scales = (scales.view(np.uint32) & _SCALE_MASK).view(np.float32)
    scales[scales < np.finfo(np.float32).tiny] = 0  # A subnormal scale has too few bits.
    is_usable = np.isfinite(scales) & (scales > 0)
    ratios = np.divide(block, scales[:, None], np.zeros_like(block), where=is_usable[:, None])
    return QuantizedMatrix(np.rint(ratios, ratios).astype(np.int8), scales)
