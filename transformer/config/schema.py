"""Every option, with its type, range and default. `config/base.yaml` explains the common ones."""

# Pydantic evaluates these annotations, and Python 3.9 cannot evaluate `X | None`.

import re
from typing import Annotated, Any, Literal, Optional, Union

from pydantic import Field, field_validator, model_validator

from transformer.config.data import MAX_LENGTH, DataConfig, TokenizerConfig
from transformer.config.fields import Count, Fraction, Integer, Number, Positive, Section

Precision = Literal["auto", "fp32", "fp16", "bf16"]
ClipKind = Literal["global_norm", "norm", "value", "none"]

MAX_BEAM = 256


def parse_device(name: str) -> tuple[str, Optional[int]]:
    """Split a name such as `ascend:3` into the kind of device and the card."""
    match = re.fullmatch(r"(auto|cpu)|(ascend|gpu)(?::([0-9]+))?", name.lower())
    if not match:
        raise ValueError("should be auto, cpu, gpu, ascend, or one card such as ascend:3")
    return match[1] or match[2], None if match[3] is None else int(match[3])


class ModelConfig(Section):
    hidden_size: Annotated[Count, Field(multiple_of=2)] = 128
    ffn_size: Count = 256
    heads: Count = 4
    attention_size: Optional[Count] = None  # of all heads together; by default hidden_size
    encoder_layers: Integer = 2  # with none, the source is a prompt that the decoder continues
    decoder_layers: Count = 2
    dropout: Fraction = 0.1
    attention_dropout: Fraction = 0.0
    ffn_dropout: Fraction = 0.0
    norm: Literal["layer", "rms"] = "layer"
    norm_position: Literal["pre", "post"] = "pre"
    norm_epsilon: Positive = 1e-5
    embedding_norm: bool = False
    activation: Literal["relu", "gelu", "gelu_tanh", "silu"] = "relu"
    gated_ffn: bool = False
    positions: Literal["sinusoidal", "sinusoidal_inclusive", "learned", "relative"] = "sinusoidal"
    max_positions: Optional[Count] = None  # by default data.max_length
    relative_buckets: Annotated[Count, Field(ge=4)] = 32
    relative_distance: Annotated[Count, Field(le=MAX_LENGTH)] = 128
    attention_bias: bool = False
    ffn_bias: bool = True
    output_bias: bool = False
    scale_embeddings: bool = True
    scale_attention: bool = True
    scale_output: bool = False
    wide_outputs: bool = False
    share_embeddings: bool = True
    tie_output: bool = True

    @model_validator(mode="after")
    def _heads_divide_width(self) -> "ModelConfig":
        key = "attention_size" if self.attention_size else "hidden_size"
        if getattr(self, key) % self.heads:
            raise ValueError(
                f"model.heads ({self.heads}) must divide model.{key} ({getattr(self, key)}); "
                "change one of them"
            )
        if self.positions == "relative" and self.relative_distance <= self.relative_buckets // 2:
            raise ValueError("model.relative_distance must be over half of model.relative_buckets")
        if not self.encoder_layers and not self.share_embeddings:
            raise ValueError("model.encoder_layers is 0, which needs one vocabulary and one table")
        return self

    @property
    def head_size(self) -> int:
        return (self.attention_size or self.hidden_size) // self.heads

    @property
    def has_dropout(self) -> bool:
        return bool(self.dropout or self.attention_dropout or self.ffn_dropout)


# These leave the weights and their meaning as they are.
FREE_MODEL_KEYS = ("dropout", "attention_dropout", "ffn_dropout", "wide_outputs")


class LoraConfig(Section):
    rank: Optional[Annotated[Count, Field(le=1024)]] = None
    alpha: Optional[Positive] = None  # by default twice the rank
    targets: list[str] = Field(default=["*"], min_length=1)

    @model_validator(mode="after")
    def _has_a_rank(self) -> "LoraConfig":
        if not self.rank and (self.alpha or self.targets != ["*"]):
            raise ValueError("needs a rank")
        return self

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha and self.rank else 2.0


class FinetuneConfig(Section):
    model: Optional[str] = None
    freeze: list[str] = Field(default=[])
    lora: LoraConfig = LoraConfig()

    @model_validator(mode="after")
    def _has_a_model(self) -> "FinetuneConfig":
        if not self.model and (self.freeze or self.lora.rank):
            raise ValueError("needs a model to start from")
        return self


class _AdamOptions(Section):
    betas: tuple[Fraction, Fraction] = (0.9, 0.98)
    epsilon: Positive = 1e-8


