"""Checksums that show damage to prepared data, also where it keeps a file's size."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from transformer.utils.errors import UserError

# A batch reads sentences from all over a store, and each costs the check of one block. A block
# is therefore small. Its size is part of the stored format.
IDS_PER_BLOCK = 4096

_CHECKSUM_TYPE = "<u4"
_READ_SIZE = 1 << 20


class DamagedDataError(UserError):
    @classmethod
    def of(cls, folder: Path, cause: object) -> DamagedDataError:
        return cls(
            f"the prepared data in {folder} is damaged ({cause}). Delete that folder, and it is "
            "prepared again."
        )


def file_checksums(folder: Path, names: Iterable[str]) -> dict[str, int]:
    """Return the CRC-32 of each named file."""
    checksums = dict.fromkeys(names, 0)
    for name in checksums:
        with (folder / name).open("rb") as stream:
            while content := stream.read(_READ_SIZE):
                checksums[name] = zlib.crc32(content, checksums[name])
    return checksums


def verify_files(folder: Path, expected: dict[str, int]) -> None:
    """Raise ValueError if a file does not have its expected checksum."""
    for name, checksum in file_checksums(folder, expected).items():
        if checksum != expected[name]:
            raise ValueError(f"{name} does not match its checksum")


class BlockChecksums:
    """The CRC-32 of each block of a stream of ids, computed while the stream is written."""

    def __init__(self) -> None:
        self._checksums: list[int] = []
        self._missing_ids = 0  # that would complete the last block

    def update(self, ids: np.ndarray) -> None:
        while len(ids):
            if not self._missing_ids:
                self._checksums.append(0)
                self._missing_ids = IDS_PER_BLOCK
            part = ids[: self._missing_ids]
            self._checksums[-1] = zlib.crc32(part.data, self._checksums[-1])
            self._missing_ids -= len(part)
            ids = ids[len(part) :]

    def save(self, path: Path) -> None:
        path.write_bytes(np.array(self._checksums, _CHECKSUM_TYPE).tobytes())


class BlockVerifier:
    """Verifies each block of a mapped file of ids once, when that block is first needed."""

    def __init__(self, ids: np.ndarray, ids_path: Path, checksums_path: Path) -> None:
        self._ids, self._ids_path = ids, ids_path
        self._checksums = np.fromfile(checksums_path, _CHECKSUM_TYPE)
        if len(self._checksums) != -(-len(ids) // IDS_PER_BLOCK):
            raise ValueError(f"{ids_path.name} does not match {checksums_path.name}")
        self._is_verified = bytearray(len(self._checksums))

    def verify(self, start: int, end: int) -> None:
        """Raise UserError if a block that holds some of `ids[start:end]` is damaged."""
        for block in range(start // IDS_PER_BLOCK, (end - 1) // IDS_PER_BLOCK + 1):
            if self._is_verified[block]:
                continue
            ids = self._ids[block * IDS_PER_BLOCK : (block + 1) * IDS_PER_BLOCK]
            if zlib.crc32(ids.data) != self._checksums[block]:
                raise DamagedDataError.of(
                    self._ids_path.parent, f"{self._ids_path.name} does not match its checksum"
                )
            self._is_verified[block] = True
