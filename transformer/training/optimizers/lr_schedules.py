"""Learning rates, computed on the device from the number of updates that were applied."""

from __future__ import annotations

import math
from typing import Any

import mindspore as ms
from mindspore import Tensor, ops
from mindspore.nn.learning_rate_schedule import LearningRateSchedule

from transformer.config.lengths import Units
from transformer.config.registry import builder_of
from transformer.config.schema import TrainingConfig
from transformer.kernels.basic_ops import cast
from transformer.runtime.device import overwrite
from transformer.training.step.update import state_parameter

Span = tuple[float, float]  # updates, plus a share of the run
_WHOLE_RUN = (0.0, 1.0)


class Schedule(LearningRateSchedule):
    """Gives the share of the peak. It rises over the warm-up, and is at most `after_warmup`."""

    def __init__(self, options: Any, units: Units) -> None:
        super().__init__()
        self.warmup, self.head_start = (
            units.split(options.warmup),
            float(not options.starts_at_zero),
        )
        self.length = state_parameter("schedule_length", 1.0)
        self.run_length = 1.0  # the host's copy

    def set_length(self, updates: float) -> None:
        """The run's. It moves for a run whose length is known only in minutes."""
        self.run_length = float(updates)
        overwrite(self.length, self.run_length)

    def updates(self, span: Span) -> Tensor:
        return self.length * span[1] + span[0]

    def after_warmup(self, done: Tensor) -> Tensor:
        """The share of the peak once `done` updates, an fp32 tensor, have been applied."""
        raise NotImplementedError

    def construct(self, applied: Tensor) -> Tensor:
        done, warmup = cast(applied, ms.float32), self.updates(self.warmup)
        rising = (done + self.head_start) / ops.maximum(warmup, 1e-6) + cast(
            warmup <= 0, ms.float32
        )
        return ops.minimum(rising, self.after_warmup(done))


class Constant(Schedule):
    def after_warmup(self, done: Tensor) -> Tensor:
        return ops.ones_like(done)


class _Ending(Schedule):
    """Falls to `final` over the last stretch before `end`."""

    def __init__(self, options: Any, units: Units) -> None:
        super().__init__(options, units)
        self.end, self.final = units.split(options.end), options.final
        # The run's length may be an estimate, which it outlasts by a little.
        self.least_left = float(self.end == _WHOLE_RUN)

    def stretch(self, span: Tensor) -> Tensor:
        """At most what follows the warm-up."""
        return ops.maximum(
            ops.minimum(span, self.updates(self.end) - self.updates(self.warmup)), 1.0
        )

    def left(self, done: Tensor, span: Tensor) -> Tensor:
        """From 1 where the last `span` updates start, to 0."""
        return ops.minimum(
            ops.maximum(self.updates(self.end) - done, self.least_left) / self.stretch(span), 1.0
        )

    def down_to_final(self, height: Tensor, start: Tensor | float = 1.0) -> Tensor:
        return height * (start - self.final) + self.final


class Linear(_Ending):
    def __init__(self, options: Any, units: Units) -> None:
        super().__init__(options, units)
        self.decay_fraction = options.decay_fraction

    def after_warmup(self, done: Tensor) -> Tensor:
        return self.down_to_final(self.left(done, self.updates(self.end) * self.decay_fraction))


class Cosine(_Ending):
    def after_warmup(self, done: Tensor) -> Tensor:
        return self.down_to_final(_half_wave(self.left(done, self.updates(self.end))))


class WarmupHoldDecay(_Ending):
    def __init__(self, options: Any, units: Units) -> None:
        super().__init__(options, units)
        self.decay, self.shape = units.split(options.decay), options.shape

    def after_warmup(self, done: Tensor) -> Tensor:
        left = self.left(done, self.updates(self.decay))
        if self.shape == "sqrt":
            return self.down_to_final(1.0 - ops.sqrt(1.0 - left))
        return self.down_to_final(_half_wave(left) if self.shape == "cosine" else left)


class InverseSqrt(_Ending):
    def __init__(self, options: Any, units: Units) -> None:
        super().__init__(options, units)
        self.hold, self.cooldown = units.split(options.hold), units.split(options.cooldown)
        self.timescale = units.split(options.timescale or options.warmup)
        self.limit, self.lowest, self.cools_down = options.limit, 0.0, any(self.cooldown)

    def after_warmup(self, done: Tensor) -> Tensor:
        if not self.cools_down:
            return self._decayed(done)
        span = self.updates(self.cooldown)
        before = self._decayed(ops.minimum(done, self.updates(self.end) - self.stretch(span)))
        return self.down_to_final(self.left(done, span), before)

    def _decayed(self, done: Tensor) -> Tensor:
        since = done + self.head_start - self.updates(self.warmup) - self.updates(self.hold)
        ages = ops.maximum(since, 0.0) / ops.maximum(self.updates(self.timescale), 1.0)
        decayed = self.limit + (1.0 - self.limit) / ops.sqrt(ages + 1.0)
        return ops.maximum(decayed, self.lowest)


def _half_wave(left: Tensor) -> Tensor:
    rise = ops.sin(left * (math.pi / 2))
    return rise * rise


def build_schedule(training: TrainingConfig, units: Units, length: int) -> Schedule:
    options = training.schedule
    schedule: Schedule = builder_of(options)(options, units)
    schedule.set_length(length)
    if isinstance(schedule, InverseSqrt):
        lowest = getattr(options, "min_learning_rate", 0) / training.optimizer.learning_rate
        schedule.lowest = min(lowest, 1.0)
    return schedule
