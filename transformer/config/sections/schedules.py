"""The options of each learning-rate schedule."""

from typing import Annotated, ClassVar, Literal, Optional

from pydantic import Field, model_validator

from transformer.config.fields import Number
from transformer.config.lengths import Length, PositiveLength, parse_length
from transformer.config.registry import PartConfig, built_by, kind

Share = Annotated[Number, Field(le=1)]


@kind("schedule", default="linear")
class ScheduleConfig(PartConfig):
    spellings: ClassVar = {"t_warmup": "warmup"}

    warmup: Length = 100  # Over which the rate rises to its peak.
    starts_at_zero: bool = False  # The first update has the rate 0, and not peak / `warmup`.


@built_by("training.optimizers.lr_schedules:Constant")
class ConstantConfig(ScheduleConfig):
    """Holds the peak."""

    name: str = "constant"


class _DecayConfig(ScheduleConfig):
    spellings: ClassVar = {**ScheduleConfig.spellings, "t_max": "end", "alpha_f": "final"}

    end: PositiveLength = "100%"  # Where the decay ends.
    final: Share = 0.0  # The share of the peak that is left there.


@built_by("training.optimizers.lr_schedules:Linear")
class LinearConfig(_DecayConfig):
    """Falls in a straight line."""

    name: str = "linear"
    decay_fraction: Share = 1.0  # It holds the peak, and falls only over this last part.


@built_by("training.optimizers.lr_schedules:Cosine")
class CosineConfig(_DecayConfig):
    """Falls along half a cosine wave."""

    name: str = "cosine"


@built_by("training.optimizers.lr_schedules:WarmupHoldDecay", "wsd")
class WarmupHoldDecayConfig(_DecayConfig):
    """Holds the peak, and falls at the end."""

    name: str = "warmup_hold_decay"
    decay: Length = "20%"  # Over which it falls.
    shape: Literal["linear", "cosine", "sqrt"] = "linear"  # `sqrt` is 1 - √progress.


@built_by("training.optimizers.lr_schedules:InverseSqrt")
class InverseSqrtConfig(ScheduleConfig):
    """Falls with the inverse square root of the update."""

    spellings: ClassVar = {
        **ScheduleConfig.spellings,
        **{"t_scale": "timescale", "t_cooldown": "cooldown", "t_max": "end"},
        **{"alpha_f_decay": "limit", "alpha_f_cooldown": "final"},
    }

    name: str = "inverse_sqrt"
    warmup: Length = 4000
    hold: Length = 0  # For which the peak is held first.
    timescale: Optional[PositiveLength] = None  # After three of these it is halved; else `warmup`.
    limit: Share = 0.0  # The share of the peak that it tends to.
    min_learning_rate: Number = 0.0  # It falls no lower, until the cool-down.
    cooldown: Length = 0  # Over this last stretch it falls in a straight line.
    end: PositiveLength = "100%"  # Where the cool-down ends.
    final: Share = 0.0  # The share of the peak that is left there.

    @model_validator(mode="after")
    def _an_end_needs_a_cooldown(self) -> "InverseSqrtConfig":
        if (self.final or parse_length(self.end) != (1, "share")) and not parse_length(
            self.cooldown
        )[0]:
            raise ValueError("needs a cooldown for its end and final")
        return self


@built_by("training.optimizers.lr_schedules:Constant")
class _FoundrysConstant(ConstantConfig):
    """`constant` as LLM Foundry has it."""

    name: str = "constant_with_warmup"
    starts_at_zero: bool = True


@built_by("training.optimizers.lr_schedules:Linear")
class _FoundrysLinear(LinearConfig):
    """`linear` as LLM Foundry has it."""

    name: str = "linear_decay_with_warmup"
    starts_at_zero: bool = True


@built_by("training.optimizers.lr_schedules:Cosine")
class _FoundrysCosine(CosineConfig):
    """`cosine` as LLM Foundry has it."""

    name: str = "cosine_with_warmup"
    starts_at_zero: bool = True


@built_by("training.optimizers.lr_schedules:InverseSqrt")
class _FoundrysInverseSqrt(InverseSqrtConfig):
    """`inverse_sqrt` as LLM Foundry has it."""

    name: str = "inv_sqrt_with_warmup"
    starts_at_zero: bool = True
