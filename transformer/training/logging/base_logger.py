"""The base class of all loggers, and a logger that keeps its records in memory."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, ClassVar

from transformer.config.schema import Config

# A sample has the keys "source", "translation" and "references". The references may be empty.
Sample = dict[str, Any]


class Logger:
    """The base class of loggers, which send the metrics of a run to another tool.

    A logger runs only on rank 0, in a separate thread. If it fails, the run logs a warning and
    continues.
    """

    def __init__(self, options: Any) -> None:
        self.options = options

    def check(self) -> None:
        """Raise a UserError if the logger cannot work. This runs before the device starts."""

    def open(self, folder: Path, config: Config, update: int) -> None:
        """Start logging for the run in `folder`, which continues after update number `update`.

        `update` is 0 for a new run. After a resume, later updates may be logged a second time.
        """

    def log(self, update: int, metrics: dict[str, float]) -> None:
        """Record `metrics`, which holds the finite numbers of one row of `metrics.jsonl`."""
        raise NotImplementedError

    def log_samples(self, update: int, origin: str, samples: list[Sample]) -> None:
        """Record sample translations. `origin` is "validation" or the name of a callback."""

    def close(self, has_finished: bool) -> None:
        """Stop logging. `has_finished` is false if the run was interrupted or has failed."""


class MemoryLogger(Logger):
    """Keep all metrics and samples in memory, where `records` can read them."""

    _records: ClassVar[dict[str, list[dict[str, Any]]]] = {}

    @classmethod
    def records(cls, run_dir: str | os.PathLike[str]) -> list[dict[str, Any]]:
        """Return the records that this process has logged for the run in `run_dir`.

        Each record has the key `update`, and either metrics or the keys `origin` and `samples`.
        """
        return cls._records.get(os.path.realpath(run_dir), [])

    def open(self, folder: Path, config: Config, update: int) -> None:
        self._run_records = [
            record for record in self.records(folder) if record["update"] <= update
        ]
        self._records[os.path.realpath(folder)] = self._run_records

    def log(self, update: int, metrics: dict[str, float]) -> None:
        self._run_records.append({"update": update, **metrics})

    def log_samples(self, update: int, origin: str, samples: list[Sample]) -> None:
        self._run_records.append({"update": update, "origin": origin, "samples": samples})
