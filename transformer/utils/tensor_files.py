"""The reader and the writer of safetensors files. Both handle one tensor at a time.

The safetensors library maps a whole file into memory, opens it by name, and needs every tensor in
memory to write a file. That takes too much memory for a large model, so this module uses NumPy
instead.
"""

from __future__ import annotations

import abc
import functools
import hashlib
import json
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from transformer.utils.errors import UserError
from transformer.utils.files import OpenFile, atomic_file

Shapes = dict[str, tuple[int, ...]]
RowReader = Callable[[int, int], np.ndarray]  # It returns the rows from a start up to a stop.

_DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
READ_AS = {**_DTYPES, "BF16": np.dtype("<u2")}  # NumPy has no bf16, so its bits are read.
_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
_MAX_HEADER_BYTES = 100_000_000  # The format sets this limit.
_ENTRY_BYTES = 160  # This is enough for one tensor's type, shape and offsets in the header.
_CHECKSUM_KEY = "sha256"


class DamagedTensorFile(UserError):
    """A file of tensors is missing, is truncated, or does not match its checksum."""

    def __init__(self, path: Path, reason: object) -> None:
        super().__init__(f"{path} is missing or damaged ({reason}). Restore it from a copy.")
        self.path = path
        self.reason = str(reason)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.reason)


class LazyTensors(Mapping[str, np.ndarray]):
    """A mapping that reads or computes each array on access, and does not keep it in memory.

    `read_rows(name, start, stop)` may be given if some rows cost less than the whole array.
    """

    def __init__(
        self,
        names: Iterable[str],
        read: Callable[[str], np.ndarray],
        read_rows: Callable[[str, int, int], np.ndarray] | None = None,
    ) -> None:
        self._names = dict.fromkeys(names)
        self._read = read
        self.read_rows = read_rows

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


def row_reader(tensors: Mapping[str, np.ndarray], name: str) -> RowReader:
    """Return a function that gives rows of a tensor. It reads only those rows, where it can."""
    if isinstance(tensors, LazyTensors) and tensors.read_rows:
        return functools.partial(tensors.read_rows, name)
    whole = tensors[name]
    return lambda start, stop: whole[start:stop]


class _Entry(NamedTuple):
    """The type, the shape and the location of one tensor in a safetensors file."""

    dtype: str
    shape: tuple[int, ...]
    start: int  # `start` and `end` are byte offsets from the start of the file.
    end: int


