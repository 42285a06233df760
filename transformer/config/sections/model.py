"""The options of the model, and of starting from another."""

from typing import Annotated, Any, Literal, Optional

from pydantic import Field, model_validator

from transformer.config.fields import Count, Fraction, Integer, Positive, Section
from transformer.config.sections.data import MAX_LENGTH

# These limits are far above any real model. A larger size is a mistake that would hang the process.
Size = Annotated[Count, Field(le=2**20)]
VocabularySize = Annotated[Count, Field(le=2**24)]
_MAX_LAYERS = 1024

# These leave the weights and their meaning as they are.
FREE_MODEL_KEYS = (
    "dropout",
    "attention_dropout",
    "ffn_dropout",
    "wide_outputs",
    "low_precision_norm",
)

_SHORTHANDS: dict[tuple[str, str], dict[str, Any]] = {
    **{
        ("activation", short): {"activation": activation, "gated_ffn": True}
        for short, activation in (
            ("glu", "sigmoid"),
            ("reglu", "relu"),
            ("geglu", "gelu"),
            ("swiglu", "silu"),
        )
    },
    **{("norm", f"{kind}norm"): {"norm": kind} for kind in ("layer", "rms")},
    **{
        ("norm", f"low_precision_{kind}norm"): {"norm": kind, "low_precision_norm": True}
        for kind in ("layer", "rms")
    },
    ("positions", "rope"): {"positions": "rotary"},
    ("logit_scale", "inv_sqrt_d_model"): {"logit_scale": 1.0, "scale_output": True},
}


