"""The callbacks that add measurements, such as speed and memory, to the logged rows."""

from __future__ import annotations

import collections
import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from transformer.training.callbacks.base import Callback, PeriodicCallback, Row
from transformer.training.optimizers.groups import assign_groups
from transformer.utils.tensor_files import LazyTensors

if TYPE_CHECKING:
    from transformer.training.callbacks.run_view import Run


class LearningRateMonitor(Callback):
    """Log the learning rate of each parameter group, as `lr/<group>`."""

    def on_start(self, run: Run) -> None:
        self._groups = assign_groups(list(run.learning_rates()), run.config.training.optimizer)

    def on_log(self, run: Run, row: Row) -> None:
        for name, rate in run.learning_rates().items():
            group_name = ",".join(self._groups[name].match) if name in self._groups else "default"
            key = f"lr/{group_name}"
            # The largest rate is logged, because some weights of the group may be frozen.
            row[key] = max(row.get(key, 0.0), rate)


class _ThroughputCallback(Callback):
    """The base class of the callbacks that measure the speed of the last `window` updates.

    The first update of a process is never measured, because it includes compiling the graph.
    """

    window = 100

    def on_start(self, run: Run) -> None:
        # Each entry holds the update, the tokens and the seconds of one measurement.
        self._history: collections.deque[tuple[int, int, float]] = collections.deque()

    def measure_throughput(self, run: Run) -> tuple[float, float] | None:
        """Return the updates per second and the tokens per second, or None on the first call."""
        history = self._history
        history.append((run.update, run.tokens, run.seconds))
        while len(history) > 2 and history[1][0] <= run.update - self.window:
            history.popleft()
        first_update, first_tokens, first_seconds = history[0]
        last_update, last_tokens, last_seconds = history[-1]
        seconds = last_seconds - first_seconds
        if seconds <= 0:
            return None
        return (last_update - first_update) / seconds, (last_tokens - first_tokens) / seconds


class SpeedMonitor(_ThroughputCallback):
    """Log the updates, target tokens and matmul operations per second, under `speed/`."""

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        self.window = self.options.window
        self._flops_per_token = run.operations_per_token()

    def on_log(self, run: Run, row: Row) -> None:
        throughput = self.measure_throughput(run)
        if throughput is None:
            return
        updates_per_second, tokens_per_second = throughput
        flops_per_second = tokens_per_second * self._flops_per_token
        row["speed/updates_per_second"] = updates_per_second
        row["speed/tokens_per_second"] = tokens_per_second
        row["speed/flops_per_second"] = flops_per_second
        if self.options.peak_flops:
            row["speed/utilisation"] = flops_per_second / (self.options.peak_flops * run.ranks)


class TimeLeftMonitor(_ThroughputCallback):
    """Log `seconds_left`, an estimate of the remaining time that includes future validations."""

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        self._start_update = run.update
        # The overhead is all time that is not spent on updates. Most of it is validation.
        self._start_overhead = run.elapsed - run.seconds
        self._overhead_per_update = 0.0

    def on_validation(self, run: Run, row: Row) -> None:
        validation_interval = run.updates_in(run.config.training.validate_every)
        updates = max(run.update - self._start_update, validation_interval)
        self._overhead_per_update = (run.elapsed - run.seconds - self._start_overhead) / updates

    def on_log(self, run: Run, row: Row) -> None:
        throughput = self.measure_throughput(run)
        if throughput is None:
            return
        updates_per_second, _ = throughput
        updates_left = run.updates_in("100%") - run.update
        seconds_needed = updates_left * (1 / updates_per_second + self._overhead_per_update)
        seconds_allowed = 60 * (run.config.training.max_minutes or math.inf) - run.elapsed
        row["seconds_left"] = max(min(seconds_needed, seconds_allowed), 0.0)


class MemoryMonitor(Callback):
    """Log the current and the peak host memory of this process in megabytes, under `memory/`."""

    def on_log(self, run: Run, row: Row) -> None:
        status = Path("/proc/self/status").read_text()
        for field, kilobytes in re.findall(r"(VmRSS|VmHWM):\s+([0-9]+)", status):
            key = "memory/host_mb" if field == "VmRSS" else "memory/host_peak_mb"
            row[key] = int(kilobytes) / 1024


class OptimizerMonitor(PeriodicCallback):
    """Log the norm of each weight, of its gradient and of its last step, under `norm/`."""

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        # This maps the number of an update to a copy of the weights from before that update.
        self._weights_before: dict[int, dict[str, np.ndarray]] = {}
        self.on_update(run)

    def on_update(self, run: Run) -> None:
        next_update = run.update + 1
        will_be_logged = next_update % run.config.training.log_every == 0
        if will_be_logged and self.is_due(run, next_update):
            weights = run.weight_slices()
            self._weights_before[next_update] = {name: weights[name].copy() for name in weights}

    def on_log(self, run: Run, row: Row) -> None:
        if not self.claim_if_due(run):
            return
        before = self._weights_before.pop(run.update, None)
        if not self.is_due(run, run.update + 1):
            self._weights_before.clear()
        weights = run.weight_slices()
        weight_norms = run.whole_norms(weights)
        step_norms = {}
        if before is not None:
            steps = LazyTensors(weights, lambda name: weights[name] - before[name])
            step_norms = run.whole_norms(steps)
        for name, gradient_norm in run.gradient_norms().items():
            row[f"norm/weight/{name}"] = weight_norms[name]
            row[f"norm/gradient/{name}"] = gradient_norm
            if step_norms:
                row[f"norm/step/{name}"] = step_norms[name]


class DifferenceMonitor(Callback):
    """Log how much each metric has changed since its previous value, as `<metric>_fdiff`."""

    def __init__(self, options: Any) -> None:
        super().__init__(options)
        self._previous_values: dict[str, float] = {}

    def on_log(self, run: Run, row: Row) -> None:
        if self.options.training:
            self._add_differences(row, ["loss", "grad_norm"])

    def on_validation(self, run: Run, row: Row) -> None:
        if self.options.validation:
            self._add_differences(
                row, [key for key, value in row.items() if isinstance(value, float)]
            )

    def _add_differences(self, row: Row, keys: list[str]) -> None:
        for key in keys:
            if math.isfinite(row[key]):
                if key in self._previous_values:
                    row[f"{key}_fdiff"] = row[key] - self._previous_values[key]
                self._previous_values[key] = row[key]

    def state_dict(self) -> dict[str, Any]:
        return self._previous_values

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._previous_values = state
