"""The checkpoint files of a run. Each is a safetensors file with a checksum.

The file `update-N.safetensors` holds the state and all tensors. If the model is split over ranks,
each rank writes its slices to `update-N.rank-R.safetensors`, and the first file is only an index,
with the state and the checksums of the rank files. The index is written last and removed first, so
a checkpoint exists exactly when `update-N.safetensors` does.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from transformer.training.checkpoint.rank_files import SPLIT_FORMAT_VERSION, RankFiles
from transformer.utils.errors import RunError, UserError
from transformer.utils.files import check_format_version, exists_on_shared_storage, write_json
from transformer.utils.tensor_files import (
    DamagedTensorFile,
    LazyTensors,
    TensorFile,
    write_tensor_file,
)

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1  # A checkpoint in one file keeps this version, so that older releases open it.
_RANK_CHECKSUMS = "rank_checksums"  # the only tensor of an index: uint8 [ranks, 32]
_WAIT_SECONDS = 60  # A network file system shows the files of other machines with a delay.

Arrays = Mapping[str, np.ndarray]


class DamagedCheckpoint(Exception):
    """A checkpoint is missing, is truncated, or does not match its checksum."""


@dataclass(frozen=True)
class Checkpoint:
    """The tensors and the state of a run. The mappings may read each tensor only on demand."""

    parts: Mapping[str, Arrays]  # For example, parts["model"]["target_embedding"].
    state: dict[str, Any]


class CheckpointFolder:
    """Saves, finds, loads and removes the checkpoints of one run.

    A checkpoint is written before the validation of the same update, so that a failed validation
    loses no training progress. The validation changes only the state and no tensor, so `amend`
    writes that state into the small file `amendment`. Without that file, a resume repeats the
    validation.
    """

    def __init__(self, folder: Path, amendment: Path) -> None:
        self.folder, self.amendment = folder, amendment

    def path(self, update: int) -> Path:
        return self.folder / f"update-{update:08d}.safetensors"

    def rank_path(self, update: int, rank: int) -> Path:
        return self.folder / f"update-{update:08d}.rank-{rank:04d}.safetensors"

    def updates(self) -> list[int]:
        """Return the update numbers of the checkpoints, oldest first."""
        names = (path.name for path in self.folder.glob("update-*"))
        matches = (re.fullmatch(r"update-([0-9]{8,})\.safetensors", name) for name in names)
        return sorted(int(match[1]) for match in matches if match)

    def save(self, update: int, checkpoint: Checkpoint) -> None:
        """Write a checkpoint of whole tensors as one file."""
        metadata = {"format_version": str(FORMAT_VERSION), "state": json.dumps(checkpoint.state)}
        write_tensor_file(self.path(update), flattened(checkpoint.parts), metadata, "state")

    def save_index(self, update: int, checksums: Sequence[str], state: dict[str, Any]) -> None:
        """Make a checkpoint of the synced rank files, whose `checksums` are in the ranks' order."""
        deadline = time.monotonic() + _WAIT_SECONDS
        for rank in range(len(checksums)):
            path = self.rank_path(update, rank)
            while not exists_on_shared_storage(path) and time.monotonic() < deadline:
                time.sleep(0.5)
        try:  # Older checkpoints will be removed in favour of this one, so it must open.
            with self._explaining_errors(update):
                self._open_rank_files(update, checksums)
        except DamagedCheckpoint as error:
            raise RunError(
                f"{error} right after it was written. Earlier checkpoints are not damaged. Check "
                "the storage, then run the same command again."
            ) from error
        digests = np.array([list(bytes.fromhex(checksum)) for checksum in checksums], np.uint8)
        metadata = {"format_version": str(SPLIT_FORMAT_VERSION), "state": json.dumps(state)}
        write_tensor_file(self.path(update), {_RANK_CHECKSUMS: digests}, metadata, "state")

    def amend(self, update: int, state: dict[str, Any]) -> None:
        """Store a new state for the newest checkpoint, without rewriting the checkpoint file."""
        with self._explaining_errors(update):
            file = TensorFile(self.path(update))
        text = json.dumps(state)
        write_json(self.amendment, {"sha256": _amendment_checksum(file, text), "state": text})

    def load(self, update: int, verify: bool = True) -> Checkpoint:
        """Open a checkpoint. Its tensors are read later, whole or by rows, from the open files.

        With `verify`, all of its bytes are first compared with their checksums.
        """
        with self._explaining_errors(update):
            file = self._open(update)
            if verify:
                file.verify("state")
            tensors: TensorFile | RankFiles = file
            if _RANK_CHECKSUMS in file.shapes:
                digests = file.read_as_stored(_RANK_CHECKSUMS)
                tensors = self._open_rank_files(update, [row.tobytes().hex() for row in digests])
                if verify:
                    tensors.verify()
            names = {name.partition("/")[0] for name in tensors.shapes}
            parts = {part: _part_of(tensors, part) for part in names}
            return Checkpoint(parts, self._state_of(file))

    def read_state(self, update: int) -> dict[str, Any]:
        """Return a checkpoint's state without reading or verifying its tensors."""
        with self._explaining_errors(update):
            return self._state_of(self._open(update))

    def load_newest(self) -> Checkpoint | None:
        """Return the newest undamaged checkpoint, or None if the run has not written any."""
        updates = self.updates()
        for update in reversed(updates):
            try:
                return self.load(update)
            except DamagedCheckpoint as error:
                logger.warning("%s, so an earlier one is tried.", error)
        if updates:
            raise UserError(
                f"every checkpoint in {self.folder} is damaged. Restore one from a copy, or start "
                "a new run with --run-dir."
            )
        return None

    def set_aside_after(self, update: int, suffix: str) -> None:
        """Give the checkpoints after `update` another suffix, so that a resume ignores them."""
        for later in self.updates():
            if later > update:
                for path in self._files(later):
                    path.replace(path.with_suffix(suffix))

    def prune(self, keep: int, best: int | None) -> None:
        """Keep the newest `keep` checkpoints and that of update `best`, and remove the others."""
        for update in self.updates()[:-keep]:
            if update != best:
                for path in self._files(update):
                    path.unlink(missing_ok=True)

    def remove_leftovers(self) -> None:
        """Remove the rank files that have no index. Call this only while no rank is writing."""
        updates = self.updates()
        for path, update in self._rank_paths().items():
            if update not in updates:
                path.unlink(missing_ok=True)

    def _files(self, update: int) -> list[Path]:
        """Return the files of a checkpoint. The first is the one that makes it count."""
        rank_paths = (path for path, owner in self._rank_paths().items() if owner == update)
        return [self.path(update), *rank_paths]

    def _rank_paths(self) -> dict[Path, int]:
        """Map each rank file in the folder to its update."""
        pattern = r"update-([0-9]{8,})\.rank-[0-9]{4,}\.safetensors"
        matches = {path: re.fullmatch(pattern, path.name) for path in self.folder.glob("update-*")}
        return {path: int(match[1]) for path, match in matches.items() if match}

    def _open_rank_files(self, update: int, checksums: Sequence[str]) -> RankFiles:
        paths = [self.rank_path(update, rank) for rank in range(len(checksums))]
        return RankFiles(paths, checksums)

    def _open(self, update: int) -> TensorFile:
        file = TensorFile(self.path(update))
        check_format_version(file.path, int(file.metadata["format_version"]), SPLIT_FORMAT_VERSION)
        return file

    def _state_of(self, file: TensorFile) -> dict[str, Any]:
        text = file.metadata["state"]
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            amendment = json.loads(self.amendment.read_bytes())
            if amendment["sha256"] == _amendment_checksum(file, amendment["state"]):
                text = amendment["state"]
        return dict(json.loads(text))

    @contextlib.contextmanager
    def _explaining_errors(self, update: int) -> Iterator[None]:
        path = self.path(update)
        try:
            yield
        except DamagedTensorFile as error:
            reason = error.reason if error.path == path else f"{error.path.name}: {error.reason}"
            raise DamagedCheckpoint(f"the checkpoint {path} is damaged ({reason})") from error
        except UserError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise DamagedCheckpoint(f"the checkpoint {path} is damaged ({error})") from error
        except OSError as error:  # The file may be whole: shared storage can be unreachable.
            raise RunError(
                f"could not read {path}: {error}. Check the storage, then try again."
            ) from error


def flattened(parts: Mapping[str, Arrays]) -> Arrays:
    """Return the tensors of all parts by the names that they have in a file, as in "model/NAME"."""

    def read(full_name: str) -> np.ndarray:
        part, name = full_name.split("/", 1)
        return parts[part][name]

    return LazyTensors((f"{part}/{name}" for part in parts for name in parts[part]), read)


def _part_of(file: TensorFile | RankFiles, part: str) -> Arrays:
    prefix = f"{part}/"
    names = (name.removeprefix(prefix) for name in file.shapes if name.startswith(prefix))

    def read(name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        return file.read_as_stored(prefix + name, start, stop)

    return LazyTensors(names, read, read_rows=read)


def _amendment_checksum(file: TensorFile, state: str) -> str:
    """Hash `state` with the checkpoint's checksum, to tie the state to that checkpoint."""
    return hashlib.sha256(f"{file.checksum}{state}".encode()).hexdigest()
