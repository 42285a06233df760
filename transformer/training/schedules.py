"""Learning rates, computed on the device from the number of updates that were applied."""

from __future__ import annotations

import mindspore as ms
from mindspore import Tensor, ops
from mindspore.nn.learning_rate_schedule import LearningRateSchedule

from transformer.config.schema import LinearScheduleConfig, ScheduleConfig
from transformer.kernels.basic import cast
from transformer.training.update import state_parameter


class LinearSchedule(LearningRateSchedule):
    """Rises over `warmup` updates, holds, and falls to zero over the last `decay_fraction`."""

    def __init__(self, peak: float, warmup: int, decay_fraction: float, length: int) -> None:
        super().__init__()
        self.peak, self.warmup, self.decay_fraction = peak, float(warmup), decay_fraction
        self.length = state_parameter("schedule_length", float(length))

    def set_length(self, updates: float) -> None:
        """Move the end, for a run whose length is known only in minutes."""
        self.length.set_data(Tensor(float(updates), ms.float32))

    def construct(self, applied: Tensor) -> Tensor:
        done = cast(applied, ms.float32)
        rising = (done + 1) / max(self.warmup, 1.0)
        decay = ops.minimum(self.length * self.decay_fraction, self.length - self.warmup)
        # The length may be an estimate, which the run outlasts by a little.
        falling = ops.maximum(self.length - done, 1.0) / ops.maximum(decay, 1.0)
        return self.peak * ops.minimum(ops.minimum(rising, falling), 1.0)


class InverseSqrtSchedule(LearningRateSchedule):
    """Rises over `warmup` updates, holds, then falls with the inverse square root of the update."""

    def __init__(self, peak: float, warmup: int, hold: int = 0, lowest: float = 0.0) -> None:
        super().__init__()
        self.peak, self.warmup, self.held, self.lowest = peak, float(warmup), hold / warmup, lowest

    def construct(self, applied: Tensor) -> Tensor:
        progress = (cast(applied, ms.float32) + 1) / self.warmup
        falling = 1.0 / ops.sqrt(ops.maximum(progress - self.held, 1.0))
        return self.peak * ops.minimum(progress, ops.maximum(falling, self.lowest / self.peak))


def build_schedule(config: ScheduleConfig, peak: float, length: int) -> LearningRateSchedule:
    if isinstance(config, LinearScheduleConfig):
        return LinearSchedule(peak, config.warmup, config.decay_fraction, length)
    return InverseSqrtSchedule(peak, config.warmup, config.hold, config.min_learning_rate)
