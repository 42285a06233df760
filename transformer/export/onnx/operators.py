"""What each of MindSpore's operators in the decoding graphs is in ONNX.

Each takes the builder, the node and the operator's arguments, and gives its result: a name, or
anything else that later operators can take as an argument.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from transformer.export.onnx.builder import Builder, Value
from transformer.export.onnx.mindir_nodes import Node

Rule = Callable[..., Any]

_LEAST_QUANTIZED = 4096  # values of a matrix
_END = 2**62


def _plain(operator: str, count: int = 1) -> Rule:
    return lambda graph, node, *arguments: graph.add(operator, *arguments[:count])


def _arithmetic(operator: str) -> Rule:
    def rule(graph: Builder, node: Node, left: Any, right: Any) -> Any:
        dtypes = (one.dtype for one in (left, right) if isinstance(one, Value))
        dtype = np.result_type(*dtypes) if node.dtype == bool else node.dtype
        return graph.add(operator, graph.cast(left, dtype), graph.cast(right, dtype))

    return rule


def _is_quantized(graph: Builder, operand: Any) -> bool:
    is_matrix = (
        isinstance(operand, np.ndarray) and operand.ndim == 2 and operand.dtype == np.float32
    )
    return graph.quantizes and is_matrix and operand.size >= _LEAST_QUANTIZED


def _matmul(
    graph: Builder, node: Node, left: Any, right: Any, flip_left: int, flip_right: int
) -> Any:
    if flip_right and not flip_left and _is_quantized(graph, right):
        codes, scales = graph.in_8_bits(right)
        weight = graph.add("Transpose", codes, perm=(1, 0))  # which is done once, at loading
        return graph.add("MatMul", left, graph.add("DequantizeLinear", weight, scales, axis=1))
    return graph.add("Gemm", left, right, transA=flip_left, transB=flip_right)


def _batch_matmul(graph: Builder, node: Node, *arguments: Any) -> Any:
    order = (*range(node.rank - 2), node.rank - 1, node.rank - 2)
    sides = zip(arguments[:2], arguments[2:])
    return graph.add(
        "MatMul", *(graph.add("Transpose", one, perm=order) if flip else one for one, flip in sides)
    )


def _gather(graph: Builder, node: Node, table: Any, places: Any, axis: int, _: int) -> Any:
    if axis or not _is_quantized(graph, table):
        return graph.add("Gather", table, places, axis=axis)
    codes, scales = graph.in_8_bits(table)
    rows = Value(graph.add("Gather", codes, places), codes.dtype, node.rank)
    return graph.add(
        "Mul", graph.cast(rows, np.float32), graph.add("Gather", scales[:, None], places)
    )


def _split(graph: Builder, node: Node, whole: Value, axis: int, count: int) -> Any:
    names = graph.add("Split", whole, outputs=count, axis=axis, num_outputs=count)
    return tuple(whole._replace(name=name) for name in names)


def _shape(graph: Builder, node: Node, tensor: Value) -> Any:
    shape = graph.add("Shape", tensor)
    sizes = (graph.add("Gather", shape, np.int64(axis)) for axis in range(tensor.rank))
    return tuple(Value(size, np.dtype(np.int64), 0) for size in sizes)


def _strided_slice(
    graph: Builder, node: Node, whole: Any, starts: Any, ends: Any, steps: Any, *masks: int
) -> Any:
    open_starts, open_ends, *others = masks
    if any(others) or set(steps) != {1}:
        raise NotImplementedError("a slice that steps, adds an axis or drops one")
    starts = tuple(0 if open_starts >> axis & 1 else one for axis, one in enumerate(starts))
    ends = tuple(_END if open_ends >> axis & 1 else one for axis, one in enumerate(ends))
    return graph.add("Slice", whole, graph.sizes(starts), graph.sizes(ends))


def _gelu_tanh(graph: Builder, node: Node, x: Any) -> Any:
    def times(factor: float, operand: Any) -> Any:
        return graph.add("Mul", operand, np.float32(factor))

    cube = graph.add("Mul", graph.add("Mul", x, x), x)
    inner = times(math.sqrt(2 / math.pi), graph.add("Add", x, times(0.044715, cube)))
    return graph.add(
        "Mul", times(0.5, x), graph.add("Add", graph.add("Tanh", inner), np.float32(1))
    )


def _range(graph: Builder, node: Node, *arguments: Any) -> Any:
    return graph.add("Range", *(graph.cast(one, node.dtype) for one in arguments[:3]))


def _reduce_sum(graph: Builder, node: Node, x: Any, axes: Any, keeps: int, _: int) -> Any:
    return graph.add("ReduceSum", x, graph.sizes(axes), keepdims=keeps)


def _zeros_like(graph: Builder, node: Node, x: Any, *_: Any) -> Any:
    return graph.add("Expand", np.zeros((), node.dtype), graph.add("Shape", x))


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Load", "Depend", "StopGradient", "Identity"), lambda graph, node, x, *_: x),
    **{name: _plain(name) for name in ("Abs", "Cos", "Erf", "Sigmoid", "Sin", "Tanh")},
    **{name: _arithmetic(name) for name in ("Add", "Sub", "Mul", "Equal", "Greater", "Less")},
    "Muls": _arithmetic("Mul"),
    "Maximum": _arithmetic("Max"),
    "Minimum": _arithmetic("Min"),
    "LessEqual": _arithmetic("LessOrEqual"),
    "GreaterEqual": _arithmetic("GreaterOrEqual"),
    "GreaterEqualScalar": _arithmetic("GreaterOrEqual"),
    "ReLU": _plain("Relu"),
    "Select": _plain("Where", 3),
    "BiasAdd": _plain("Add", 2),
    "UpdateState": lambda *_: None,
    "MakeTuple": lambda graph, node, *items: items,
    "TupleGetItem": lambda graph, node, items, index: items[index],
    "Cast": lambda graph, node, x, _: graph.cast(x, node.dtype),
    "Rsqrt": lambda graph, node, x: graph.add("Reciprocal", graph.add("Sqrt", x)),
    "Reshape": lambda graph, node, x, shape: graph.add("Reshape", x, graph.sizes(shape)),
    "ExpandDims": lambda graph, node, x, axis: graph.add("Unsqueeze", x, graph.sizes(axis)),
    "Transpose": lambda graph, node, x, order: graph.add("Transpose", x, perm=order),
    "Concat": lambda graph, node, parts, axis: graph.add("Concat", *parts, axis=axis),
    "Softmax": lambda graph, node, x, axes: graph.add("Softmax", x, axis=axes[0]),
    "LogSoftmax": lambda graph, node, x, axis: graph.add("LogSoftmax", x, axis=axis),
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
