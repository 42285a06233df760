"""The base class of all loggers."""

from __future__ import annotations

from pathlib import Path
from typing import Any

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
        """Raise a UserError if the logger cannot work. This runs before device setup."""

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
