"""Write a run's metrics, sample translations and report, and pass them on to the loggers."""

from __future__ import annotations

import logging
import math
import numbers
from collections.abc import Sequence
from functools import partial
from typing import Any

from transformer.config.registry import builder_of
from transformer.config.schema import Config
from transformer.data.corpus import Example
from transformer.training.logging.guarded_logger import GuardedLogger
from transformer.training.logging.report.page import write_report
from transformer.training.run_folder import RunFolder
from transformer.training.run_progress import RunProgress

logger = logging.getLogger(__name__)


class MetricsWriter:
    """Writes the metrics and samples. Only rank 0 opens it; on other ranks it does nothing."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._is_open = False
        self._loggers: list[GuardedLogger] = []

    def open(self, config: Config, progress: RunProgress) -> None:
        """Remove the rows that were logged after the resumed checkpoint, and start the loggers."""
        self.folder.rewind(progress.update, progress.validated_at)
        self._is_open = True
        for label, options in config.loggers.items():
            self._loggers.append(GuardedLogger(label, partial(builder_of(options), options)))
        self._send("open", self.folder.path, config, progress.update)

    def add_row(self, row: dict[str, Any]) -> None:
        if self._is_open:
            self.folder.append(self.folder.metrics, row)
            finite = {
                key: float(value)
                for key, value in row.items()
                if key != "update" and isinstance(value, numbers.Real) and math.isfinite(value)
            }
            self._send("log", row["update"], finite)

    def add_samples(
        self, update: int, origin: str, examples: Sequence[Example], translations: Sequence[str]
    ) -> None:
        samples = [
            {"source": source, "translation": translation, "references": references}
            for (source, *references), translation in zip(examples, translations)
        ]
        if self._is_open and samples:
            self.folder.append(
                self.folder.samples, {"update": update, "origin": origin, "samples": samples}
            )
            self._send("log_samples", update, origin, samples)

    def write_report(self) -> None:
        try:
            if self._is_open:
                write_report([self.folder], self.folder.report)
        except Exception as error:  # A failure to draw the report must not end the run.
            logger.warning("%s could not be written: %s", self.folder.report, error)

    def close(self, has_finished: bool) -> None:
        for service in self._loggers:
            service.close(has_finished)
        self._loggers.clear()

    def _send(self, method: str, *arguments: Any) -> None:
        for service in self._loggers:
            service.send(method, *arguments)
