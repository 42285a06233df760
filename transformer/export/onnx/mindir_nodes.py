"""A MINDIR file with no branches, read as a list of operators over constants and names."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mindspore.train import mind_ir_pb2

_Kind = mind_ir_pb2.AttributeProto
_DTYPES = {1: "<f4", 2: "u1", 3: "i1", 6: "<i4", 7: "<i8", 9: "?", 10: "<f2", 11: "<f8"}


class Node(NamedTuple):
    name: str
    operator: str
    inputs: list[str]
    dtype: Any  # of its result, if that is one tensor or number
    rank: int


class Graph(NamedTuple):
    inputs: list[str]
    constants: dict[str, Any]  # arrays, numbers and tuples of numbers; the weights too
    nodes: list[Node]
    output: str


def read_graph(path: Path) -> Graph:
    graph = mind_ir_pb2.ModelProto.FromString(path.read_bytes()).graph
    constants = {weight.name: _array(weight, path) for weight in graph.parameter}
    nodes = []
    for node in graph.node:
        if node.op_type == "Constant":
            constants[node.name] = _value(node.attribute[0], path)
            continue
        results = [one for own in node.attribute if own.name == "shape" for one in own.tensors]
        dtype = np.dtype(_DTYPES[results[0].data_type]) if results else None
        operator = node.op_type.removeprefix("REF::").partition(":")[0]
        rank = len(results[0].dims) if results else 0
        nodes.append(Node(node.output[0], operator, list(node.input), dtype, rank))
    return Graph([one.name for one in graph.input], constants, nodes, graph.output[0].name)


def _value(attribute: Any, path: Path) -> Any:
    if attribute.type == _Kind.TENSORS:
        tensor = attribute.tensors[0]
        return _array(tensor, path) if tensor.raw_data else None
    if attribute.type in (_Kind.TUPLE, _Kind.LIST):
        return tuple(_value(one, path) for one in attribute.values)
    if attribute.type in (_Kind.FLOAT, _Kind.DOUBLE):
        return [*attribute.floats, *attribute.doubles, attribute.f or attribute.d][0]
    return [*attribute.ints, attribute.i][0]


def _array(tensor: Any, path: Path) -> np.ndarray:
    dtype, place = np.dtype(_DTYPES[tensor.data_type]), tensor.external_data
    if not place.location:
        return np.frombuffer(tensor.raw_data, dtype).reshape(tensor.dims)
    return np.memmap(path.parent / place.location, dtype, "r", place.offset, tuple(tensor.dims))
