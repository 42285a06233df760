"""Safetensors files, read and written a tensor at a time.

The library maps a whole file into memory, where it would count beside the copies that are made
of it, and NumPy has no bf16 for it to return. So it checks a file, and NumPy moves the bytes.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import safetensors

from transformer.errors import UserError
from transformer.files import atomic_file
from transformer.model.spec import Shapes

_STORED_AS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class LazyWeights(Mapping[str, np.ndarray]):
    """Each array is made anew when it is asked for, and is not kept."""

    def __init__(self, names: Iterable[str], read: Callable[[str], np.ndarray]) -> None:
        self._names, self._read = dict.fromkeys(names), read

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._names:
            raise KeyError(name)
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class TensorFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with safetensors.safe_open(path, "np"), path.open("rb") as stream:
                size = int.from_bytes(stream.read(8), "little")
                self._entries, self._start = json.loads(stream.read(size)), 8 + size
        except (OSError, safetensors.SafetensorError) as error:
            raise UserError(
                f"{path} is missing or damaged ({error}). Restore it from a copy."
            ) from error
        self.metadata: dict[str, str] = self._entries.pop("__metadata__", None) or {}
        self.shapes: Shapes = {name: tuple(one["shape"]) for name, one in self._entries.items()}

    def read(self, name: str) -> np.ndarray:
        """In fp32, whatever kind of float it is stored as."""
        entry, shape = self._entries[name], self.shapes[name]
        if entry["dtype"] not in _STORED_AS:
            raise UserError(
                f"{self.path}: the tensor {name} is {entry['dtype']}. Quantized weights are not "
                "read: use the model that they were made from."
            )
        offset = self._start + entry["data_offsets"][0]
        values = np.fromfile(self.path, _STORED_AS[entry["dtype"]], math.prod(shape), offset=offset)
        if entry["dtype"] == "BF16":  # the upper half of an fp32
            values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return values.astype(np.float32, copy=False).reshape(shape)


def write_tensors(
    path: Path,
    shapes: Shapes,
    arrays: Mapping[str, np.ndarray],
    metadata: dict[str, str] | None = None,
) -> None:
    # transformers asks for that format.
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with atomic_file(path) as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for name, shape in shapes.items():
            stream.write(np.ascontiguousarray(arrays[name], "<f4").reshape(shape).data)


def check_shapes(origin: object, found: Shapes, expected: Shapes, way_out: str) -> None:
    problems = [
        *(f"{name} is missing" for name in expected if name not in found),
        *(f"{name} is not one of this architecture" for name in found if name not in expected),
        *(
            f"{name} has the shape {list(found[name])}, not {list(shape)}"
            for name, shape in expected.items()
            if found.get(name, shape) != shape
        ),
    ]
    if problems:
        more = f" (and {len(problems) - 3} more)" * (len(problems) > 3)
        raise UserError(
            f"the weights in {origin} do not fit its description: the tensor "
            f"{'; '.join(problems[:3])}{more}. {way_out}"
        )
