"""The files through which ranks and launchers tell each other how things went."""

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
_MINDSPORE_CHATTER = re.compile(r"^\[INFO\] DISTRIBUTED.*\n", re.MULTILINE)  # at any log level


class Outcome(NamedTuple):
    status: int
    message: str  # empty for a crash, whose cause is in the log
    is_orderly: bool = False  # every rank gets to its end, so none needs to be killed


class JobLogs:
    """One launcher's folder: a log for each rank, and each rank's outcome once it has one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.results = folder / "results.txt"  # rank 0's standard output
        self._shown = 0

    @classmethod
    def create(cls, parent: Path, node_rank: int) -> JobLogs:
        folder = parent / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-node{node_rank}"
        with explain_write_errors(folder):
            folder.mkdir(parents=True)
        return cls(folder)

    def log(self, rank: int) -> Path:
        return self.folder / f"worker_{rank}.log"  # msrun's name for it

    def write_outcome(self, rank: int, outcome: Outcome) -> None:
        with contextlib.suppress(
            RunError, UserError
        ):  # on a full disk, the rank counts as having died
            write_json(self.folder / f"worker_{rank}.outcome", outcome)

    def outcome(self, rank: int) -> Outcome | None:
        path = self.folder / f"worker_{rank}.outcome"
        return Outcome(*json.loads(path.read_bytes())) if path.exists() else None

    def append_outcomes(self, ranks: range) -> None:
        """Complete the logs. A rank does not log its last message, which is shown once for all."""
        for rank in ranks:
            if (outcome := self.outcome(rank)) and outcome.message:
                with contextlib.suppress(OSError), self.log(rank).open("a") as log:
                    print(outcome.message, file=log)

    def show_news(self, rank: int) -> None:
        """Copy to standard error the whole lines that `rank` has logged since the last call."""
        with contextlib.suppress(OSError), self.log(rank).open("rb") as stream:
            stream.seek(self._shown)
            news = stream.read()
            news = news[: news.rfind(b"\n") + 1]
            self._shown += len(news)
            sys.stderr.write(_MINDSPORE_CHATTER.sub("", news.decode(errors="replace")))
            sys.stderr.flush()


def tail(path: Path) -> str:
    with contextlib.suppress(OSError), path.open("rb") as stream:
        stream.seek(max(0, path.stat().st_size - 16384))
        return "\n".join(stream.read().decode(errors="replace").splitlines()[-_TAIL_LINES:])
    return ""
