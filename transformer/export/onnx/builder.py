"""An ONNX graph as it is being made."""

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
    """Operands are values, arrays or numbers."""

    def __init__(self, quantizes: bool) -> None:
        self.nodes: list[Any] = []
        self.initializers: list[Any] = []
        self.quantizes = quantizes
        self._numbers = itertools.count()
        self._stored: dict[tuple[int, str], tuple[Any, Any]] = {}

    def add(self, operator: str, *operands: Any, outputs: int = 1, **attributes: Any) -> Any:
        """The name of the result, or a list of them."""
        names = [f"{operator}_{next(self._numbers)}" for _ in range(outputs)]
        inputs = [self.name_of(one) for one in operands]
        self.nodes.append(onnx.helper.make_node(operator, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def name_of(self, operand: Any) -> str:
        if isinstance(operand, (str, Value)):
            return operand if isinstance(operand, str) else operand.name
        return str(self.once(operand, "plain", lambda: self._store(np.asarray(operand))))

    def once(self, array: Any, use: str, make: Any) -> Any:
        """So that a tied table is stored once."""
        if (id(array), use) not in self._stored:
            self._stored[id(array), use] = (array, make())  # which keeps its id taken
        return self._stored[id(array), use][1]

    def cast(self, operand: Any, dtype: Any) -> Any:
        if isinstance(operand, Value) and operand.dtype != dtype:
            to = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            return self.add("Cast", operand, to=to)
        return operand if isinstance(operand, Value) else np.asarray(operand, dtype)

    def sizes(self, numbers: Any) -> Any:
        """An int64 vector, of numbers some of which may be values."""
        numbers = numbers if isinstance(numbers, tuple) else (numbers,)
        if not any(isinstance(one, Value) for one in numbers):
            return np.array(numbers, np.int64)
        parts = (
            self.add("Reshape", self.cast(one, np.int64), np.ones(1, np.int64)) for one in numbers
        )
        return self.add("Concat", *parts, axis=0)

    def in_8_bits(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """int8 codes, and a scale for each row."""

        def quantize() -> tuple[np.ndarray, np.ndarray]:
            scales = np.maximum(np.abs(matrix).max(axis=1), 1e-30) / 127
            return np.rint(matrix / scales[:, None]).astype(np.int8), scales.astype(np.float32)

        codes, scales = self.once(matrix, "int8", quantize)
        return codes, scales

    def _store(self, array: np.ndarray) -> str:
        name = f"constant_{next(self._numbers)}"
        self.initializers.append(onnx.numpy_helper.from_array(array, name))
        return name
