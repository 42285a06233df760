"""A run folder: who may write to it, and its metrics. No MindSpore."""

from __future__ import annotations

import contextlib
import fcntl
import json
import logging
import math
import os
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from transformer.config.loading import RUN_CONFIG, RUN_INDEX
from transformer.config.schema import Config
from transformer.config.yaml_files import dump_yaml
from transformer.model.saved_model import MODEL_INDEX
from transformer.training.checkpoint.folder import CheckpointFolder
from transformer.utils.errors import UserError
from transformer.utils.files import (
    PREVIOUS,
    explain_write_errors,
    read_versioned_json,
    remove_partial_files,
    write_bytes,
    write_json,
)

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


class RunFolder:
    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        if path is None:
            raise UserError("run_dir is not set. Set it, or read the config with load_config.")
        self.path = Path(path)
        self.config = self.path / RUN_CONFIG
        self.metrics = self.path / "metrics.jsonl"
        self.samples = self.path / "samples.jsonl"
        self.report = self.path / "report.html"
        self.data = self.path / "data"
        self.model = self.path / "model"
        self.start = self.path / "start"  # a copy of the model that fine-tuning starts from
        self.logs = self.path / "logs"
        self.checkpoints = CheckpointFolder(self.path / "checkpoints", self.path / "progress.json")
        self._index = self.path / RUN_INDEX
        self._lock = self.path / ".lock"

    @classmethod
    def existing(cls, path: str | os.PathLike[str] | None) -> RunFolder:
        run = cls(path)
        if not run._index.is_file():
            problem = f"holds no {RUN_INDEX}" if run.path.exists() else "does not exist"
            raise UserError(f"{run.path} is not a run folder: it {problem}.")
        run.check_is_run_folder()
        return run

    def check_is_run_folder(self) -> None:
        """Refuse a folder in which a run would replace somebody's files."""
        if self._index.is_file():
            read_versioned_json(self._index, FORMAT_VERSION)
            return
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"run_dir: {self.path} is a file. Choose a folder with --run-dir.")
        for entry in (
            self.config,
            self.metrics,
            self.samples,
            self.report,
            self.data,
            self.model,
            self.start,
            self.checkpoints.folder,
            self.checkpoints.amendment,
        ):
            if entry.exists():
                raise UserError(
                    f"{self.path} is not a run folder, and a run would replace its {entry.name}. "
                    "Choose a new folder with --run-dir."
                )

    def check_is_idle(self) -> None:
        if self._lock.exists():
            with self._locked(fcntl.LOCK_SH):  # shared, as every machine's launcher asks at once
                pass

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Be the folder's only writer. The system lifts the lock when a process dies."""
        self.check_is_run_folder()
        with self._locked(fcntl.LOCK_EX) as lock:
            with contextlib.suppress(OSError):  # only a courtesy, and the disk may be full
                lock.truncate(0)
                lock.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
            for folder in (self.path, self.data, self.model, self.start, self.checkpoints.folder):
                remove_partial_files(folder)
            if (self.model / MODEL_INDEX).exists():  # A crash may have left the previous model.
                shutil.rmtree(self.model / PREVIOUS, ignore_errors=True)
            if not self._index.exists():
                self.mark(finished=False)
            yield

    def mark(self, finished: bool) -> None:
        write_json(self._index, {"format_version": FORMAT_VERSION, "finished": finished})

    def was_finished(self) -> bool:
        return self._index.is_file() and bool(
            read_versioned_json(self._index, FORMAT_VERSION).get("finished")
        )

    def write_config(self, config: Config) -> None:
        # Without run_dir, the folder can be moved, and a config that extends this one is a new run.
        content = {**config.model_dump(mode="json"), "run_dir": None}
        write_bytes(self.config, dump_yaml(content).encode())

    def append(self, file: Path, row: dict[str, Any]) -> None:
        with explain_write_errors(file), file.open("a") as stream:
            stream.write(json.dumps(_plain(row), default=str) + "\n")
            stream.flush()
            os.fsync(stream.fileno())

    def rewind(self, update: int, validated_at: int) -> None:
        """Drop the later rows, which a resume writes again, and any torn row."""
        for file in (self.metrics, *[self.samples] * self.samples.exists()):
            kept = (
                row
                for row in read_rows(file)
                if row["update"]
                <= (
                    validated_at
                    if "valid_loss" in row or row.get("origin") == "validation"
                    else update
                )
            )
            write_bytes(file, "".join(json.dumps(row) + "\n" for row in kept).encode())

    @contextlib.contextmanager
    def _locked(self, kind: int) -> Iterator[IO[bytes]]:
        with explain_write_errors(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            stream = self._lock.open("a+b", buffering=0)
        with stream:
            try:
                fcntl.flock(stream, kind | fcntl.LOCK_NB)
            except BlockingIOError:
                owner = self._lock.read_text(errors="replace") or "another process"
                raise UserError(
                    f"{self.path} is in use by a running job ({owner}). Wait for it, stop it, or "
                    "choose another folder with --run-dir."
                ) from None
            except OSError:
                logger.warning("%s cannot be locked here: start only one job in it.", self.path)
            yield stream


def read_rows(file: Path) -> list[dict[str, Any]]:
    """Without any that is torn."""
    rows = []
    for line in file.read_bytes().splitlines() if file.exists() else []:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if isinstance((row := json.loads(line))["update"], int):
                rows.append(row)
    return rows


def _plain(value: Any) -> Any:
    """JSON has no NaN, and no numbers of NumPy's, which a callback may well add."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {str(key): _plain(one) for key, one in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