class ModelConfig(Section):
    hidden_size: Annotated[Size, Field(multiple_of=2)] = 128  # The width of the model.
    ffn_size: Size = 256  # The width inside the feed-forward blocks.
    heads: Count = 4  # Of attention.
    kv_heads: Optional[Count] = None  # Fewer heads of keys and values, each shared by a group.
    attention_size: Optional[Size] = None  # Of all heads together; by default `hidden_size`.
    # With 0, the source is a prompt that the decoder continues.
    encoder_layers: Annotated[Integer, Field(le=_MAX_LAYERS)] = 2
    decoder_layers: Annotated[Count, Field(le=_MAX_LAYERS)] = 2  # The decoder's depth.
    dropout: Fraction = 0.1  # On embeddings and on each block's output.
    attention_dropout: Fraction = 0.0  # On attention weights.
    ffn_dropout: Fraction = 0.0  # After the activation.
    # LLM Foundry's `layernorm`, `rmsnorm` and their `low_precision_` forms are accepted too.
    norm: Literal["layer", "rms"] = "layer"
    norm_position: Literal["pre", "post"] = "pre"  # On a block's input, or on its residual sum.
    norm_epsilon: Positive = 1e-5  # Added to the variance.
    # In fp16 and bf16, a norm's input, weights and output have that type. Its sums stay fp32.
    low_precision_norm: bool = False
    embedding_norm: bool = False  # A norm after the embeddings.
    # `gelu` is the exact one. `glu`, `reglu`, `geglu` and `swiglu` are short for `gated_ffn` with
    # `sigmoid`, `relu`, `gelu` and `silu`.
    activation: Literal["relu", "gelu", "gelu_tanh", "silu", "sigmoid"] = "relu"
    gated_ffn: bool = False  # The activation gates a second projection.
    # `relative` is T5's. `sinusoidal_inclusive` is ModelZoo's, whose longest wavelength is exactly
    # 10,000 · 2π. `alibi`, `rotary` and `relative` act in self-attention alone.
    positions: Literal[
        "sinusoidal", "sinusoidal_inclusive", "learned", "relative", "alibi", "rotary"
    ] = "sinusoidal"
    max_positions: Optional[Size] = None  # The most tokens it takes; else `data.max_length`.
    relative_buckets: Annotated[Count, Field(ge=4)] = 32  # `relative`: the kinds of distance.
    relative_distance: Annotated[Count, Field(le=MAX_LENGTH)] = 128  # From which all are alike.
    rotary_base: Annotated[Positive, Field(gt=1)] = 10000.0  # `rotary`: θ of the wavelengths.
    attention_bias: bool = False  # In attention's projections.
    ffn_bias: bool = True  # In the feed-forward projections.
    output_bias: bool = False  # In the output projection.
    scale_embeddings: bool = True  # Multiply them by √`hidden_size`.
    scale_attention: bool = True  # Divide scores by the root of the head size.
    scale_output: bool = False  # Divide the last states by √`hidden_size`.
    logit_scale: Positive = 1.0  # Multiplies the logits. `inv_sqrt_d_model` is `scale_output`.
    logit_soft_cap: Optional[Positive] = None  # After that, logits become cap · tanh(logit / cap).
    wide_outputs: bool = False  # In fp16, keep activations and each block's output in fp32.
    share_embeddings: bool = True  # One table for both sides; needs `tokenizer.joint`.
    tie_output: bool = True  # The output projection is the target's table.

    @model_validator(mode="before")
    @classmethod
    def _spell_out(cls, given: Any) -> Any:
        for (key, short), meaning in _SHORTHANDS.items():
            if isinstance(given, dict) and given.get(key) == short:
                for other in meaning.keys() - {key}:
                    if given.get(other) is False:
                        raise ValueError(f"model.{key} is {short}, which needs model.{other}: true")
                given = {**given, **meaning}
        return given

    @model_validator(mode="after")
    def _fits_together(self) -> "ModelConfig":
        key = "attention_size" if self.attention_size else "hidden_size"
        if getattr(self, key) % self.heads:
            raise ValueError(
                f"model.heads ({self.heads}) must divide model.{key} ({getattr(self, key)}); "
                "change one of them"
            )
        if self.heads % (self.kv_heads or 1):
            raise ValueError(
                f"model.kv_heads ({self.kv_heads}) must divide model.heads ({self.heads})"
            )
        if self.positions == "rotary" and self.head_size % 2:
            raise ValueError(
                f"model.positions is rotary, which needs an even head size, not {self.head_size}"
            )
        for key in ("rotary_base", "relative_buckets", "relative_distance"):
            needed, default = key.partition("_")[0], ModelConfig.model_fields[key].default
            if self.positions != needed and getattr(self, key) != default:
                raise ValueError(f"model.{key} needs model.positions: {needed}")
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

    @property
    def logit_shape(self) -> tuple[float, float]:
        """The scale and the cap as the kernels take them."""
        return self.logit_scale, self.logit_soft_cap or 0.0

    @property
    def biases_attention(self) -> bool:
        return self.positions in ("relative", "alibi")


class LoraConfig(Section):
    rank: Optional[Annotated[Count, Field(le=1024)]] = None  # With it, only adapters are trained.
    alpha: Optional[Positive] = None  # They count alpha / rank; by default twice the rank.
    targets: list[str] = Field(default=["*"], min_length=1)  # Patterns for the layers' matrices.

    @model_validator(mode="after")
    def _has_a_rank(self) -> "LoraConfig":
        if not self.rank and (self.alpha or self.targets != ["*"]):
            raise ValueError("needs a rank")
        return self

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha and self.rank else 2.0


class FinetuneConfig(Section):
    model: Optional[str] = None  # To start from: a model, a run, a Hugging Face one or a `.ckpt`.
    # Patterns for weights that stay as they are. One may match a whole name, or any run of the
    # parts between its dots.
    freeze: list[str] = Field(default=[])
    lora: LoraConfig = LoraConfig()  # Low-rank adapters.

    @model_validator(mode="after")
    def _has_a_model(self) -> "FinetuneConfig":
        if not self.model and (self.freeze or self.lora.rank):
            raise ValueError("needs a model to start from")
        return self
