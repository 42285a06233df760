"""The learning-rate schedules. They run on the device, and do not count skipped updates."""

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
from transformer.training.step.state_parameter import state_parameter

# A duration is a number of updates plus a fraction of the run. The run's length can still change.
Duration = tuple[float, float]
_WHOLE_RUN = (0.0, 1.0)


class Schedule(LearningRateSchedule):
    """Return the learning rate as a fraction of the peak rate.

    The result is the smaller of two values: a line that rises to 1 during the warm-up, and the
    value of `after_warmup`. A subclass implements `after_warmup`.
    """

    def __init__(self, options: Any, units: Units) -> None:
        super().__init__()
        self.warmup = units.split(options.warmup)
        self.warmup_offset = 0.0 if options.starts_at_zero else 1.0
        self.length = state_parameter("schedule_length", 1.0)
        self.run_length = 1.0  # This is a copy of `length` on the host.

    def set_length(self, updates: float) -> None:
        """Set the run's length in updates. The length changes if only time limits the run."""
        self.run_length = float(updates)
        overwrite(self.length, self.run_length)

    def to_updates(self, duration: Duration) -> Tensor:
        """Convert `duration` to a number of updates, with the current length of the run."""
        return self.length * duration[1] + duration[0]

    def after_warmup(self, done: Tensor) -> Tensor:
        """Return the fraction of the peak rate after `done` updates. `done` is an fp32 tensor."""
        raise NotImplementedError

    def construct(self, applied_updates: Tensor) -> Tensor:
        done = cast(applied_updates, ms.float32)
        warmup = self.to_updates(self.warmup)
        rising = (done + self.warmup_offset) / ops.maximum(warmup, 1e-6)
        rising = rising + cast(warmup <= 0, ms.float32)  # With no warm-up, this is at least 1.
        return ops.minimum(rising, self.after_warmup(done))


class Constant(Schedule):
    """Keep the learning rate at its peak after the warm-up."""

    def after_warmup(self, done: Tensor) -> Tensor:
        return ops.ones_like(done)


class _DecayingSchedule(Schedule):
    """The base class of the schedules that decay to the fraction `final` by the update `end`."""

    def __init__(self, options: Any, units: Units) -> None:
        super().__init__(options, units)
        self.end = units.split(options.end)
        self.final = options.final
        # The run's length may be an estimate that is a little too short. The updates beyond it
        # then keep the rate of the last planned update.
        self.min_updates_left = 1.0 if self.end == _WHOLE_RUN else 0.0

    def clamp_decay_length(self, decay_length: Tensor) -> Tensor:
        """Limit `decay_length` to the updates between the warm-up and `end`, and to at least 1."""
        after_warmup = self.to_updates(self.end) - self.to_updates(self.warmup)
        return ops.maximum(ops.minimum(decay_length, after_warmup), 1.0)

    def fraction_left(self, done: Tensor, decay_length: Tensor) -> Tensor:
        """Return a value that falls from 1 to 0 during the `decay_length` updates before `end`."""
        updates_left = ops.maximum(self.to_updates(self.end) - done, self.min_updates_left)
        return ops.minimum(updates_left / self.clamp_decay_length(decay_length), 1.0)

    def interpolate(self, fraction: Tensor, start: Tensor | float = 1.0) -> Tensor:
        """Map `fraction` linearly, so that 1 gives `start` and 0 gives `final`."""
        return fraction * (start - self.final) + self.final


class Linear(_DecayingSchedule):
    """Lower the learning rate linearly, during the last `decay_fraction` of the updates."""

    def __init__(self, options: Any, units: Units) -> None:
        super().__init__(options, units)
        self.decay_fraction = options.decay_fraction

    def after_warmup(self, done: Tensor) -> Tensor:
        decay_length = self.to_updates(self.end) * self.decay_fraction
        return self.interpolate(self.fraction_left(done, decay_length))


class Cosine(_DecayingSchedule):
    """Lower the learning rate along half a period of a cosine."""

    def after_warmup(self, done: Tensor) -> Tensor:
        return self.interpolate(_half_cosine(self.fraction_left(done, self.to_updates(self.end))))


class WarmupHoldDecay(_DecayingSchedule):
    """Keep the learning rate at its peak, and lower it during the last `decay` updates."""

    def __init__(self, options: Any, units: Units) -> None:
        super().__init__(options, units)
        self.decay = units.split(options.decay)
        self.shape = options.shape

    def after_warmup(self, done: Tensor) -> Tensor:
        fraction = self.fraction_left(done, self.to_updates(self.decay))
        if self.shape == "sqrt":
            return self.interpolate(1.0 - ops.sqrt(1.0 - fraction))
        return self.interpolate(_half_cosine(fraction) if self.shape == "cosine" else fraction)


class InverseSqrt(_DecayingSchedule):
    """Lower the learning rate with the inverse square root of the update number.

    The schedule can keep the peak rate for a while first, and can end with a linear cool-down.
    """

    def __init__(self, options: Any, units: Units) -> None:
        super().__init__(options, units)
        self.hold = units.split(options.hold)
        self.cooldown = units.split(options.cooldown)
        self.has_cooldown = any(self.cooldown)
        self.timescale = units.split(options.timescale or options.warmup)
        self.limit = options.limit
        self.min_fraction = 0.0  # `build_schedule` sets this, because it needs the peak rate.

    def after_warmup(self, done: Tensor) -> Tensor:
        if not self.has_cooldown:
            return self._inverse_sqrt(done)
        cooldown = self.to_updates(self.cooldown)
        cooldown_start = self.to_updates(self.end) - self.clamp_decay_length(cooldown)
        before_cooldown = self._inverse_sqrt(ops.minimum(done, cooldown_start))
        return self.interpolate(self.fraction_left(done, cooldown), before_cooldown)

    def _inverse_sqrt(self, done: Tensor) -> Tensor:
        """Return the fraction of the peak rate after `done` updates, without the cool-down."""
        since_warmup = done + self.warmup_offset - self.to_updates(self.warmup)
        since_hold = ops.maximum(since_warmup - self.to_updates(self.hold), 0.0)
        timescales = since_hold / ops.maximum(self.to_updates(self.timescale), 1.0)
        decayed = self.limit + (1.0 - self.limit) / ops.sqrt(timescales + 1.0)
        return ops.maximum(decayed, self.min_fraction)


def _half_cosine(fraction: Tensor) -> Tensor:
    """Return (1 - cos(π * fraction)) / 2, which is computed as a squared sine."""
    sine = ops.sin(fraction * (math.pi / 2))
    return sine * sine


def build_schedule(training: TrainingConfig, units: Units, length: int) -> Schedule:
    """Return the schedule that `training.schedule` describes, for a run of `length` updates."""
    options = training.schedule
    schedule: Schedule = builder_of(options)(options, units)
    schedule.set_length(length)
    if isinstance(schedule, InverseSqrt):
        min_fraction = getattr(options, "min_learning_rate", 0) / training.optimizer.learning_rate
        schedule.min_fraction = min(min_fraction, 1.0)
    return schedule