class AdamConfig(_AdamOptions):
    name: Literal["adam"] = "adam"
    learning_rate: Positive = 0.001


class AdamWConfig(_AdamOptions):
    name: Literal["adamw"] = "adamw"
    learning_rate: Positive = 0.003
    weight_decay: Number = 0.01


class MuonConfig(_AdamOptions):
    name: Literal["muon"] = "muon"
    learning_rate: Positive = 0.005
    weight_decay: Number = 0.1
    momentum: Fraction = 0.95
    newton_schulz_steps: Annotated[Count, Field(le=20)] = 5


class LinearScheduleConfig(Section):
    name: Literal["linear"] = "linear"
    warmup: Integer = 100
    decay_fraction: Annotated[Number, Field(le=1)] = 1.0


class InverseSqrtScheduleConfig(Section):
    name: Literal["inverse_sqrt"] = "inverse_sqrt"
    warmup: Count = 4000
    hold: Integer = 0
    min_learning_rate: Number = 0.0


OptimizerConfig = Union[AdamConfig, AdamWConfig, MuonConfig]
ScheduleConfig = Union[LinearScheduleConfig, InverseSqrtScheduleConfig]


class ClipConfig(Section):
    name: ClipKind = "global_norm"
    limit: Positive = 1.0


class LossScaleConfig(Section):
    initial: Annotated[Number, Field(ge=1, le=1e38)] = 65536.0
    factor: Annotated[Number, Field(gt=1)] = 2.0
    window: Count = 1000


class TrainingConfig(Section):
    tokens_per_update: Count = 4096
    tokens_per_batch: Count = 4096
    pairs_per_update: Optional[Count] = None  # in place of the tokens, at the corpus's mean length
    pairs_per_batch: Optional[Count] = None
    max_updates: Optional[Count] = None
    max_epochs: Optional[Count] = None
    max_minutes: Optional[Positive] = None
    precision: Precision = "auto"
    recompute: bool = False
    label_smoothing: Fraction = 0.1
    optimizer: OptimizerConfig = Field(default=AdamWConfig(), discriminator="name")
    schedule: ScheduleConfig = Field(default=LinearScheduleConfig(), discriminator="name")
    clip: ClipConfig = ClipConfig()
    loss_scale: LossScaleConfig = LossScaleConfig()
    max_skips_in_a_row: Count = 20
    log_every: Count = 10
    checkpoint_every: Count = 500
    keep_checkpoints: Count = 3
    validate_every: Count = 500

    @field_validator("optimizer", "schedule", mode="before")
    @classmethod
    def _default_name(cls, value: Any, info: Any) -> Any:
        if isinstance(value, dict):
            return {**value, "name": value.get("name") or default_name(info.field_name)}
        return value


def default_name(part: str) -> Optional[str]:
    """What a part such as `optimizer` is when its `name` is left out."""
    field = TrainingConfig.model_fields.get(part)
    return getattr(field.default, "name", None) if field else None


class DecodingConfig(Section):
    beam: Annotated[Count, Field(le=MAX_BEAM)] = 4
    length_penalty: Annotated[Number, Field(le=10)] = 1.0
    length_measure: Literal["gnmt", "plain"] = "gnmt"
    early_stopping: bool = False
    max_length: Optional[Count] = None
    min_length: Integer = 0
    no_repeat_ngram: Integer = 0
    forced_first_id: Optional[Integer] = None
    forced_end: bool = False
    banned_ids: list[Integer] = Field(default=[])
    batch_size: Count = 32


class ProfileConfig(Section):
    first_update: Count = 10
    updates: Count = 3


class RuntimeConfig(Section):
    cpu_kernels: Literal["auto", "portable", "fused"] = "auto"
    attention: Literal["auto", "portable", "flash"] = "auto"
    norm: Literal["auto", "portable", "fused"] = "auto"
    optimizer: Literal["auto", "portable", "fused"] = "auto"
    dropout: Literal["auto", "hashed", "native"] = "auto"
    loss_chunk: Optional[Count] = None
    deterministic: bool = False
    prefetch: Annotated[Integer, Field(le=64)] = 2
    bucket_megabytes: Positive = 64.0
    profile: Optional[ProfileConfig] = None


class Config(Section):
    run_dir: Optional[str] = None
    seed: Integer = 1
    device: str = "auto"
    data: DataConfig = DataConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    model: ModelConfig = ModelConfig()
    finetune: FinetuneConfig = FinetuneConfig()
    training: TrainingConfig = TrainingConfig()
    decoding: DecodingConfig = DecodingConfig()
    runtime: RuntimeConfig = RuntimeConfig()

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
