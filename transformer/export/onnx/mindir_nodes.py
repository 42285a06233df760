"""Read a MINDIR file that has no control flow as a list of operator calls."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mindspore.train import mind_ir_pb2

_Attribute = mind_ir_pb2.AttributeProto
_DTYPES = {1: "<f4", 2: "u1", 3: "i1", 6: "<i4", 7: "<i8", 9: "?", 10: "<f2", 11: "<f8"}


class Node(NamedTuple):
    """One operator call. Its inputs name graph inputs, constants or earlier nodes."""

    name: str
    operator: str
    inputs: list[str]
    dtype: Any  # The dtype of the result, if the result is a single tensor or number.
    rank: int


class Graph(NamedTuple):
    """A MINDIR graph, with its nodes in the order in which they run."""

    inputs: list[str]
    constants: dict[str, Any]  # The weights, and other arrays, numbers and tuples of numbers.
    nodes: list[Node]
    output: str


def read_graph(path: Path) -> Graph:
    graph = mind_ir_pb2.ModelProto.FromString(path.read_bytes()).graph
    constants = {weight.name: _read_array(weight, path) for weight in graph.parameter}
    nodes = []
    for node in graph.node:
        if node.op_type == "Constant":
            constants[node.name] = _read_constant(node.attribute[0], path)
            continue
        shapes = [attribute for attribute in node.attribute if attribute.name == "shape"]
        results = [tensor for shape in shapes for tensor in shape.tensors]
        dtype = np.dtype(_DTYPES[results[0].data_type]) if results else None
        operator = node.op_type.removeprefix("REF::").partition(":")[0]
        rank = len(results[0].dims) if results else 0
        nodes.append(Node(node.output[0], operator, list(node.input), dtype, rank))
    input_names = [graph_input.name for graph_input in graph.input]
    return Graph(input_names, constants, nodes, graph.output[0].name)


def _read_constant(attribute: Any, path: Path) -> Any:
    """Return the value of a constant node as an array, a number, a tuple or None."""
    if attribute.type == _Attribute.TENSORS:
        tensor = attribute.tensors[0]
        return _read_array(tensor, path) if tensor.raw_data else None
    if attribute.type in (_Attribute.TUPLE, _Attribute.LIST):
        return tuple(_read_constant(item, path) for item in attribute.values)
    if attribute.type in (_Attribute.FLOAT, _Attribute.DOUBLE):
        return [*attribute.floats, *attribute.doubles, attribute.f or attribute.d][0]
    return [*attribute.ints, attribute.i][0]


def _read_array(tensor: Any, path: Path) -> np.ndarray:
    """Return a stored tensor. A large graph keeps its weights in other files beside `path`."""
    dtype = np.dtype(_DTYPES[tensor.data_type])
    external = tensor.external_data
    if not external.location:
        return np.frombuffer(tensor.raw_data, dtype).reshape(tensor.dims)
    return np.memmap(
        path.parent / external.location, dtype, "r", external.offset, tuple(tensor.dims)
    )
