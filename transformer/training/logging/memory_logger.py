"""The logger that keeps its records in memory."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, ClassVar

from transformer.config.schema import Config
from transformer.training.logging.base_logger import Logger, Sample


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
