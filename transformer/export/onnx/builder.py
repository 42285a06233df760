"""Build an ONNX graph node by node."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np

from transformer.utils.extras import import_extra

onnx = import_extra("onnx", "onnx", "writing ONNX")


class Value(NamedTuple):
    """A tensor that is known only when the graph runs."""

    name: str
    dtype: np.dtype
    rank: int


class Builder:
    """Collects the nodes and constants of one ONNX graph.

    An operand may be a `Value`, the name of a node's output, a NumPy array or a number. `weights`
    is the type in which matrices are stored, and `precision` is the type in which they are
    multiplied. Each is "fp32" or "int8".
    """

    def __init__(self, weights: str, precision: str) -> None:
        self.nodes: list[Any] = []
        self.initializers: list[Any] = []
        self.weights = weights
        self.precision = precision
        # The output projection is the matmul with this many outputs. With the precision int8, it
        # multiplies the listed columns of its input in fp32.
        self.vocab_size = 0
        self.outlier_columns = np.zeros(0, np.int64)
        self._name_counter = itertools.count()
        self._cache: dict[tuple[int, str], tuple[Any, Any]] = {}

    def add(self, operator: str, *operands: Any, outputs: int = 1, **attributes: Any) -> Any:
        """Add a node, and return the name of its output, or a list of names if it has several."""
        names = [f"{operator}_{next(self._name_counter)}" for _ in range(outputs)]
        inputs = [self.name_of(operand) for operand in operands]
        self.nodes.append(onnx.helper.make_node(operator, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def name_of(self, operand: Any) -> str:
        """Return the operand's name in the graph. An array or a number is stored as a constant."""
        if isinstance(operand, str):
            return operand
        if isinstance(operand, Value):
            return operand.name
        return str(self.cached(operand, "plain", lambda: self._store(np.asarray(operand))))

    def cached(self, array: Any, purpose: str, compute: Any) -> Any:
        """Call `compute` once for each array and purpose, so that a tied weight is stored once."""
        key = (id(array), purpose)
        if key not in self._cache:
            # The entry keeps `array` alive, so that Python cannot reuse its id.
            self._cache[key] = (array, compute())
        return self._cache[key][1]

    def cast(self, operand: Any, dtype: Any) -> Any:
        if isinstance(operand, Value) and operand.dtype != dtype:
            onnx_dtype = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            return self.add("Cast", operand, to=onnx_dtype)
        return operand if isinstance(operand, Value) else np.asarray(operand, dtype)

    def int64_vector(self, numbers: Any) -> Any:
        """Return an int64 vector operand. Each of `numbers` is a constant or a `Value`."""
        numbers = numbers if isinstance(numbers, tuple) else (numbers,)
        if not any(isinstance(number, Value) for number in numbers):
            return np.array(numbers, np.int64)
        parts = (
            self.add("Reshape", self.cast(number, np.int64), np.ones(1, np.int64))
            for number in numbers
        )
        return self.add("Concat", *parts, axis=0)

    def _store(self, array: np.ndarray) -> str:
        name = f"constant_{next(self._name_counter)}"
        self.initializers.append(onnx.numpy_helper.from_array(array, name))
        return name
