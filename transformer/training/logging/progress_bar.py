"""Show the progress of training on standard error: a bar on a terminal, or else plain lines."""

from __future__ import annotations

import logging
import time
from typing import Any

from tqdm import tqdm

from transformer.training.run_progress import Stopwatch
from transformer.utils.progress_bar import can_draw_bars

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_REDRAWS = 0.2


class TrainingProgressBar:
    """Shows the update, the loss, the speed and the time that is left."""

    def __init__(
        self, stopwatch: Stopwatch, planned_updates: int | None, minutes: float | None
    ) -> None:
        self._stopwatch = stopwatch
        self._progress = stopwatch.progress
        self._planned_updates = planned_updates
        self._minutes = minutes
        self._bar = tqdm(
            total=planned_updates,
            initial=self._progress.update,
            bar_format=("{percentage:3.0f}%|{bar}| " if planned_updates else "") + "{desc}",
            disable=not (can_draw_bars() and logger.isEnabledFor(logging.INFO)),
            dynamic_ncols=True,
        )
        self._drawn_at = 0.0

    def show(self, loss: float, row: dict[str, Any] | None) -> None:
        """Show the last update. `row` is its row for metrics.jsonl, or None if it has none."""
        if self._planned_updates and self._progress.update > self._planned_updates:
            # The number of updates in `max_epochs` is an estimate, so a run can exceed it.
            self._planned_updates = self._bar.total = self._progress.update
        total = f"/{self._planned_updates}" if self._planned_updates else ""
        parts = [f"update {self._progress.update}{total}", f"loss {loss:.3f}"]
        parts += self._describe_pace()
        if row and row["skipped"]:
            parts.append(f"{row['skipped']} skipped")
        if row and "device_memory_mb" in row:
            parts.append(f"{row['device_memory_mb']:,.0f} MB on the device")
        if self._bar.disable:
            if row:
                logger.info("%s", ", ".join(parts))
            return
        self._bar.n = self._progress.update
        is_redraw_due = time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_REDRAWS
        self._bar.set_description_str(", ".join(parts), refresh=is_redraw_due)
        if is_redraw_due:
            self._drawn_at = time.monotonic()

    def close(self) -> None:
        self._bar.close()

    def _describe_pace(self) -> list[str]:
        progress, pace = self._progress, self._stopwatch.pace()
        if pace is None:
            return []
        seconds_left = []  # There is one estimate for each limit of the run.
        if self._planned_updates:
            seconds_left.append(pace.seconds_per_update * (self._planned_updates - progress.update))
        if self._minutes:
            seconds_left.append(60 * self._minutes - progress.elapsed)
        time_left = tqdm.format_interval(max(min(seconds_left), 0))
        return [f"{pace.tokens_per_second:,.0f} tokens/s", f"{time_left} left"]
