"""The checkpoint files of a run. Each is one safetensors file with a checksum."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from transformer.utils.errors import RunError, UserError
from transformer.utils.files import check_format_version, write_json
from transformer.utils.tensor_files import (
    DamagedTensorFile,
    LazyTensors,
    TensorFile,
    write_tensor_file,
)

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1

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

    def updates(self) -> list[int]:
        """Return the update numbers of the checkpoints, oldest first."""
        names = (path.name for path in self.folder.glob("update-*"))
        matches = (re.fullmatch(r"update-([0-9]{8,})\.safetensors", name) for name in names)
        return sorted(int(match[1]) for match in matches if match)

    def save(self, update: int, checkpoint: Checkpoint) -> None:
        def read(full_name: str) -> np.ndarray:
            part, name = full_name.split("/", 1)
            return checkpoint.parts[part][name]

        names = (f"{part}/{name}" for part, tensors in checkpoint.parts.items() for name in tensors)
        metadata = {"format_version": str(FORMAT_VERSION), "state": json.dumps(checkpoint.state)}
        write_tensor_file(self.path(update), LazyTensors(names, read), metadata, "state")

    def amend(self, update: int, state: dict[str, Any]) -> None:
        """Store a new state for the newest checkpoint, without rewriting the checkpoint file."""
        with self._explaining_errors(update):
            file = TensorFile(self.path(update))
        text = json.dumps(state)
        write_json(self.amendment, {"sha256": _amendment_checksum(file, text), "state": text})

    def load(self, update: int) -> Checkpoint:
        """Verify a checkpoint. Its tensors are read later, one at a time, from the open file."""
        with self._explaining_errors(update):
            file = self._open(update)
            file.verify("state")
            parts = {name.partition("/")[0] for name in file.shapes}
            return Checkpoint({part: _part_of(file, part) for part in parts}, self._state_of(file))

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
                self.path(later).replace(self.path(later).with_suffix(suffix))

    def prune(self, keep: int, best: int | None) -> None:
        """Keep the newest `keep` checkpoints and that of update `best`, and remove the others."""
        for update in self.updates()[:-keep]:
            if update != best:
                self.path(update).unlink(missing_ok=True)

    def _open(self, update: int) -> TensorFile:
        file = TensorFile(self.path(update))
        check_format_version(file.path, int(file.metadata["format_version"]), FORMAT_VERSION)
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
            raise DamagedCheckpoint(f"the checkpoint {path} is damaged ({error.reason})") from error
        except UserError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise DamagedCheckpoint(f"the checkpoint {path} is damaged ({error})") from error
        except OSError as error:  # The file may be whole: shared storage can be unreachable.
            raise RunError(
                f"could not read {path}: {error}. Check the storage, then try again."
            ) from error


def _part_of(file: TensorFile, part: str) -> Arrays:
    prefix = f"{part}/"
    names = (name.removeprefix(prefix) for name in file.shapes if name.startswith(prefix))
    return LazyTensors(names, lambda name: file.read_as_stored(prefix + name))


def _amendment_checksum(file: TensorFile, state: str) -> str:
    """Hash `state` with the checkpoint's checksum, to tie the state to that checkpoint."""
    return hashlib.sha256(f"{file.checksum}{state}".encode()).hexdigest()