class TensorSource(abc.ABC):
    """Named tensors in any file format, which are read one at a time."""

    path: Path
    shapes: Shapes

    @abc.abstractmethod
    def stored_type(self, name: str) -> str:
        """Return the name that safetensors gives to a tensor's type, such as "BF16"."""

    @abc.abstractmethod
    def read_as_stored(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Return a tensor, or its rows from `start` to `stop`, in its stored type.

        A bf16 tensor is returned as its uint16 bits.
        """

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Return a weight, or its rows from `start` to `stop`, in fp32."""
        dtype = self.stored_type(name)
        if dtype not in _FLOAT_TYPES:
            raise UserError(
                f"{self.path}: the tensor {name} is {dtype}. Quantized weights are not supported. "
                "Use the original, unquantized model."
            )
        values = self.read_as_stored(name, start, stop)
        if dtype == "BF16":  # A bf16 number is the upper half of an fp32 number.
            return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return values.astype(np.float32, copy=False)


class TensorFile(TensorSource):
    """An open safetensors file, whose tensors are read one at a time.

    It still reads the original content after another file is renamed to the same path.
    """

    def __init__(self, file: Path | OpenFile) -> None:
        self.path = file if isinstance(file, Path) else file.path
        try:
            self._file = OpenFile(file) if isinstance(file, Path) else file
            self.metadata, self._entries = _read_header(self._file)
        except (FileNotFoundError, IsADirectoryError) as error:
            raise DamagedTensorFile(self.path, error.strerror) from error
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise DamagedTensorFile(self.path, error) from error
        self.shapes = {name: entry.shape for name, entry in self._entries.items()}

    def stored_type(self, name: str) -> str:
        return self._entries[name].dtype

    def read_as_stored(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        entry = self._entries[name]
        shape, dtype = entry.shape, READ_AS[entry.dtype]
        if shape:
            shape = (len(range(shape[0])[start:stop]), *shape[1:])
        values = np.empty(shape, dtype)
        offset = start * math.prod(shape[1:]) * dtype.itemsize
        self._file.read_into(values.reshape(-1).view(np.uint8).data, entry.start + offset)
        return values

    @property
    def checksum(self) -> str | None:
        return self.metadata.get(_CHECKSUM_KEY)

    def verify(self, checksum_with: str) -> None:
        """Raise DamagedTensorFile if the file does not match its stored checksum.

        `checksum_with` must be the metadata key that was passed to `write_tensor_file`.
        """
        digest = hashlib.sha256(self.metadata.get(checksum_with, "").encode())
        for name, entry in sorted(self._entries.items()):
            digest.update(_label(name, READ_AS.get(entry.dtype, np.dtype("V1")), entry.shape))
            for block in self._file.blocks(entry.start, entry.end):
                digest.update(block)
        if digest.hexdigest() != self.checksum:
            raise DamagedTensorFile(self.path, "its checksum does not match")


def write_tensor_file(
    path: Path,
    tensors: Mapping[str, np.ndarray],
    metadata: Mapping[str, str],
    checksum_with: str | None = None,
    bf16_names: Container[str] = (),
) -> None:
    """Write a safetensors file atomically. Each value of `tensors` is accessed only once.

    If `checksum_with` names a key of `metadata`, the file stores a SHA-256 checksum of the tensors
    and of that metadata value. The tensors in `bf16_names` are uint16 arrays of bf16 bits.
    """
    digest = hashlib.sha256(metadata[checksum_with].encode()) if checksum_with else None
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    # The header comes first, but is known only at the end. The format lets spaces pad it.
    header_size = len(json.dumps([header, list(tensors)])) + _ENTRY_BYTES * (len(tensors) + 1)
    header_size += -header_size % 8
    with atomic_file(path) as stream:
        stream.seek(8 + header_size)
        offset = 0
        for name in sorted(tensors):  # The checksum covers them in this order.
            array = np.asarray(tensors[name], order="C")
            stream.write(array.data)
            if digest:
                digest.update(_label(name, array.dtype, array.shape))
                digest.update(array.data)
            header[name] = {
                "dtype": "BF16" if name in bf16_names else _DTYPE_NAMES[array.dtype],
                "shape": array.shape,
                "data_offsets": (offset, offset + array.nbytes),
            }
            offset += array.nbytes
            del array  # This frees its memory before the next one is made.
        if digest:
            header["__metadata__"][_CHECKSUM_KEY] = digest.hexdigest()
        text = json.dumps(header).encode()
        assert len(text) <= header_size
        stream.seek(0)
        stream.write(header_size.to_bytes(8, "little") + text.ljust(header_size))


def _label(name: str, dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    """Return the bytes that represent a tensor's name, type and shape in the checksum."""
    return f"{name}{dtype.str}{shape}".encode()


def _read_header(file: OpenFile) -> tuple[dict[str, str], dict[str, _Entry]]:
    """Return the metadata and each tensor's entry. The file's size must match the entries."""
    header_size = int.from_bytes(file.read(0, min(8, file.size)), "little")
    if header_size > min(_MAX_HEADER_BYTES, file.size - 8):
        raise ValueError("it does not start with a whole safetensors header")
    position = 8 + header_size
    header = json.loads(file.read(8, position))
    metadata = header.pop("__metadata__", None) or {}
    if not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("its metadata is not text")
    entries = {
        name: _Entry(
            str(entry["dtype"]),
            tuple(entry["shape"]),
            *(position + offset for offset in entry["data_offsets"]),
        )
        for name, entry in header.items()
    }
    for name, entry in sorted(entries.items(), key=lambda item: (item[1].start, item[1].end)):
        numbers = (*entry.shape, entry.start, entry.end)
        is_valid = all(type(number) is int and number >= 0 for number in numbers)
        if is_valid and entry.dtype in READ_AS:
            size = math.prod(entry.shape) * READ_AS[entry.dtype].itemsize
            is_valid = entry.end - entry.start == size
        if not is_valid or entry.start != position:
            raise ValueError(f"its header has a wrong entry for the tensor {name}")
        position = entry.end
    if position != file.size:
        raise ValueError(f"it has {file.size:,} bytes, but its header describes {position:,}")
    return metadata, entries
