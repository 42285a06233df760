"""Write a checkpoint of a split model: first a file on each rank, and then the index on rank 0."""

from __future__ import annotations

import contextlib
import json
import socket
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

import numpy as np

from transformer.distributed.group import ProcessGroup
from transformer.model.weight_slices import WeightSlice
from transformer.training.checkpoint.folder import Arrays, Checkpoint, CheckpointFolder, flattened
from transformer.training.checkpoint.rank_files import write_rank_file
from transformer.utils.errors import RunError, UserError
from transformer.utils.host_memory import available_host_bytes
from transformer.utils.tensor_files import LazyTensors

# The share of a machine's available memory that the copies of all its ranks may take. On a CPU,
# the model needs that same memory, and a large copy would undo what splitting the model saves.
_MEMORY_SHARE_WITH_NPUS = 0.5
_MEMORY_SHARE_ON_CPU = 0.05
_BYTES_PER_VALUE = 4  # No tensor of a checkpoint is wider than fp32.


class _RankWrite:
    """The writing of one rank file. `outcome` is None until the write has ended."""

    def __init__(self, write: Callable[[Arrays], str]) -> None:
        self._write = write
        self._thread: threading.Thread | None = None
        self._is_cancelled = False
        self.outcome: dict[str, Any] | None = None

    def run(self, tensors: Arrays) -> None:
        try:
            self.outcome = {"checksum": self._write(tensors)}
        except (UserError, RunError) as error:
            self.outcome = {"error": str(error), "is_user_error": isinstance(error, UserError)}
        except Exception as error:  # The other ranks must hear of every failure.
            message = f"could not write a checkpoint: {error!r}. Earlier ones are not damaged."
            self.outcome = {"error": message, "is_user_error": False}

    def run_in_background(self, copies: dict[str, np.ndarray]) -> None:
        def take(name: str) -> np.ndarray:
            if self._is_cancelled:
                raise CancelledError
            return copies.pop(name)  # This frees each copy once it is written.

        tensors = LazyTensors(copies, take)
        self._thread = threading.Thread(target=self.run, args=(tensors,), daemon=True)
        self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def cancel(self) -> None:
        self._is_cancelled = True
        self.wait()


class _PendingCheckpoint(NamedTuple):
    update: int
    state: dict[str, Any]
    write: _RankWrite


class SplitCheckpointWriter:
    """Writes one checkpoint at a time. Every rank must call each method, except for `cancel`.

    Only the calling thread talks to other ranks, so a checkpoint that is written in the background
    counts from the call of `finish` that finds all of its files synced.
    """

    def __init__(self, checkpoints: CheckpointFolder, group: ProcessGroup, has_npus: bool) -> None:
        self._checkpoints = checkpoints
        self._group = group
        self._memory_share = _MEMORY_SHARE_WITH_NPUS if has_npus else _MEMORY_SHARE_ON_CPU
        self._pending: _PendingCheckpoint | None = None

    def start(
        self,
        update: int,
        checkpoint: Checkpoint,
        slices: Mapping[str, Mapping[str, WeightSlice]],
        in_background: bool,
    ) -> None:
        """Write or copy this rank's tensors, which may then change. Rank 0 gives the state.

        `slices` describes the tensors of `checkpoint` that are not whole. The write goes on in the
        background only if `in_background` is true and this machine has the memory for the copies.
        """
        assert self._pending is None
        all_tensors = flattened(checkpoint.parts)
        named_slices = {
            f"{part}/{name}": piece for part in slices for name, piece in slices[part].items()
        }

        def is_saved_here(name: str) -> bool:
            piece = named_slices.get(name)
            if piece is None:
                return self._group.is_leader
            return piece.is_first_copy and bool(piece.row_ranges)

        tensors = LazyTensors(filter(is_saved_here, all_tensors), all_tensors.__getitem__)
        path = self._checkpoints.rank_path(update, self._group.rank)
        write = _RankWrite(lambda arrays: write_rank_file(path, arrays, named_slices))
        # The state is copied, because the run goes on changing it.
        self._pending = _PendingCheckpoint(update, json.loads(json.dumps(checkpoint.state)), write)
        copies = None
        if in_background and self._has_memory_for_copies(tensors, named_slices):
            with contextlib.suppress(MemoryError):
                copies = {name: np.array(tensors[name]) for name in tensors}
        if copies is None:
            write.run(tensors)
        else:
            write.run_in_background(copies)

    def finish(self, wait: bool) -> bool:
        """Write the index if all ranks have written their files, and return whether it did so.

        If the write has failed on any rank, remove its files, and raise the same error on all.
        """
        pending = self._pending
        if pending is None:
            return False
        if wait:
            pending.write.wait()
        outcomes = self._group.gather(pending.write.outcome)
        if None in outcomes:
            return False
        self._pending = None
        self._group.run_on_leader(lambda: self._write_index(pending, outcomes))
        return True

    def cancel(self) -> None:
        """Give up an unfinished checkpoint. The next job in the run folder removes its files."""
        if self._pending:
            self._pending.write.cancel()
            self._pending = None

    def _has_memory_for_copies(self, tensors: Arrays, slices: Mapping[str, WeightSlice]) -> bool:
        values = sum(
            int(np.prod(slices[name].shape)) if name in slices else tensors[name].size
            for name in tensors
        )
        # The memory is measured before the gather, and so before any rank starts to copy.
        allowed = self._memory_share * available_host_bytes()
        host = socket.gethostname()
        needs = self._group.gather((host, values * _BYTES_PER_VALUE))
        return bool(sum(size for other_host, size in needs if other_host == host) <= allowed)

    def _write_index(self, pending: _PendingCheckpoint, outcomes: list[dict[str, Any]]) -> None:
        try:
            for outcome in outcomes:
                if "error" in outcome:
                    raise (UserError if outcome["is_user_error"] else RunError)(outcome["error"])
            checksums = [outcome["checksum"] for outcome in outcomes]
            self._checkpoints.save_index(pending.update, checksums, pending.state)
        except (UserError, RunError):
            with contextlib.suppress(OSError):  # The first error says more.
                self._checkpoints.remove_leftovers()
            raise
