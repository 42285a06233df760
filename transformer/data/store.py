"""Token ids on disk, mapped into memory so that a corpus of any size costs little of it."""

from __future__ import annotations

import contextlib
import hashlib
from pathlib import Path

import numpy as np

_ID_TYPE = "<i4"


class TokenStore:
    """One side of a corpus: sentence `i` is `store[i]`, with its end token."""

    def __init__(self, folder: Path, side: str) -> None:
        self.lengths: np.ndarray = np.fromfile(folder / f"{side}.lengths", _ID_TYPE)
        self._ends = np.cumsum(self.lengths, dtype=np.int64)
        self._ids = np.asarray(np.memmap(folder / f"{side}.ids", _ID_TYPE, mode="r"))
        if not len(self._ends) or self._ends[-1] != len(self._ids):
            raise ValueError(f"{side}.ids does not match {side}.lengths")

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> np.ndarray:
        end = self._ends[index]
        return self._ids[end - self.lengths[index] : end]


class TokenStoreWriter(contextlib.ExitStack):
    def __init__(self, folder: Path, side: str) -> None:
        super().__init__()
        paths = (folder / f"{side}.ids", folder / f"{side}.lengths")
        self._streams = [self.enter_context(path.open("wb")) for path in paths]
        self._digests = [hashlib.sha256() for _ in paths]

    def add(self, ids: np.ndarray, lengths: np.ndarray) -> None:
        """Several sentences, one after the other in `ids`."""
        for values, stream, digest in zip((ids, lengths), self._streams, self._digests):
            content = values.astype(_ID_TYPE).tobytes()
            stream.write(content)
            digest.update(content)

    def digests(self) -> list[str]:
        return [digest.hexdigest() for digest in self._digests]
