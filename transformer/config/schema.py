"""The whole configuration. The comments on the fields here and beside it are its reference."""

# Pydantic evaluates these annotations, and Python 3.9 cannot evaluate `X | None`.

import math
import re
from typing import TYPE_CHECKING, Annotated, Literal, Optional

from pydantic import Field, field_validator, model_validator

from transformer.config.fields import Count, Fraction, Integer, Number, Positive, Section
from transformer.config.lengths import PositiveLength
from transformer.config.registry import one_of, several_of
from transformer.config.sections.data import DataConfig
from transformer.config.sections.decoding import DecodingConfig
from transformer.config.sections.evaluation import EvaluationConfig
from transformer.config.sections.model import FinetuneConfig, ModelConfig
from transformer.config.sections.monitoring import CallbackConfig, LoggerConfig
from transformer.config.sections.optimizers import AdamWConfig, OptimizerConfig
from transformer.config.sections.schedules import LinearConfig, ScheduleConfig
from transformer.config.sections.tokenizers import SentencePieceConfig, TokenizerConfig

Precision = Literal["auto", "fp32", "fp16", "bf16"]
ClipKind = Literal["global_norm", "norm", "value", "none"]
# These limits are far above any real update. A larger one would fill the memory with batches.
UpdateTokens = Annotated[Count, Field(le=2**28)]
UpdatePairs = Annotated[Count, Field(le=2**22)]

if TYPE_CHECKING:
    AnyOptimizer = OptimizerConfig
    AnySchedule = ScheduleConfig
    AnyTokenizer = TokenizerConfig
    Callbacks = dict[str, CallbackConfig]
    Loggers = dict[str, LoggerConfig]
else:
    AnyOptimizer, AnySchedule, AnyTokenizer = map(
        one_of, (OptimizerConfig, ScheduleConfig, TokenizerConfig)
    )
    Callbacks, Loggers = several_of(CallbackConfig), several_of(LoggerConfig)


def parse_device(name: str) -> tuple[str, Optional[int]]:
    """Split a name such as `ascend:3` into the kind of device and the card."""
    match = re.fullmatch(r"(auto|cpu)|(ascend|gpu)(?::([0-9]+))?", name.lower())
    if not match:
        raise ValueError("should be auto, cpu, gpu, ascend, or one card such as ascend:3")
    return match[1] or match[2], None if match[3] is None else int(match[3])


class ClipConfig(Section):
    name: ClipKind = "global_norm"  # `norm` is that of each tensor.
    limit: Positive = 1.0  # The largest norm or value that is let through.


class LossScaleConfig(Section):
    initial: Annotated[Number, Field(ge=1, le=1e38)] = 65536.0  # The first scale.
    factor: Annotated[Number, Field(gt=1)] = 2.0  # An overflow divides it by this, down to 1.
    window: Count = 1000  # This many sound updates in a row multiply it.


class TrainingConfig(Section):
    tokens_per_update: UpdateTokens = 4096  # Target positions, over all devices and micro-batches.
    tokens_per_batch: Count = 4096  # The most that one device holds at a time.
    # In place of the tokens: this many pairs of the corpus's mean length, in whole rows.
    pairs_per_update: Optional[UpdatePairs] = None
    pairs_per_batch: Optional[UpdatePairs] = None  # The same for a batch.
    max_updates: Optional[Count] = None  # The first of the three limits ends the run.
    max_epochs: Optional[Count] = None  # Passes over the corpus.
    max_minutes: Optional[Positive] = None  # Wall clock, over all resumes.
    precision: Precision = "auto"  # The compute type; `auto` is the chip's best.
    recompute: bool = False  # Keep only each layer's input for the backward pass.
    label_smoothing: Fraction = 0.1  # The probability that is spread over the wrong pieces.
    z_loss: Number = 0.0  # Each token's loss gains this times its squared log-sum-exp.
    # R-Drop's α. Each pair passes twice, under different dropout, and the mean of the two losses
    # gains α / 4 times the sum of the two KL divergences. A batch takes twice the memory.
    r_drop: Number = 0.0
    optimizer: AnyOptimizer = AdamWConfig()  # How gradients become steps.
    schedule: AnySchedule = LinearConfig()  # How the learning rate changes.
    # The decay of a moving average of the weights, such as 0.999. Validation and the model then use
    # that average, which is the plain mean until it spans 1 / (1 - decay) updates.
    moving_average: Optional[Annotated[Fraction, Field(gt=0)]] = None
    clip: ClipConfig = ClipConfig()  # Of the gradients.
    loss_scale: LossScaleConfig = LossScaleConfig()  # For fp16.
    max_skips_in_a_row: Count = 20  # So many overflows end the run, once the scale is 1.
    log_every: Count = 10  # Updates between rows of `metrics.jsonl`.
    checkpoint_every: PositiveLength = 500  # Between checkpoints.
    keep_checkpoints: Count = 3  # The newest ones. The best is kept beside them.
    validate_every: PositiveLength = 500  # Between validations.
    # At the end, `model/` becomes the mean of this many last checkpoints, in place of the best one.
    # At least so many are kept.
    average_last: Optional[Count] = None

    @model_validator(mode="after")
    def _has_one_average(self) -> "TrainingConfig":
        if self.average_last and self.moving_average:
            raise ValueError("training.average_last and moving_average are two ways; choose one")
        return self


