"""The config keys of each built-in learning-rate schedule."""

from typing import Annotated, ClassVar, Literal, Optional

from pydantic import Field, model_validator

from transformer.config.fields import Number
from transformer.config.lengths import Length, PositiveLength, parse_length
from transformer.config.registry import PartConfig, built_by, kind

Share = Annotated[Number, Field(le=1)]


@kind("schedule", default="linear")
class ScheduleConfig(PartConfig):
    """The schedule sets the learning rate of each update.

    Every schedule starts with a linear warm-up to the peak rate, which is
    `training.optimizer.learning_rate`.
    """

    spellings: ClassVar = {"t_warmup": "warmup"}

    warmup: Length = 100  # The learning rate rises to its peak over this length of training.
    # If true, the first update has a learning rate of 0. If false, it has the peak rate divided by
    # the number of warm-up updates.
    starts_at_zero: bool = False


@built_by("training.optimizers.lr_schedules:Constant")
class ConstantConfig(ScheduleConfig):
    """After the warm-up, the learning rate stays at its peak."""

    name: str = "constant"


class _DecayConfig(ScheduleConfig):
    """The keys of the schedules that decay to a final learning rate."""

    spellings: ClassVar = {**ScheduleConfig.spellings, "t_max": "end", "alpha_f": "final"}

    end: PositiveLength = "100%"  # The decay ends at this point of the run.
    # At the end of the decay, the learning rate is this fraction of the peak rate.
    final: Share = 0.0


@built_by("training.optimizers.lr_schedules:Linear")
class LinearConfig(_DecayConfig):
    """After the warm-up, the learning rate decays linearly."""

    name: str = "linear"
    # The decay covers this last fraction of the updates before `end`. Until the decay starts, the
    # learning rate stays at its peak.
    decay_fraction: Share = 1.0


@built_by("training.optimizers.lr_schedules:Cosine")
class CosineConfig(_DecayConfig):
    """After the warm-up, the learning rate decays along half a cosine wave."""

    name: str = "cosine"


@built_by("training.optimizers.lr_schedules:WarmupHoldDecay", "wsd")
class WarmupHoldDecayConfig(_DecayConfig):
    """After the warm-up, the learning rate stays at its peak, and decays only near the end."""

    name: str = "warmup_hold_decay"
    decay: Length = "20%"  # The decay lasts for this length of training, and finishes at `end`.
    # The decay follows this curve. `sqrt` is 1 - √p, where p goes from 0 to 1 during the decay.
    shape: Literal["linear", "cosine", "sqrt"] = "linear"


@built_by("training.optimizers.lr_schedules:InverseSqrt")
class InverseSqrtConfig(ScheduleConfig):
    """After the warm-up, the learning rate is proportional to 1 / sqrt(update number)."""

    spellings: ClassVar = {
        **ScheduleConfig.spellings,
        **{"t_scale": "timescale", "t_cooldown": "cooldown", "t_max": "end"},
        **{"alpha_f_decay": "limit", "alpha_f_cooldown": "final"},
    }

    name: str = "inverse_sqrt"
    warmup: Length = 4000
    # After the warm-up, the learning rate stays at its peak for this length of training.
    hold: Length = 0
    # The decay multiplies the peak rate by 1 / √(1 + t / `timescale`), where t counts the updates
    # since the decay began. The rate is therefore halved after three timescales. The default is the
    # value of `warmup`.
    timescale: Optional[PositiveLength] = None
    limit: Share = 0.0  # The decay approaches this fraction of the peak rate, instead of 0.
    # The learning rate does not decay below this value, except in the cool-down.
    min_learning_rate: Number = 0.0
    # The schedule finishes with a cool-down of this length, in which the learning rate decays
    # linearly.
    cooldown: Length = 0
    end: PositiveLength = "100%"  # The cool-down ends at this point of the run.
    # At the end of the cool-down, the learning rate is this fraction of the peak rate.
    final: Share = 0.0

    @model_validator(mode="after")
    def _require_cooldown(self) -> "InverseSqrtConfig":
        sets_cooldown_keys = self.final or parse_length(self.end) != (1, "share")
        if sets_cooldown_keys and not parse_length(self.cooldown)[0]:
            raise ValueError("needs a cooldown, because 'end' and 'final' apply only to a cooldown")
        return self


@built_by("training.optimizers.lr_schedules:Constant")
class _FoundryConstant(ConstantConfig):
    """This schedule is LLM Foundry's form of `constant`. Its warm-up starts at 0."""

    name: str = "constant_with_warmup"
    starts_at_zero: bool = True


@built_by("training.optimizers.lr_schedules:Linear")
class _FoundryLinear(LinearConfig):
    """This schedule is LLM Foundry's form of `linear`. Its warm-up starts at 0."""

    name: str = "linear_decay_with_warmup"
    starts_at_zero: bool = True


@built_by("training.optimizers.lr_schedules:Cosine")
class _FoundryCosine(CosineConfig):
    """This schedule is LLM Foundry's form of `cosine`. Its warm-up starts at 0."""

    name: str = "cosine_with_warmup"
    starts_at_zero: bool = True


@built_by("training.optimizers.lr_schedules:InverseSqrt")
class _FoundryInverseSqrt(InverseSqrtConfig):
    """This schedule is LLM Foundry's form of `inverse_sqrt`. Its warm-up starts at 0."""

    name: str = "inv_sqrt_with_warmup"
    starts_at_zero: bool = True
