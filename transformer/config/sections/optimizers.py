"""The config keys of each built-in optimizer."""

from typing import Annotated, ClassVar, Literal, Optional

from pydantic import Field

from transformer.config.fields import Count, Fraction, Names, Number, Positive, Section
from transformer.config.registry import PartConfig, built_by, kind

DecayBy = Literal["rate", "schedule"]

# These keys determine the layout of an optimizer's state, so a resume cannot change them.
STATE_KEYS = ("name", "delay", "timeout")


class WeightGroup(Section):
    """A group gives some weights a different learning rate or weight decay."""

    spellings: ClassVar = {"lr": "learning_rate"}

    # The group contains the weights whose names match one of these patterns. The patterns work as
    # in `finetune.freeze`. A weight belongs to the first group that matches it.
    match: Names
    # The weights of the group use this peak learning rate.
    learning_rate: Optional[Positive] = None
    # The weights of the group use this weight decay. It also applies to norm weights and biases in
    # the group.
    weight_decay: Optional[Number] = None


@kind("optimizer", default="adamw")
class OptimizerConfig(PartConfig):
    """The optimizer updates the weights from their gradients."""

    spellings: ClassVar = {"lr": "learning_rate", "eps": "epsilon"}

    # The learning rate rises to this peak value during the warm-up.
    learning_rate: Positive = 0.001
    # This weight decay is applied directly to the weights, separately from the gradient. Norm
    # weights and biases are not decayed.
    weight_decay: Number = 0.0
    # With `rate`, each update multiplies `weight_decay` by the current learning rate, as PyTorch
    # does. With `schedule`, it multiplies `weight_decay` by the current rate divided by the peak
    # rate, as LLM Foundry does.
    decay_by: DecayBy = "rate"
    # Each group in this list gives some weights a different learning rate or weight decay.
    groups: list[WeightGroup] = Field(default=[])


@built_by("training.optimizers.adam:Adam")
class AdamConfig(OptimizerConfig):
    """This optimizer is Adam with bias correction. It differs from `adamw` only in its defaults."""

    name: str = "adam"
    # These two values are the decay rates of the moving averages of the gradient and of the squared
    # gradient.
    betas: tuple[Fraction, Fraction] = (0.9, 0.98)
    # This value is added to the denominator of the step, to avoid division by zero.
    epsilon: Positive = 1e-8


@built_by("training.optimizers.adam:Adam")
class AdamWConfig(AdamConfig):
    """This optimizer is Adam with decoupled weight decay."""

    name: str = "adamw"
    learning_rate: Positive = 0.003
    weight_decay: Number = 0.01


@built_by("training.optimizers.adam:Adam")
class DecoupledAdamWConfig(AdamConfig):
    """This optimizer is `adamw` with the defaults and the weight decay rule of LLM Foundry."""

    name: str = "decoupled_adamw"
    weight_decay: Number = 1e-5
    decay_by: DecayBy = "schedule"
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)


@built_by("training.optimizers.muon:Muon")
class MuonConfig(AdamConfig):
    """Muon updates the weight matrices of the layers with orthogonalized momentum.

    It treats the Q, K and V projections as separate matrices, and uses AdamW for all other weights.
    The step of a matrix is multiplied by 0.2 times the square root of its larger dimension, so that
    one learning rate suits both Muon and AdamW.
    """

    name: str = "muon"
    learning_rate: Positive = 0.005
    weight_decay: Number = 0.1
    momentum: Fraction = 0.95  # The weight matrices use Nesterov momentum with this coefficient.
    # The orthogonalization runs this many Newton-Schulz iterations.
    newton_schulz_steps: Annotated[Count, Field(le=20)] = 5


@built_by("training.optimizers.adafactor:Adafactor")
class AdafactorConfig(OptimizerConfig):
    """This optimizer is Adafactor, as PyTorch implements it.

    For a matrix, it stores only one number for each row and each column. Each step is proportional
    to the root mean square (RMS) of the weight. At update t, the learning rate is limited to 1 /
    √t.
    """

    name: str = "adafactor"
    learning_rate: Positive = 0.01
    # At update t, the new squared gradient has the weight t^(-`forgetting`) in the moving average.
    forgetting: Annotated[Positive, Field(le=1)] = 0.8
    # The estimated RMS of the gradient is at least this value, to avoid division by zero.
    epsilon: Positive = 2**-23
    # If the RMS of a weight is below this value, the step size is computed from this value instead.
    least_size: Positive = 1e-3
    # The normalized gradient is scaled down if its RMS is above this value.
    clip: Annotated[Number, Field(ge=1)] = 1.0


@built_by("training.optimizers.lion:Lion", "lion", "decoupled_lionw")
class LionConfig(OptimizerConfig):
    """This optimizer is Lion, which moves each weight by the sign of its momentum."""

    name: str = "lionw"
    learning_rate: Positive = 1e-4
    decay_by: DecayBy = "schedule"
    # The first value mixes the momentum with the gradient to give the direction of the step. The
    # second value is the decay rate of the momentum.
    betas: tuple[Fraction, Fraction] = (0.9, 0.99)


@built_by("training.optimizers.lion:Lion8Bit", "decoupled_lionw_8b")
class Lion8BitConfig(LionConfig):
    """This optimizer is Lion with its momentum stored as int8.

    Each block of 64 values shares one scale, so the state takes 8.5 bits per weight.
    """

    name: str = "lion_8bit"
    learning_rate: Positive = 1e-3


@built_by("training.optimizers.lion:ClipLion")
class ClipLionConfig(LionConfig):
    """This variant of Lion clips the gradient of a tensor when its norm is unusually large."""

    name: str = "clip_lion"
    # A norm is an outlier if it is more than this many times the usual norm of the tensor.
    outlier_threshold: Positive = 5.0
    # The usual norm of a tensor is its mean norm over a window of this many updates. The window
    # ends this many updates before the current update.
    delay: Annotated[Count, Field(le=10000)] = 500


@built_by("training.optimizers.lion:AdaptiveRateLion")
class AdaptiveRateLionConfig(ClipLionConfig):
    """This variant of Lion lowers the learning rate of a tensor after an outlier update.

    In an outlier update, the norm of the tensor's momentum is unusually large.
    """

    name: str = "adalr_lion"
    outlier_threshold: Positive = 10.0
    # An outlier lowers the learning rate for this many updates.
    timeout: Annotated[Count, Field(le=10000)] = 100
    # Each recent outlier multiplies the learning rate of the tensor by this factor.
    lr_penalty: Annotated[Positive, Field(le=1)] = 0.707
    # The combined factor of all recent outliers is never lower than this value.
    min_scale: Annotated[Positive, Field(le=1)] = 1e-4
