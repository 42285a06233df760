"""The ONNX nodes for weight matrices that are stored in 8 bits, with one scale for each row.

With the precision int8, both operands of a matmul are stored as uint8, and 128 stands for zero. The
signed form would be wrong on x86 processors without VNNI: there, ONNX Runtime adds two products of
uint8 and int8 in 16 bits, and the sum saturates.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from transformer.export.onnx.builder import Builder, Value, onnx
from transformer.model.quantization import INT8_LIMIT, quantize_rows

_ZERO_POINT = np.array(128, np.uint8)
_SMALLEST_SCALE = np.array(1e-30, np.float32)  # A row of zeros must not be divided by 0.
_MIN_SIZE_TO_STORE_NARROW = 4096


def is_narrow(builder: Builder, operand: Any, is_multiplied: bool) -> bool:
    """Return whether the operand is a matrix that the graph stores in 8 bits.

    A small matrix saves little space, so it stays in fp32 unless an integer matmul needs it.
    """
    is_matrix = (
        isinstance(operand, np.ndarray) and operand.ndim == 2 and operand.dtype == np.float32
    )
    if not is_matrix or builder.weights != "int8":
        return False
    needs_integers = is_multiplied and builder.precision == "int8"
    return needs_integers or operand.size >= _MIN_SIZE_TO_STORE_NARROW


def linear(builder: Builder, inputs: Value, weight: np.ndarray) -> Any:
    """Multiply fp32 `inputs` [rows, K] by the transpose of `weight` [N, K]."""
    values, scales = _stored_matrix(builder, weight)
    transposed = builder.add("Transpose", values, perm=(1, 0))  # This runs once, at load time.
    if builder.precision != "int8":
        dequantized = builder.add("DequantizeLinear", transposed, scales, axis=1)
        return builder.add("MatMul", inputs, dequantized)
    quantized_inputs, input_scales = _quantize_activations(builder, inputs)
    sums = builder.add("MatMulInteger", quantized_inputs, transposed, _ZERO_POINT, _ZERO_POINT)
    sums = builder.add("Cast", sums, to=onnx.TensorProto.FLOAT)
    return builder.add("Mul", builder.add("Mul", sums, scales), input_scales)


def output_projection(builder: Builder, states: Value, table: np.ndarray) -> Any:
    """Compute `linear`, but multiply the builder's outlier columns in fp32."""
    columns = builder.outlier_columns
    if not len(columns):
        return linear(builder, states, table)
    is_regular = np.ones(table.shape[1], np.float32)
    is_regular[columns] = 0
    regular_states = states._replace(name=builder.add("Mul", states, is_regular))
    outlier_states = builder.add("Gather", states, columns, axis=1)
    regular_logits = linear(builder, regular_states, table)
    return builder.add("Gemm", outlier_states, table[:, columns], regular_logits, transB=1)


def look_up(builder: Builder, table: np.ndarray, indices: Any) -> Any:
    """Return the rows `indices` of `table` in fp32. Only those rows are dequantized."""
    values, scales = _stored_matrix(builder, table)
    rows = builder.add("Cast", builder.add("Gather", values, indices), to=onnx.TensorProto.FLOAT)
    if values.dtype == np.uint8:
        rows = builder.add("Sub", rows, _ZERO_POINT.astype(np.float32))
    row_scales = builder.add("Gather", scales, indices)
    return builder.add("Mul", rows, builder.add("Unsqueeze", row_scales, builder.int64_vector(-1)))


def _stored_matrix(builder: Builder, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the 8-bit values of `matrix` and its scales. A tied matrix is quantized only once."""

    def quantize() -> tuple[np.ndarray, np.ndarray]:
        values, scales = quantize_rows(matrix)
        if builder.precision == "int8":
            return values.view(np.uint8) + _ZERO_POINT, scales  # The sum wraps around at 256.
        return values, scales

    values, scales = builder.cached(matrix, "int8", quantize)
    return values, scales


def _quantize_activations(builder: Builder, inputs: Value) -> tuple[Any, Any]:
    """Return `inputs` [rows, K] as uint8, and the scales [rows, 1].

    Each row has its own scale, so its result does not depend on the other rows. ONNX's
    `DynamicQuantizeLinear` would use one scale for the whole batch.
    """
    last_axis = builder.int64_vector(1)
    largest = builder.add("ReduceMax", builder.add("Abs", inputs), last_axis, keepdims=0)
    scales = builder.add("Div", largest, np.array(INT8_LIMIT, np.float32))
    scales = builder.add("Add", scales, _SMALLEST_SCALE)  # [rows]
    zero_points = builder.add("Expand", _ZERO_POINT, builder.add("Shape", scales))
    quantized = builder.add("QuantizeLinear", inputs, scales, zero_points, axis=0)
    return quantized, builder.add("Unsqueeze", scales, last_axis)
