"""Reads a file that `torch.save` wrote, one tensor at a time.

Since PyTorch 1.6, the file is a zip archive with one pickle and one member for each storage. In the
older form, five pickles are followed by the storages, each of which starts with its size.
"""

from __future__ import annotations

import io
import math
import struct
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from transformer.convert.huggingface.pickles.interpreter import (
    ForbiddenName,
    PickleInterpreter,
    Storage,
    TensorView,
)
from transformer.utils.errors import UserError
from transformer.utils.files import OpenFile
from transformer.utils.tensor_files import READ_AS, DamagedTensorFile, TensorSource

# A tensor takes about 200 bytes of the pickle, so this is enough for 20,000 tensors.
_MAX_PICKLE_BYTES = 4 * 2**20
_ZIP_SIGNATURE = b"PK\x03\x04"
_ZIP_MEMBER_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of two further fields.
_OLDER_FORM_SIGNATURE = 0x1950A86A20F9469CFC6C


class _Extent(NamedTuple):
    """A range of bytes in the file."""

    start: int
    size: int
    checksum: int = 0  # This is the CRC-32 of a zip member, or 0 if none was stored.


class PickleFile(TensorSource):
    """An open pytorch_model.bin, or another pickled state dict."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._file = OpenFile(path)
            is_zipped = self._file.read(0, min(4, self._file.size)) == _ZIP_SIGNATURE
            content, self._extents = self._open_zip() if is_zipped else self._open_older_form()
        except ForbiddenName as error:
            raise UserError(
                f"{path} is a pickle that names {str(error)!r}, which could run code. mindseq "
                "reads only tensors and plain containers, and it ran nothing. Use a safetensors "
                "copy of the model."
            ) from None
        except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile) as error:
            raise DamagedTensorFile(path, str(error)[:200]) from error
        self._views = _as_state_dict(content, path)
        self.shapes = {name: view.shape for name, view in self._views.items()}

    def stored_type(self, name: str) -> str:
        return self._views[name].storage.dtype

    def read_as_stored(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        view = self._views[name]
        if view.shape:
            rows = range(view.shape[0])[start:stop]
            offset = view.offset + rows.start * view.strides[0]
            view = view._replace(offset=offset, shape=(len(rows), *view.shape[1:]))
        if math.prod(view.shape) > view.span:
            raise DamagedTensorFile(
                self.path, f"the tensor {name!r} has more values than it stores"
            )
        dtype = READ_AS[view.storage.dtype]
        extent = self._extents[view.storage.key]
        values = np.empty(view.span, dtype)
        self._file.read_into(
            values.view(np.uint8).data, extent.start + view.offset * dtype.itemsize
        )
        if values.nbytes == extent.size:
            self._verify(values.data, extent)
        strides = [stride * dtype.itemsize for stride in view.strides]
        return np.asarray(np.lib.stride_tricks.as_strided(values, view.shape, strides), order="C")

    def _open_zip(self) -> tuple[Any, dict[str, _Extent]]:
        """Return the value of the pickle, and the place of each storage."""
        with zipfile.ZipFile(self.path) as archive:
            # All members are in one folder, whose name does not matter.
            members = {info.filename.partition("/")[2]: info for info in archive.infolist()}

        def locate(name: str) -> _Extent:
            if name not in members:
                raise ValueError(f"its archive has no member {name!r}")
            info = members[name]
            if info.compress_type != zipfile.ZIP_STORED:
                raise ValueError("its archive is compressed, which torch.save never does")
            header = self._read(_Extent(info.header_offset, _ZIP_MEMBER_HEADER.size))
            start = info.header_offset + len(header) + sum(_ZIP_MEMBER_HEADER.unpack(header))
            return self._inside_file(_Extent(start, info.file_size, info.CRC))

        if "byteorder" in members and self._read(locate("byteorder")) != b"little":
            raise ValueError("its numbers are not little-endian")
        interpreter = PickleInterpreter(io.BytesIO(self._read(locate("data.pkl"))))
        content = interpreter.load()
        extents = {key: locate(f"data/{key}") for key in interpreter.storages}
        if any(extents[key].size != _bytes_of(item) for key, item in interpreter.storages.items()):
            raise ValueError("a storage does not have the size that its pickle states")
        return content, extents

    def _open_older_form(self) -> tuple[Any, dict[str, _Extent]]:
        """Return the value of the main pickle, and the place of each storage."""
        stream = io.BytesIO(self._file.read(0, min(self._file.size, _MAX_PICKLE_BYTES)))
        interpreter = PickleInterpreter(stream)
        if interpreter.load() != _OLDER_FORM_SIGNATURE:
            raise ValueError("torch.save did not write it")
        # The storages are little-endian, whatever the system was.
        _version, _system, content, keys = (interpreter.load() for _ in range(4))
        storages = interpreter.storages
        is_list_of_keys = isinstance(keys, list) and all(isinstance(key, str) for key in keys)
        if not is_list_of_keys or len(keys) != len(storages) or set(keys) != set(storages):
            raise ValueError("its list of storages is wrong")
        extents = {}
        position = stream.tell()
        for key in keys:
            if int.from_bytes(self._read(_Extent(position, 8)), "little") != storages[key].size:
                raise ValueError("a storage does not have the size that its pickle states")
            extents[key] = self._inside_file(_Extent(position + 8, _bytes_of(storages[key])))
            position += 8 + extents[key].size
        return content, extents

    def _inside_file(self, extent: _Extent) -> _Extent:
        if not 0 <= extent.start <= self._file.size - extent.size:
            raise ValueError("it is shorter than its contents")
        return extent

    def _read(self, extent: _Extent) -> bytes:
        """Return a part of the file that is not a storage."""
        if self._inside_file(extent).size > _MAX_PICKLE_BYTES:
            raise ValueError(f"its pickle has more than {_MAX_PICKLE_BYTES:,} bytes")
        content = self._file.read(extent.start, extent.start + extent.size)
        self._verify(content, extent)
        return content

    def _verify(self, content: bytes | memoryview, extent: _Extent) -> None:
        if extent.checksum and zlib.crc32(content) != extent.checksum:
            raise DamagedTensorFile(self.path, "its checksum does not match")


def _bytes_of(storage: Storage) -> int:
    return storage.size * READ_AS[storage.dtype].itemsize


def _as_state_dict(content: Any, path: Path) -> dict[str, TensorView]:
    """Return `content` if it maps names to tensors. Otherwise raise a UserError."""
    advice = "Save the model with save_pretrained, or with torch.save(model.state_dict(), FILE)."
    if not isinstance(content, dict):
        raise UserError(f"{path} does not map names to tensors. {advice}")
    for name, value in content.items():
        if not isinstance(value, TensorView):
            raise UserError(f"{path}: its entry {name!r} is not a tensor. {advice}")
    return content