class ProfileConfig(Section):
    first_update: Count = 10  # That is traced.
    updates: Count = 3  # In the trace.


class RuntimeConfig(Section):
    # Our C++ operators, for fp32 on a CPU. Here and below, naming a kernel that cannot run is an
    # error, and `auto` takes the fastest that can.
    cpu_kernels: Literal["auto", "portable", "fused"] = "auto"
    # What those round the factors of projections to in training. `bf16` needs AVX-512 BF16.
    cpu_products: Literal["auto", "fp32", "bf16"] = "fp32"
    attention: Literal["auto", "portable", "flash"] = "auto"  # `flash` is an NPU's.
    norm: Literal["auto", "portable", "fused"] = "auto"  # The norms' kernel.
    # The optimizer's step. Only Adam, AdamW and Muon have a fused one.
    optimizer: Literal["auto", "portable", "fused"] = "auto"
    # `native` is the NPU's generator. `hashed` replays: after a resume, in `training.recompute`.
    dropout: Literal["auto", "hashed", "native"] = "auto"
    loss_chunk: Optional[Count] = None  # Tokens with logits at a time; 512 on a CPU, else 2048.
    deterministic: bool = False  # MindSpore's and HCCL's deterministic modes, with hashed dropout.
    # Updates whose batches go to an NPU ahead of the step. MindSpore 2.7.0 cannot do that.
    prefetch: Annotated[Integer, Field(le=64)] = 2
    bucket_megabytes: Positive = 64.0  # Gradients are all-reduced in buckets of this size.
    # Traces some updates of rank 0 into the run's `profile/`, for MindStudio Insight.
    profile: Optional[ProfileConfig] = None


class Config(Section):
    run_dir: Optional[str] = None  # By default `runs/<config name>` under the working folder.
    seed: Integer = 1  # Fixes the first weights, the order of the data and dropout.
    device: str = "auto"  # `auto`, `cpu`, `gpu`, `ascend`, or one card such as `ascend:3`.
    plugins: list[str] = Field(default=[])  # Python files or modules that register parts.
    data: DataConfig = DataConfig()  # Corpora and their cleaning.
    tokenizer: AnyTokenizer = SentencePieceConfig()  # From text to ids.
    model: ModelConfig = ModelConfig()  # The architecture.
    finetune: FinetuneConfig = FinetuneConfig()  # Starting from another model.
    training: TrainingConfig = TrainingConfig()  # Updates, their loss, and what is saved when.
    decoding: DecodingConfig = DecodingConfig()  # Stored with the model as its defaults.
    evaluation: EvaluationConfig = EvaluationConfig()  # A suite, for `eval` and for validation.
    callbacks: Callbacks = Field(default={})  # By label, or as a list.
    loggers: Loggers = Field(default={})  # By label, or as a list.
    runtime: RuntimeConfig = RuntimeConfig()  # Kernels and devices.

    @model_validator(mode="after")
    def _r_drop_has_dropout(self) -> "Config":
        if self.training.r_drop and not (self.model.has_dropout or self.finetune.model):
            raise ValueError("training.r_drop needs model.dropout, or both passes are the same")
        return self

    @model_validator(mode="after")
    def _has_room_for_min_length(self) -> "Config":
        if self.decoding.min_length > (self.decoding.max_length or math.inf):
            raise ValueError("decoding.min_length is over decoding.max_length; change one of them")
        return self

    @model_validator(mode="after")
    def _two_vocabularies_have_two_tables(self) -> "Config":
        if not self.tokenizer.joint and self.model.share_embeddings:
            if "share_embeddings" in self.model.model_fields_set:
                raise ValueError("model.share_embeddings needs tokenizer.joint; set it to null")
            if not self.model.encoder_layers:
                raise ValueError("model.encoder_layers is 0, which needs tokenizer.joint")
            self.model = self.model.model_copy(update={"share_embeddings": False})
        return self

    @field_validator("device")
    @classmethod
    def _known_device(cls, name: str) -> str:
        parse_device(name)
        return name.lower()
