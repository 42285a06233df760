"""Progress on standard error: a bar on a terminal, plain lines anywhere else."""

from __future__ import annotations

import logging
import time
from typing import Any

from tqdm import tqdm

from transformer.training.run_progress import RunProgress
from transformer.utils.progress_bar import can_draw_bars

logger = logging.getLogger(__name__)


class TrainingProgressBar:
    def __init__(
        self, progress: RunProgress, planned_updates: int | None, minutes: float | None
    ) -> None:
        self._progress, self._planned, self._minutes = progress, planned_updates, minutes
        self._first: tuple[float, int, int] | None = None
        self._bar = tqdm(
            total=planned_updates,
            initial=progress.update,
            bar_format=("{percentage:3.0f}%|{bar}| " if planned_updates else "") + "{desc}",
            disable=not (can_draw_bars() and logger.isEnabledFor(logging.INFO)),
            dynamic_ncols=True,
        )
        self._drawn_at = 0.0

    def seconds_per_update(self) -> float | None:
        """Counted from the end of this process's first update, which holds the compile."""
        progress = self._progress
        self._first = self._first or (progress.seconds, progress.update, progress.tokens)
        updates = progress.update - self._first[1]
        return (progress.seconds - self._first[0]) / updates if updates else None

    def show(self, loss: float, row: dict[str, Any] | None) -> None:
        """`row` is the one for metrics.jsonl, on the updates that have one."""
        of_planned = f"/{self._planned}" if self._planned else ""
        parts = [f"update {self._progress.update}{of_planned}", f"loss {loss:.3f}", *self._pace()]
        if row and row["skipped"]:
            parts.append(f"{row['skipped']} skipped")
        if row and "device_memory_mb" in row:
            parts.append(f"{row['device_memory_mb']:,.0f} MB on the device")
        if self._bar.disable:
            if row:
                logger.info("%s", ", ".join(parts))
            return
        self._bar.n = self._progress.update
        is_due = time.monotonic() - self._drawn_at > 0.2
        self._bar.set_description_str(", ".join(parts), refresh=is_due)
        if is_due:
            self._drawn_at = time.monotonic()

    def close(self) -> None:
        self._bar.close()

    def _pace(self) -> list[str]:
        progress, each = self._progress, self.seconds_per_update()
        if not each or self._first is None:
            return []
        rate = (progress.tokens - self._first[2]) / (progress.seconds - self._first[0])
        left = [each * (self._planned - progress.update)] if self._planned else []
        left += [60 * self._minutes - progress.elapsed] if self._minutes else []
        return [f"{rate:,.0f} tokens/s", f"{tqdm.format_interval(max(min(left), 0))} left"]
