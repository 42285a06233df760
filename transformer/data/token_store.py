"""Store token ids on disk. The files are memory-mapped, so a large corpus needs little RAM."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from transformer.data.checksums import BlockChecksums, BlockVerifier

_ID_TYPE = "<i4"
_MAX_IDS_VERIFIED_AT_START = 1 << 24  # verifying 64 MB takes less than 0.1 seconds
_SAMPLED_SENTENCES = 256


class TokenStore:
    """Reads one side of a corpus. `store[i]` is the ids of sentence `i`, with its end token."""

    def __init__(self, folder: Path, side: str, has_checksums: bool = False) -> None:
        self._ids_path = folder / f"{side}.ids"
        self.lengths: np.ndarray = np.fromfile(folder / f"{side}.lengths", _ID_TYPE)
        self._ends = np.cumsum(self.lengths, dtype=np.int64)
        self._ids = np.asarray(np.memmap(self._ids_path, _ID_TYPE, mode="r"))
        if not len(self._ends) or self._ends[-1] != len(self._ids):
            raise ValueError(f"{side}.ids does not match {side}.lengths")
        self.is_small = len(self._ids) <= _MAX_IDS_VERIFIED_AT_START
        self._verifier: BlockVerifier | None = None
        if has_checksums:
            verifier = BlockVerifier(self._ids, self._ids_path, folder / f"{side}.checksums")
            if self.is_small:
                verifier.verify(0, len(self._ids))
            else:  # a sample reveals widespread damage before the model is compiled
                for end in self._sampled_ends().tolist():
                    verifier.verify(end - 1, end)
                self._verifier = verifier

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> np.ndarray:
        end = self._ends.item(index)
        start = end - self.lengths.item(index)
        if self._verifier:
            self._verifier.verify(start, end)
        return self._ids[start:end]

    def count_negative_ids(self) -> np.ndarray:
        """Read the whole store, and return the number of negative ids in each sentence."""
        sentences = np.searchsorted(self._ends, np.flatnonzero(self._ids < 0), side="right")
        return np.bincount(sentences, minlength=len(self))

    def digests(self) -> list[str]:
        """Read the whole store, and return the same digests as `TokenStoreWriter.digests`."""
        return [hashlib.sha256(values.data).hexdigest() for values in (self._ids, self.lengths)]

    def check_end_tokens(self, end_token: int) -> None:
        """Check a sample of the sentences, and raise ValueError if one lacks `end_token`."""
        if (self._ids[self._sampled_ends() - 1] != end_token).any():
            raise ValueError(f"sentences in {self._ids_path.name} lack their end token")

    def _sampled_ends(self) -> np.ndarray:
        """Return the end offsets of sentences that are spread evenly over the store."""
        return self._ends[np.linspace(0, len(self) - 1, _SAMPLED_SENTENCES).astype(np.int64)]


class TokenStoreWriter(contextlib.ExitStack):
    """Writes the ids, lengths and checksums of one side. Use it in a `with` statement."""

    def __init__(self, folder: Path, side: str) -> None:
        super().__init__()
        paths = (folder / f"{side}.ids", folder / f"{side}.lengths")
        self._streams = [self.enter_context(path.open("wb")) for path in paths]
        self._digests = [hashlib.sha256() for _ in paths]
        self._checksums = BlockChecksums()
        self.callback(self._checksums.save, folder / f"{side}.checksums")

    def add(self, ids: np.ndarray, lengths: np.ndarray) -> None:
        """Append sentences. `ids` holds their concatenated ids, and `lengths` their lengths."""
        for values, stream, digest in zip((ids, lengths), self._streams, self._digests):
            content = values.astype(_ID_TYPE).tobytes()
            stream.write(content)
            digest.update(content)
        self._checksums.update(ids.astype(_ID_TYPE))

    def digests(self) -> list[str]:
        """Return the SHA-256 digests of the ids and of the lengths written so far."""
        return [digest.hexdigest() for digest in self._digests]


def fingerprint_of(stores: Sequence[TokenStore | TokenStoreWriter]) -> str:
    """Return one digest of all ids and lengths of the source and the target."""
    digests = [digest for store in stores for digest in store.digests()]
    return hashlib.sha256(json.dumps(digests).encode()).hexdigest()
