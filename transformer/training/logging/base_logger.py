"""What a logger is made from, and the one that only remembers."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, ClassVar

from transformer.config.schema import Config

Sample = dict[str, Any]  # source, translation, and references, which may be none


class Logger:
    """Rank 0 has one. It runs on a thread of its own, and its failures are only reported."""

    def __init__(self, options: Any) -> None:
        self.options = options

    def check(self) -> None:
        """Raise `UserError` if it cannot work. This comes before the device is started."""

    def open(self, folder: Path, config: Config, update: int) -> None:
        """The run in `folder` goes on after `update`, and will log the later ones again."""

    def log(self, update: int, metrics: dict[str, float]) -> None:
        """The finite numbers of a row of `metrics.jsonl`."""
        raise NotImplementedError

    def log_samples(self, update: int, origin: str, samples: list[Sample]) -> None:
        """Translations from the validation or from a callback."""

    def close(self, has_finished: bool) -> None:
        """This process is done with the run."""


class MemoryLogger(Logger):
    _records: ClassVar[dict[str, list[dict[str, Any]]]] = {}

    @classmethod
    def records(cls, run_dir: str | os.PathLike[str]) -> list[dict[str, Any]]:
        """What this process has logged for a run: `update` with metrics, or with `samples`."""
        return cls._records.get(os.path.realpath(run_dir), [])

    def open(self, folder: Path, config: Config, update: int) -> None:
        self._own = [one for one in self.records(folder) if one["update"] <= update]
        self._records[os.path.realpath(folder)] = self._own

    def log(self, update: int, metrics: dict[str, float]) -> None:
        self._own.append({"update": update, **metrics})

    def log_samples(self, update: int, origin: str, samples: list[Sample]) -> None:
        self._own.append({"update": update, "origin": origin, "samples": samples})
