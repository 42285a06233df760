"""Writes and reads the weights of a model folder, whose matmul weights may have a narrow type.

An int8 matrix NAME has its fp32 scales in the tensor NAME.scales. This module does not import
MindSpore.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import numpy as np

from transformer.model.quantization import QuantizedMatrix, quantize_rows, to_bf16_bits, to_fp16
from transformer.model.weight_table import STORED_DTYPE, WeightTable, check_shapes
from transformer.utils.tensor_files import (
    DamagedTensorFile,
    LazyTensors,
    Shapes,
    TensorFile,
    write_tensor_file,
)

WeightType = Literal["fp32", "fp16", "bf16", "int8"]

_SCALES = ".scales"
SAFETENSORS_TYPES = {"fp16": "F16", "bf16": "BF16", "int8": "I8"}


def write_weights(
    path: Path, table: WeightTable, weights: Mapping[str, np.ndarray], weight_type: WeightType
) -> None:
    """Write the matmul weights in `weight_type` and the others in fp32, one weight at a time."""
    narrow_names = _narrow_names(table, weight_type)

    def fp32_weight(name: str) -> np.ndarray:
        return np.asarray(weights[name], STORED_DTYPE).reshape(table[name].shape)

    @functools.lru_cache(maxsize=1)  # A matrix and its scales are written one after the other.
    def quantized(name: str) -> QuantizedMatrix:
        return quantize_rows(fp32_weight(name))

    def tensor(name: str) -> np.ndarray:
        if name not in table:
            return quantized(name.removesuffix(_SCALES)).scales
        if name not in narrow_names:
            return fp32_weight(name)
        if weight_type == "int8":
            return quantized(name).values
        return to_16_bits(fp32_weight(name), name, weight_type)

    tensors = LazyTensors(_tensor_shapes(table, weight_type), tensor)
    bf16_names = narrow_names if weight_type == "bf16" else ()
    write_tensor_file(path, tensors, {"format": "pt"}, bf16_names=bf16_names)


def to_16_bits(matrix: np.ndarray, name: str, weight_type: WeightType) -> np.ndarray:
    """Round a matrix to bf16 or fp16, in the form that `write_tensor_file` takes."""
    return to_bf16_bits(matrix) if weight_type == "bf16" else to_fp16(matrix, name)


def read_weights(file: TensorFile, table: WeightTable, weight_type: WeightType) -> LazyTensors:
    """Check the file's shapes and types, and return a mapping that reads each weight in fp32."""
    shapes = _tensor_shapes(table, weight_type)
    check_shapes(file.path, file.shapes, shapes, "Restore the model from a copy.")
    narrow_names = _narrow_names(table, weight_type)
    for name in sorted(narrow_names):
        if file.stored_type(name) != SAFETENSORS_TYPES[weight_type]:
            raise DamagedTensorFile(
                file.path,
                f"the tensor {name} is {file.stored_type(name)}, but the model's description says "
                f"{weight_type}",
            )

    def read(name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        if weight_type == "int8" and name in narrow_names:
            values = file.read_as_stored(name, start, stop)
            return QuantizedMatrix(values, file.read(name + _SCALES, start, stop)).dequantize()
        return file.read(name, start, stop)

    return LazyTensors(table, read, read_rows=read)


def _narrow_names(table: WeightTable, weight_type: WeightType) -> set[str]:
    if weight_type == "fp32":
        return set()
    return {name for name, info in table.items() if info.is_matmul_weight}


def _tensor_shapes(table: WeightTable, weight_type: WeightType) -> Shapes:
    shapes = {name: info.shape for name, info in table.items()}
    if weight_type == "int8":
        for name in sorted(_narrow_names(table, weight_type)):
            shapes[name + _SCALES] = shapes[name][:1]
    return shapes
