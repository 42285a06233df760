"""Show the progress of a long job on standard error."""

from __future__ import annotations

import logging
import os
import sys
import time

from tqdm import tqdm

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30


def can_draw_bars() -> bool:
    """Return whether standard error is a terminal of known size.

    tqdm draws nothing on a terminal of unknown size, such as a serial console.
    """
    try:
        return min(os.get_terminal_size(sys.stderr.fileno())) > 0
    except (OSError, ValueError, AttributeError):
        return False


class ProgressBar:
    """A progress bar on a terminal. Without a terminal, it logs a line every 30 seconds."""

    def __init__(self, title: str, unit: str, total: int | None = None, shown: bool = True) -> None:
        self._title = title
        self._unit = unit
        self._total = total
        self._done = 0
        is_wanted = shown and logger.isEnabledFor(logging.INFO)
        self._bar = tqdm(
            desc=title,
            total=total,
            unit=f" {unit}",
            leave=False,
            disable=not (is_wanted and can_draw_bars()),
        )
        self._logs_lines = is_wanted and self._bar.disable
        self._logged_at = time.monotonic()

    def advance(self, count: int) -> None:
        """Record that `count` more units of work are done."""
        self._done += count
        self._bar.update(count)
        if self._logs_lines and time.monotonic() - self._logged_at > _SECONDS_BETWEEN_LINES:
            self._logged_at = time.monotonic()
            of_total = f" of {self._total:,}" if self._total else ""
            logger.info("%s: %s%s %s", self._title, f"{self._done:,}", of_total, self._unit)

    def __enter__(self) -> ProgressBar:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
