"""Callbacks that add measurements to the rows. Their options say which."""

from __future__ import annotations

import collections
import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from transformer.training.callbacks.base import Callback, Periodic, Row
from transformer.training.optimizers.groups import groups_of

if TYPE_CHECKING:
    from transformer.training.callbacks.run_view import Run


class RateMonitor(Callback):
    def on_start(self, run: Run) -> None:
        self._groups = groups_of(list(run.learning_rates()), run.config.training.optimizer)

    def on_log(self, run: Run, row: Row) -> None:
        for name, rate in run.learning_rates().items():
            key = f"lr/{','.join(self._groups[name].match) if name in self._groups else 'default'}"
            row[key] = max(row.get(key, 0.0), rate)  # some of a group may be frozen


class _Paced(Callback):
    """Knows the pace of the last updates. A process's first holds the compile, and is left out."""

    window = 100

    def on_start(self, run: Run) -> None:
        self._marks: collections.deque[tuple[int, int, float]] = collections.deque()

    def pace(self, run: Run) -> tuple[float, float] | None:
        """Updates and tokens a second."""
        marks = self._marks
        marks.append((run.update, run.tokens, run.seconds))
        while len(marks) > 2 and marks[1][0] <= run.update - self.window:
            marks.popleft()
        updates, tokens, seconds = (now - then for now, then in zip(marks[-1], marks[0]))
        return (updates / seconds, tokens / seconds) if seconds > 0 else None


class SpeedMonitor(_Paced):
    def on_start(self, run: Run) -> None:
        super().on_start(run)
        self.window, self._operations = self.options.window, run.operations_per_token()

    def on_log(self, run: Run, row: Row) -> None:
        if pace := self.pace(run):
            row["speed/updates_per_second"], row["speed/tokens_per_second"] = pace
            row["speed/flops_per_second"] = flops = pace[1] * self._operations
            if self.options.peak_flops:
                row["speed/utilisation"] = flops / (self.options.peak_flops * run.ranks)


class TimeLeft(_Paced):
    def on_start(self, run: Run) -> None:
        super().on_start(run)
        self._first = (run.update, run.elapsed - run.seconds)
        self._validating_each_update = 0.0

    def on_validation(self, run: Run, row: Row) -> None:
        updates = max(
            run.update - self._first[0], run.updates_in(run.config.training.validate_every)
        )
        self._validating_each_update = (run.elapsed - run.seconds - self._first[1]) / updates

    def on_log(self, run: Run, row: Row) -> None:
        if pace := self.pace(run):
            left = (run.updates_in("100%") - run.update) * (
                1 / pace[0] + self._validating_each_update
            )
            allowed = 60 * (run.config.training.max_minutes or math.inf) - run.elapsed
            row["seconds_left"] = max(min(left, allowed), 0.0)


class MemoryMonitor(Callback):
    def on_log(self, run: Run, row: Row) -> None:
        status = Path("/proc/self/status").read_text()
        for field, kilobytes in re.findall(r"(VmRSS|VmHWM):\s+([0-9]+)", status):
            row["memory/host_mb" if field == "VmRSS" else "memory/host_peak_mb"] = (
                int(kilobytes) / 1024
            )


class OptimizerMonitor(Periodic):
    def on_start(self, run: Run) -> None:
        super().on_start(run)
        self._before: dict[int, dict[str, np.ndarray]] = {}  # by the update that they come before
        self.on_update(run)

    def on_update(self, run: Run) -> None:
        coming = run.update + 1
        if (
            run.is_leader
            and coming % run.config.training.log_every == 0
            and self.is_due(run, coming)
        ):
            self._before[coming] = run.trainable_weights()

    def on_log(self, run: Run, row: Row) -> None:
        if not (run.is_leader and self.takes_turn(run)):
            return
        before, gradients = self._before.pop(run.update, {}), run.gradient_norms()
        if not self.is_due(run, run.update + 1):
            self._before.clear()
        for name, weight in run.trainable_weights().items():
            row[f"norm/weight/{name}"] = float(np.linalg.norm(weight))
            row[f"norm/gradient/{name}"] = gradients[name]
            if before:
                row[f"norm/step/{name}"] = float(np.linalg.norm(weight - before[name]))


class Differences(Callback):
    def __init__(self, options: Any) -> None:
        super().__init__(options)
        self._last: dict[str, float] = {}

    def on_log(self, run: Run, row: Row) -> None:
        if self.options.training:
            self._add(row, ["loss", "grad_norm"])

    def on_validation(self, run: Run, row: Row) -> None:
        if self.options.validation:
            self._add(row, [key for key, value in row.items() if isinstance(value, float)])

    def _add(self, row: Row, keys: list[str]) -> None:
        for key in keys:
            if math.isfinite(row[key]):
                if key in self._last:
                    row[f"{key}_fdiff"] = row[key] - self._last[key]
                self._last[key] = row[key]

    def state_dict(self) -> dict[str, Any]:
        return self._last

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._last = state
