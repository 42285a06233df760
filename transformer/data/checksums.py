"""Checksums detect damage to prepared data, even if a file's size is unchanged."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from transformer.utils.errors import UserError

# A batch reads sentences from all over a token store, and reading a sentence verifies its whole
# block. Blocks are therefore small. The block size is part of the stored format.
IDS_PER_BLOCK = 4096

_CHECKSUM_TYPE = "<u4"
_READ_SIZE = 1 << 20


class DamagedDataError(UserError):
    """A file in a folder of prepared data is missing or damaged."""

    @classmethod
    def of(cls, folder: Path, cause: object) -> DamagedDataError:
        """Return the error for `folder`, with `cause` in its message."""
        return cls(
            f"the prepared data in {folder} is damaged ({cause}). Delete that folder, and the "
            "next run will prepare the data again."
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
    """Computes the CRC-32 of each block of token ids while the ids are written."""

    def __init__(self) -> None:
        self._checksums: list[int] = []
        self._missing_ids = 0  # the number of ids that the last block still needs

    def update(self, ids: np.ndarray) -> None:
        """Add the next ids to the checksums. They may start or end inside a block."""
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
    """Verifies each block of a memory-mapped file of ids when the block is first read."""

    def __init__(self, ids: np.ndarray, ids_path: Path, checksums_path: Path) -> None:
        self._ids = ids
        self._ids_path = ids_path
        self._checksums = np.fromfile(checksums_path, _CHECKSUM_TYPE)
        if len(self._checksums) != math.ceil(len(ids) / IDS_PER_BLOCK):
            raise ValueError(f"{ids_path.name} does not match {checksums_path.name}")
        self._is_verified = bytearray(len(self._checksums))

    def verify(self, start: int, end: int) -> None:
        """Raise a UserError if a block that overlaps `ids[start:end]` is damaged."""
        for block in range(start // IDS_PER_BLOCK, (end - 1) // IDS_PER_BLOCK + 1):
            if self._is_verified[block]:
                continue
            ids = self._ids[block * IDS_PER_BLOCK : (block + 1) * IDS_PER_BLOCK]
            if zlib.crc32(ids.data) != self._checksums[block]:
                raise DamagedDataError.of(
                    self._ids_path.parent, f"{self._ids_path.name} does not match its checksum"
                )
            self._is_verified[block] = True
