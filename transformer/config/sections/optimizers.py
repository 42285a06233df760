"""The options of each optimizer."""

from typing import Annotated, ClassVar, Literal, Optional

from pydantic import Field

from transformer.config.fields import Count, Fraction, Names, Number, Positive, Section
from transformer.config.registry import PartConfig, built_by, kind

DecayBy = Literal["rate", "schedule"]

# These fix the kind or the size of an optimizer's state.
STATE_KEYS = ("name", "delay", "timeout")


class WeightGroup(Section):
    spellings: ClassVar = {"lr": "learning_rate"}

    # Patterns, as in `finetune.freeze`. A weight belongs to the first group that matches it.
    match: Names
    learning_rate: Optional[Positive] = None  # The peak for these weights.
    weight_decay: Optional[Number] = None  # For these weights, be they norms or biases.


@kind("optimizer", default="adamw")
class OptimizerConfig(PartConfig):
    spellings: ClassVar = {"lr": "learning_rate", "eps": "epsilon"}

    learning_rate: Positive = 0.001  # The schedule's peak.
    weight_decay: Number = 0.0  # Decoupled from the gradient. Norms and biases get none.
    # What multiplies `weight_decay` in an update: the learning `rate`, as in PyTorch, or only the
    # `schedule`, which is that rate over its peak, as in LLM Foundry.
    decay_by: DecayBy = "rate"
    groups: list[WeightGroup] = Field(default=[])  # Weights with a rate or a decay of their own.


@built_by("training.optimizers.adam:Adam")
class AdamConfig(OptimizerConfig):
    """Adam with bias correction. It is `adamw` with other defaults."""

    name: str = "adam"
    betas: tuple[Fraction, Fraction] = (0.9, 0.98)  # Of the means of the gradient and its square.
    epsilon: Positive = 1e-8  # Added to the root of the mean square.


@built_by("training.optimizers.adam:Adam")
class AdamWConfig(AdamConfig):
    """Adam with decoupled weight decay."""

    name: str = "adamw"
    learning_rate: Positive = 0.003
    weight_decay: Number = 0.01


@built_by("training.optimizers.adam:Adam")
class DecoupledAdamWConfig(AdamConfig):
    """`adamw` with LLM Foundry's defaults and kind of decay."""

    name: str = "decoupled_adamw"
    weight_decay: Number = 1e-5
    decay_by: DecayBy = "schedule"
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)


@built_by("training.optimizers.muon:Muon")
class MuonConfig(AdamConfig):
    """Orthogonalised momentum for the layers' matrices, with Q, K and V apart; AdamW for the rest.

    Steps are scaled by 0.2 times the root of the longer side, so that one rate serves both.
    """

    name: str = "muon"
    learning_rate: Positive = 0.005
    weight_decay: Number = 0.1
    momentum: Fraction = 0.95  # Nesterov's.
    newton_schulz_steps: Annotated[Count, Field(le=20)] = 5  # Of the orthogonalisation.


@built_by("training.optimizers.adafactor:Adafactor")
class AdafactorConfig(OptimizerConfig):
    """Adafactor as in PyTorch. A matrix's state is one number for each row and each column.

    A step is relative to the weight's size, and the rate counts as at most 1 / √update.
    """

    name: str = "adafactor"
    learning_rate: Positive = 0.01
    forgetting: Annotated[Positive, Field(le=1)] = 0.8  # A new square counts update^-forgetting.
    epsilon: Positive = 2**-23  # The least root of a mean square.
    least_size: Positive = 1e-3  # A weight counts as having at least this root mean square.
    clip: Annotated[Number, Field(ge=1)] = 1.0  # The largest root mean square of a direction.


@built_by("training.optimizers.lion:Lion", "lion", "decoupled_lionw")
class LionConfig(OptimizerConfig):
    """Lion: each step is the sign of a momentum."""

    name: str = "lionw"
    learning_rate: Positive = 1e-4
    decay_by: DecayBy = "schedule"
    betas: tuple[Fraction, Fraction] = (0.9, 0.99)  # Of the step's direction and of the momentum.


@built_by("training.optimizers.lion:Lion8Bit", "decoupled_lionw_8b")
class Lion8BitConfig(LionConfig):
    """Lion with its momentum stored as int8, and a scale for every 64 values: 8.5 bits a weight."""

    name: str = "lion_8bit"
    learning_rate: Positive = 1e-3


@built_by("training.optimizers.lion:ClipLion")
class ClipLionConfig(LionConfig):
    """Lion that shrinks a tensor's gradient when its norm is an outlier."""

    name: str = "clip_lion"
    outlier_threshold: Positive = 5.0  # An outlier is over this many times the usual norm.
    # The usual norm is the mean of this many updates, which ended this many updates ago.
    delay: Annotated[Count, Field(le=10000)] = 500


@built_by("training.optimizers.lion:AdaptiveRateLion")
class AdaptiveRateLionConfig(ClipLionConfig):
    """Lion that lowers a tensor's rate for a while when its momentum's norm is an outlier."""

    name: str = "adalr_lion"
    outlier_threshold: Positive = 10.0
    timeout: Annotated[Count, Field(le=10000)] = 100  # Updates for which an outlier counts.
    lr_penalty: Annotated[Positive, Field(le=1)] = 0.707  # The rate's factor for each outlier.
    min_scale: Annotated[Positive, Field(le=1)] = 1e-4  # The least factor in all.
