"""The rules that convert each MindSpore operator in the decoding graphs to ONNX nodes.

A rule takes the builder, the MINDIR node and the operator's arguments. It returns the name of the
result, or any other object that later rules can take as an argument.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from transformer.export.onnx import int8
from transformer.export.onnx.builder import Builder, Value
from transformer.export.onnx.mindir_nodes import Node

Rule = Callable[..., Any]

_END_OF_AXIS = 2**62  # As the end of a slice, this means the end of the axis.


def _direct(operator: str, count: int = 1) -> Rule:
    """Return a rule that passes the first `count` arguments to the ONNX `operator`."""
    return lambda builder, node, *arguments: builder.add(operator, *arguments[:count])


def _arithmetic(operator: str) -> Rule:
    """Return a rule for a binary operator. ONNX needs both operands in the same dtype."""

    def rule(builder: Builder, node: Node, left: Any, right: Any) -> Any:
        dtypes = (operand.dtype for operand in (left, right) if isinstance(operand, Value))
        dtype = np.result_type(*dtypes) if node.dtype == bool else node.dtype
        return builder.add(operator, builder.cast(left, dtype), builder.cast(right, dtype))

    return rule


def _matmul(
    builder: Builder, node: Node, left: Any, right: Any, transpose_left: int, transpose_right: int
) -> Any:
    if (
        transpose_right
        and not transpose_left
        and int8.is_narrow(builder, right, is_multiplied=True)
    ):
        if len(right) == builder.vocab_size:
            return int8.output_projection(builder, left, right)
        return int8.linear(builder, left, right)
    return builder.add("Gemm", left, right, transA=transpose_left, transB=transpose_right)


def _batch_matmul(builder: Builder, node: Node, *arguments: Any) -> Any:
    order = (*range(node.rank - 2), node.rank - 1, node.rank - 2)
    operands = [
        builder.add("Transpose", operand, perm=order) if is_transposed else operand
        for operand, is_transposed in zip(arguments[:2], arguments[2:])
    ]
    return builder.add("MatMul", *operands)


def _gather(builder: Builder, node: Node, table: Any, indices: Any, axis: int, _: int) -> Any:
    if axis == 0 and int8.is_narrow(builder, table, is_multiplied=False):
        return int8.look_up(builder, table, indices)
    return builder.add("Gather", table, indices, axis=axis)


def _split(builder: Builder, node: Node, tensor: Value, axis: int, count: int) -> Any:
    names = builder.add("Split", tensor, outputs=count, axis=axis, num_outputs=count)
    return tuple(tensor._replace(name=name) for name in names)


def _shape(builder: Builder, node: Node, tensor: Value) -> Any:
    shape = builder.add("Shape", tensor)
    sizes = (builder.add("Gather", shape, np.int64(axis)) for axis in range(tensor.rank))
    return tuple(Value(size, np.dtype(np.int64), 0) for size in sizes)


def _strided_slice(
    builder: Builder, node: Node, tensor: Any, starts: Any, ends: Any, steps: Any, *masks: int
) -> Any:
    begin_mask, end_mask, *other_masks = masks
    if any(other_masks) or set(steps) != {1}:
        raise NotImplementedError("the slice has a stride, or adds or removes an axis")
    # If the bit of an axis is set in a mask, the slice is open at that end.
    starts = tuple(0 if begin_mask >> axis & 1 else start for axis, start in enumerate(starts))
    ends = tuple(_END_OF_AXIS if end_mask >> axis & 1 else end for axis, end in enumerate(ends))
    return builder.add("Slice", tensor, builder.int64_vector(starts), builder.int64_vector(ends))


def _gelu_tanh(builder: Builder, node: Node, x: Any) -> Any:
    def times(factor: float, operand: Any) -> Any:
        return builder.add("Mul", operand, np.float32(factor))

    cube = builder.add("Mul", builder.add("Mul", x, x), x)
    inner = times(math.sqrt(2 / math.pi), builder.add("Add", x, times(0.044715, cube)))
    return builder.add(
        "Mul", times(0.5, x), builder.add("Add", builder.add("Tanh", inner), np.float32(1))
    )


def _range(builder: Builder, node: Node, *arguments: Any) -> Any:
    return builder.add("Range", *(builder.cast(number, node.dtype) for number in arguments[:3]))


def _reduce_sum(builder: Builder, node: Node, x: Any, axes: Any, keep_dims: int, _: int) -> Any:
    return builder.add("ReduceSum", x, builder.int64_vector(axes), keepdims=keep_dims)


def _zeros_like(builder: Builder, node: Node, x: Any, *_: Any) -> Any:
    return builder.add("Expand", np.zeros((), node.dtype), builder.add("Shape", x))


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Load", "Depend", "StopGradient", "Identity"), lambda builder, node, x, *_: x),
    **{name: _direct(name) for name in ("Abs", "Cos", "Erf", "Sigmoid", "Sin", "Tanh")},
    **{name: _arithmetic(name) for name in ("Add", "Sub", "Mul", "Equal", "Greater", "Less")},
    "Muls": _arithmetic("Mul"),
    "Maximum": _arithmetic("Max"),
    "Minimum": _arithmetic("Min"),
    "LessEqual": _arithmetic("LessOrEqual"),
    "GreaterEqual": _arithmetic("GreaterOrEqual"),
    "GreaterEqualScalar": _arithmetic("GreaterOrEqual"),
    "ReLU": _direct("Relu"),
    "Select": _direct("Where", 3),
    "BiasAdd": _direct("Add", 2),
    "UpdateState": lambda *_: None,
    "MakeTuple": lambda builder, node, *items: items,
    "TupleGetItem": lambda builder, node, items, index: items[index],
    "Cast": lambda builder, node, x, _: builder.cast(x, node.dtype),
    "Rsqrt": lambda builder, node, x: builder.add("Reciprocal", builder.add("Sqrt", x)),
    "Reshape": lambda builder, node, x, shape: builder.add(
        "Reshape", x, builder.int64_vector(shape)
    ),
    "ExpandDims": lambda builder, node, x, axis: builder.add(
        "Unsqueeze", x, builder.int64_vector(axis)
    ),
    "Transpose": lambda builder, node, x, order: builder.add("Transpose", x, perm=order),
    "Concat": lambda builder, node, parts, axis: builder.add("Concat", *parts, axis=axis),
    "Softmax": lambda builder, node, x, axes: builder.add("Softmax", x, axis=axes[0]),
    "LogSoftmax": lambda builder, node, x, axis: builder.add("LogSoftmax", x, axis=axis),
    "MatMul": _matmul,
    "BatchMatMul": _batch_matmul,
    "Gather": _gather,
    "GeLU": _gelu_tanh,
    "Range": _range,
    "ReduceSum": _reduce_sum,
    "Shape": _shape,
    "Split": _split,
    "StridedSlice": _strided_slice,
    "ZerosLike": _zeros_like,
}
