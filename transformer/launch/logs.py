"""The log files and outcome files through which the ranks report to their launcher."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
import time
from pathlib import Path
from typing import NamedTuple

from transformer.utils.errors import RunError, UserError
from transformer.utils.files import explain_write_errors, write_json

LOGS_VARIABLE = "MINDSEQ_LAUNCH_LOGS"
_TAIL_LINES = 40
# MindSpore prints these lines at every log level.
_MINDSPORE_INFO_LINES = re.compile(r"^\[INFO\] DISTRIBUTED.*\n", re.MULTILINE)


class Outcome(NamedTuple):
    """The exit status and final message of a rank or of a whole job."""

    status: int
    message: str  # It is empty after a crash, whose cause is in the rank's log.
    is_orderly: bool = False  # True if all ranks will exit by themselves and need not be killed.


class JobLogs:
    """The log folder of one launcher. It holds each rank's log, and its outcome once it ends."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.results = folder / "results.txt"  # It holds rank 0's standard output.
        self._printed_bytes = 0

    @classmethod
    def create(cls, parent: Path, node_rank: int) -> JobLogs:
        """Create a log folder in `parent`, named after the time, the process and the machine."""
        folder = parent / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-node{node_rank}"
        with explain_write_errors(folder):
            folder.mkdir(parents=True)
        return cls(folder)

    def log(self, rank: int) -> Path:
        """Return the path of a rank's log file."""
        return self.folder / f"worker_{rank}.log"  # msrun chooses this file name.

    def write_outcome(self, rank: int, outcome: Outcome) -> None:
        # If the write fails, as on a full disk, the launcher reports that the rank died.
        with contextlib.suppress(RunError, UserError):
            write_json(self.folder / f"worker_{rank}.outcome", outcome)

    def outcome(self, rank: int) -> Outcome | None:
        """Return the outcome that a rank has written, or None if it has written none yet."""
        path = self.folder / f"worker_{rank}.outcome"
        return Outcome(*json.loads(path.read_bytes())) if path.exists() else None

    def append_outcomes(self, ranks: range) -> None:
        """Append each rank's final message to its log.

        The ranks do not log this message themselves, because the launcher prints it once for the
        whole job.
        """
        for rank in ranks:
            if (outcome := self.outcome(rank)) and outcome.message:
                with contextlib.suppress(OSError), self.log(rank).open("a") as log:
                    print(outcome.message, file=log)

    def print_new_lines(self, rank: int) -> None:
        """Print to standard error the complete lines that `rank` has logged since the last call."""
        with contextlib.suppress(OSError), self.log(rank).open("rb") as stream:
            stream.seek(self._printed_bytes)
            new_bytes = stream.read()
            new_bytes = new_bytes[: new_bytes.rfind(b"\n") + 1]
            self._printed_bytes += len(new_bytes)
            sys.stderr.write(_MINDSPORE_INFO_LINES.sub("", new_bytes.decode(errors="replace")))
            sys.stderr.flush()


def tail(path: Path) -> str:
    """Return the last lines of a file, or an empty string if the file cannot be read."""
    with contextlib.suppress(OSError), path.open("rb") as stream:
        stream.seek(max(0, path.stat().st_size - 16384))
        return "\n".join(stream.read().decode(errors="replace").splitlines()[-_TAIL_LINES:])
    return ""
