"""The Transformer for inference, whose weights are converted once, when they are loaded."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, ParameterTuple

from transformer.kernels.int8.matrix import BLOCK_ROWS, Int8Matmul
from transformer.model.linear import Linear
from transformer.model.parameters import new_parameter
from transformer.model.quantization import QuantizedMatrix, quantize_rows, to_fp16
from transformer.model.transformer import Transformer
from transformer.model.weight_table import WeightKind


class NarrowTransformer(Transformer):
    """A `Transformer` that holds each weight in the type in which its operator reads it.

    The output table is already padded to the chip's alignment, so a graph neither casts nor pads a
    weight. This model cannot be trained or saved.
    """

    def load_weights(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Read and convert one weight at a time, so that the fp32 model is never in memory."""
        cells = dict(self.cells_and_names())
        table = self.weight_table
        # Converting an array needs temporary memory, so take the largest while the most is free.
        for name in sorted(table, key=lambda name: -np.prod(table[name].shape)):
            cell_name, _, attribute = name.rpartition(".")
            cell = cells[cell_name]
            weight = self._convert(name, arrays, cell)
            delattr(cell, attribute)  # MindSpore would not replace a parameter with a tuple.
            setattr(cell, attribute, weight)

    def _convert(
        self, name: str, arrays: Mapping[str, np.ndarray], cell: Any
    ) -> Parameter | ParameterTuple:
        kind = self.weight_table[name].kind
        is_int8 = self.backend.quantization is not None
        # An int8 scale belongs to a whole row, so a rank cuts its columns only after quantizing.
        columns = self.weight_slice(name).columns if is_int8 and isinstance(cell, Linear) else None
        array = arrays[name] if columns else self.local_weight(arrays, name)
        if kind is WeightKind.TOKEN_TABLE:
            is_output = name == self.spec.output_table_name
            padding = -len(array) % self.backend.vocabulary_multiple if is_output else 0
            if is_int8:  # A weight-only matmul takes its scales in the compute type.
                return int8_matrix(name, array, self.backend.dtype, padding)
            return _parameter(name, array, self.backend.dtype, padding)
        if kind is WeightKind.LAYER_MATRIX:
            if not is_int8:
                return _parameter(name, array, cell.dtype)
            if self.spec.wide_outputs and name.endswith("feed_forward.down.weight"):
                # A few of T5's activations are so large that int8 would round the others to 0.
                cell.int8_matmul = Int8Matmul("weight_only", self.backend.int8_kernel, cell.dtype)
            return int8_matrix(name, array, cell.int8_matmul.scale_dtype, columns=columns)
        is_narrow_bias = isinstance(cell, Linear) and not cell.needs_headroom
        return _parameter(name, array, cell.dtype if is_narrow_bias else ms.float32)


def int8_matrix(
    name: str,
    array: np.ndarray,
    scale_dtype: Any,
    padding: int = 0,
    columns: tuple[int, int] | None = None,
) -> ParameterTuple:
    """Quantize a matrix for kernels/int8/matrix.py, and append `padding` rows of zeros.

    `columns` holds the start and the stop of the columns to keep. The default is all of them.
    """
    if scale_dtype == ms.float16:  # The matmul converts the weights to fp16, so they must fit.
        to_fp16(np.array([array.min(), array.max()]), name)
    matrix = QuantizedMatrix(*(_pad_rows(part, padding) for part in quantize_rows(array)))
    if columns:
        matrix = matrix._replace(values=matrix.values[:, slice(*columns)].copy())
    parameters = []
    for block, start in enumerate(range(0, len(matrix.values), BLOCK_ROWS)):
        rows = slice(start, start + BLOCK_ROWS)
        parameters += [
            _parameter(f"{name}.values{block}", matrix.values[rows], ms.int8),
            _parameter(f"{name}.scales{block}", matrix.scales[rows], scale_dtype),
        ]
    return ParameterTuple(parameters)


def _parameter(name: str, array: np.ndarray, dtype: Any, padding: int = 0) -> Parameter:
    return new_parameter(name, _pad_rows(array, padding), dtype)


def _pad_rows(array: np.ndarray, count: int) -> np.ndarray:
    if not count:
        return array
    return np.concatenate((array, np.zeros((count, *array.shape[1:]), array.dtype)))
