"""The `model` and `finetune` sections of a config."""

from typing import Annotated, Any, Literal, Optional, Union

from pydantic import Field, field_validator, model_validator

from transformer.config.fields import Count, Fraction, Integer, Positive, Section
from transformer.config.sections.data import MAX_LENGTH

# These limits are far above any real model. A larger size is a mistake that would hang the process.
Size = Annotated[Count, Field(le=2**20)]
VocabularySize = Annotated[Count, Field(le=2**24)]
_MAX_LAYERS = 1024

# These keys do not affect what the weights mean, so a resume or fine-tuning may change them.
FREE_MODEL_KEYS = (
    "dropout",
    "attention_dropout",
    "ffn_dropout",
    "wide_outputs",
    "low_precision_norm",
    "family",
)

_BLENDING_KEYS = ("factor", "original_positions", "slow_rotations", "fast_rotations")
_ROTARY_SCALING_KEYS = {
    "none": (),
    "linear": ("factor",),
    "llama3": _BLENDING_KEYS,
    "yarn": (*_BLENDING_KEYS, "truncate", "attention_factor"),
}

# This maps a key and a shorthand value, such as `activation: swiglu`, to the keys that it sets.
_SHORTHANDS: dict[tuple[str, str], dict[str, Any]] = {
    **{
        ("activation", shorthand): {"activation": activation, "gated_ffn": True}
        for shorthand, activation in (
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


class RotaryScaling(Section):
    """These keys slow down rotary positions, so that a model can read longer texts."""

    # `linear` slows down all channels. `llama3` and `yarn` slow down only the channels with long
    # wavelengths, and they differ in how they blend the two kinds.
    name: Literal["none", "linear", "llama3", "yarn"] = "none"
    factor: Positive = 1.0  # The frequency of a slowed channel is divided by this factor.
    # `llama3` and `yarn` count the rotations of each channel over this many positions.
    original_positions: Optional[Size] = None
    slow_rotations: Positive = 1.0  # A channel with fewer rotations is slowed down fully.
    fast_rotations: Positive = 32.0  # A channel with more rotations keeps its frequency.
    # If true, `yarn` rounds the two ends of the blended range outwards to whole channels.
    truncate: bool = True
    attention_factor: Positive = 1.0  # `yarn` multiplies the queries and keys by this factor.

    @model_validator(mode="after")
    def _check_consistency(self) -> "RotaryScaling":
        used_keys = _ROTARY_SCALING_KEYS[self.name]
        for key in sorted(self.model_dump(exclude_defaults=True).keys() - {"name", *used_keys}):
            raise ValueError(f"{key} has no effect with the name {self.name}")
        if "original_positions" in used_keys and not self.original_positions:
            raise ValueError(f"the name {self.name} needs original_positions")
        if self.fast_rotations <= self.slow_rotations:
            raise ValueError("fast_rotations must be greater than slow_rotations")
        return self


class ModelConfig(Section):
    """These keys set the architecture and the size of the Transformer."""

    # The embeddings and the hidden states have this many dimensions.
    hidden_size: Annotated[Size, Field(multiple_of=2)] = 128
    ffn_size: Size = 256  # The inner layer of each feed-forward block has this many dimensions.
    heads: Count = 4  # Each attention block has this many heads.
    # Keys and values have this many heads, and a group of query heads shares each of them
    # (grouped-query attention). The default is `heads`.
    kv_heads: Optional[Count] = None
    # All attention heads together have this many dimensions. The default is `hidden_size`.
    attention_size: Optional[Size] = None
    # The encoder has this many layers. With 0, the model is decoder-only, and the source is a
    # prompt that the decoder continues.
    encoder_layers: Annotated[Integer, Field(le=_MAX_LAYERS)] = 2
    decoder_layers: Annotated[Count, Field(le=_MAX_LAYERS)] = 2  # The decoder has this many layers.
    # This dropout rate applies to the embeddings and to the output of each attention and
    # feed-forward block.
    dropout: Fraction = 0.1
    attention_dropout: Fraction = 0.0  # This dropout rate applies to the attention weights.
    # This dropout rate applies after the activation in each feed-forward block.
    ffn_dropout: Fraction = 0.0
    # `layer` chooses LayerNorm, and `rms` chooses RMSNorm. LLM Foundry's names `layernorm`,
    # `rmsnorm`, `low_precision_layernorm` and `low_precision_rmsnorm` are also accepted.
    norm: Literal["layer", "rms"] = "layer"
    # `pre` normalizes the input of each block. `post` normalizes the sum of the block's output and
    # the residual.
    norm_position: Literal["pre", "post"] = "pre"
    # Each norm adds this value to the variance, to avoid division by zero.
    norm_epsilon: Positive = 1e-5
    # If true, the input, weights and output of each norm are 16-bit when the model runs in fp16 or
    # bf16. The sums inside the norm are still computed in fp32.
    low_precision_norm: bool = False
    embedding_norm: bool = False  # If true, a norm is applied after the embeddings.
    # The feed-forward blocks use this activation. `gelu` is the exact GELU, and `gelu_tanh` is its
    # tanh approximation. The shorthands `glu`, `reglu`, `geglu` and `swiglu` turn on `gated_ffn`
    # and choose `sigmoid`, `relu`, `gelu` and `silu`, in that order.
    activation: Literal["relu", "gelu", "gelu_tanh", "silu", "sigmoid"] = "relu"
    # If true, each feed-forward block multiplies its activation by a second projection of the
    # input, as in SwiGLU.
    gated_ffn: bool = False
    # This key chooses the position encoding. `relative` is the position bias of T5.
    # `sinusoidal_inclusive` is ModelZoo's variant, whose longest wavelength is exactly 10,000 · 2π.
    # `sinusoidal_fairseq` is the same from position 2 on, as in NLLB. `relative_per_layer` gives
    # each layer its own bias, as in UMT5. `alibi`, `rotary` and the relative biases apply only in
    # self-attention.
    positions: Literal[
        "sinusoidal",
        "sinusoidal_inclusive",
        "sinusoidal_fairseq",
        "learned",
        "relative",
        "relative_per_layer",
        "alibi",
        "rotary",
    ] = "sinusoidal"
    # The model accepts sequences of at most this many tokens. The default is `data.max_length`.
    max_positions: Optional[Size] = None
    # With `positions: relative`, the distances between tokens are grouped into this many buckets.
    relative_buckets: Annotated[Count, Field(ge=4)] = 32
    # With `positions: relative`, distances beyond this value share one bucket.
    relative_distance: Annotated[Count, Field(le=MAX_LENGTH)] = 128
    # With `positions: rotary`, the wavelengths are computed from this base (RoPE's θ).
    rotary_base: Annotated[Positive, Field(gt=1)] = 10000.0
    # With `positions: rotary`, this section stretches the wavelengths.
    rotary_scaling: RotaryScaling = RotaryScaling()
    # A pretrained model attends only to this many of the latest tokens. mindseq does not slide the
    # window, so it refuses longer inputs, and `max_positions` must not be larger.
    sliding_window: Optional[Size] = None
    # If true, an RMSNorm is applied to each head's query and key in self-attention, as in Qwen3.
    # This needs `norm: rms`.
    qk_norm: bool = False
    attention_bias: bool = False  # If true, the linear layers of attention have a bias.
    # If true, the projections of the queries, keys and values have a bias even without
    # `attention_bias`, as in Qwen2.
    qkv_bias: bool = False
    ffn_bias: bool = True  # If true, the linear layers of the feed-forward blocks have a bias.
    # If true, the output projection, which computes the logits, has a bias.
    output_bias: bool = False
    scale_embeddings: bool = True  # If true, the token embeddings are multiplied by √`hidden_size`.
    # If true, the attention scores are divided by the square root of the head size.
    scale_attention: bool = True
    # If true, the decoder's final hidden states are divided by √`hidden_size`.
    scale_output: bool = False
    # The logits are multiplied by this factor. The value `inv_sqrt_d_model` is a shorthand for
    # `scale_output: true`.
    logit_scale: Positive = 1.0
    # If this cap is set, each logit becomes cap · tanh(logit / cap). The cap is applied after
    # `logit_scale`.
    logit_soft_cap: Optional[Positive] = None
    # If true, the feed-forward activations and the output of each block stay in fp32 when the model
    # runs in fp16. T5 needs this to avoid overflow.
    wide_outputs: bool = False
    # If true, the source and the target use the same embedding table. This needs `tokenizer.joint:
    # true`.
    share_embeddings: bool = True
    # If true, the output projection uses the weights of the target embedding table.
    tie_output: bool = True
    # If several Hugging Face families fit the model, `export --format hf` chooses the one with this
    # `model_type`.
    family: Optional[Literal["llama", "mistral", "qwen2", "qwen3", "mt5"]] = None

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthands(cls, values: Any) -> Any:
        for (key, shorthand), expansion in _SHORTHANDS.items():
            if isinstance(values, dict) and values.get(key) == shorthand:
                for implied_key in expansion.keys() - {key}:
                    if values.get(implied_key) is False:
                        raise ValueError(
                            f"model.{key} is {shorthand}, which needs model.{implied_key}: true"
                        )
                values = {**values, **expansion}
        return values

    @model_validator(mode="after")
    def _check_consistency(self) -> "ModelConfig":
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
        for key in ("rotary_base", "rotary_scaling", "relative_buckets", "relative_distance"):
            required_positions = key.partition("_")[0]
            default = ModelConfig.model_fields[key].default
            if not self.positions.startswith(required_positions) and getattr(self, key) != default:
                raise ValueError(f"model.{key} needs model.positions: {required_positions}")
        is_relative = self.positions.startswith("relative")
        if is_relative and self.relative_distance <= self.relative_buckets // 2:
            raise ValueError(
                "model.relative_distance must be greater than half of model.relative_buckets"
            )
        if self.qk_norm and self.norm != "rms":
            raise ValueError("model.qk_norm needs model.norm: rms")
        if self.sliding_window and not 0 < (self.max_positions or 0) <= self.sliding_window:
            raise ValueError(
                f"model.sliding_window is {self.sliding_window}, and mindseq does not slide the "
                f"window. Set model.max_positions to at most {self.sliding_window}"
            )
        if not self.encoder_layers and not self.share_embeddings:
            raise ValueError(
                "model.encoder_layers is 0, which needs tokenizer.joint: true and "
                "model.share_embeddings: true"
            )
        return self

    @property
    def head_size(self) -> int:
        return (self.attention_size or self.hidden_size) // self.heads

    @property
    def has_qkv_bias(self) -> bool:
        return self.attention_bias or self.qkv_bias

    @property
    def has_dropout(self) -> bool:
        return bool(self.dropout or self.attention_dropout or self.ffn_dropout)

    @property
    def logit_shape(self) -> tuple[float, float]:
        """The scale and the soft cap of the logits, for the kernels. A cap of 0 means no cap."""
        return self.logit_scale, self.logit_soft_cap or 0.0

    @property
    def biases_attention(self) -> bool:
        """Whether the position encoding adds a bias to the attention scores."""
        return self.positions in ("relative", "relative_per_layer", "alibi")

    @property
    def has_layer_biases(self) -> bool:
        """Whether each layer looks up a position bias of its own."""
        return self.positions == "relative_per_layer"

    @property
    def has_shared_bias(self) -> bool:
        """Whether all layers of a stack add the same position bias."""
        return self.biases_attention and not self.has_layer_biases


class LoraConfig(Section):
    """LoRA trains small low-rank adapters, and leaves the original weights unchanged."""

    # Setting this key turns LoRA on. The adapters have this rank, and only the adapters are
    # trained, apart from the embeddings if `finetune.add_tokens` is set.
    rank: Optional[Annotated[Count, Field(le=1024)]] = None
    # The output of each adapter is multiplied by `alpha` / `rank`. The default is twice the rank.
    alpha: Optional[Positive] = None
    # A weight matrix in the layers gets an adapter if its name matches one of these patterns. The
    # patterns work as in `finetune.freeze`.
    targets: list[str] = Field(default=["*"], min_length=1)

    @model_validator(mode="after")
    def _require_rank(self) -> "LoraConfig":
        if not self.rank and (self.alpha or self.targets != ["*"]):
            raise ValueError("needs a rank. Set finetune.lora.rank, for example to 8")
        return self

    @property
    def scale(self) -> float:
        """The factor by which the output of an adapter is multiplied."""
        return self.alpha / self.rank if self.alpha and self.rank else 2.0


LayerIndices = Annotated[list[Integer], Field(min_length=1, max_length=_MAX_LAYERS)]


class LayerChoice(Section):
    """These keys choose layers of the starting model. The layers are counted from 0."""

    # The encoder starts from these layers, in this order. The default is all layers.
    encoder: Optional[LayerIndices] = None
    # The decoder starts from these layers, in this order. The default is all layers.
    decoder: Optional[LayerIndices] = None


class FinetuneConfig(Section):
    """These keys start training from an existing model instead of from random weights."""

    # Training starts from this model. Give a model folder, a run folder, a Hugging Face name or
    # folder, or a ModelZoo `.ckpt` file.
    model: Optional[str] = None
    # Weights whose names match one of these patterns are not trained. A pattern may contain `*`. It
    # can match a whole name, or consecutive dot-separated parts of a name, such as
    # `encoder.layers.0`.
    freeze: list[str] = Field(default=[])
    # This section trains low-rank adapters (LoRA) instead of the whole model.
    lora: LoraConfig = LoraConfig()
    # These tokens are added to the vocabulary. `auto` adds each character of `data.train` that
    # would become the unknown token. The embeddings are then trained, also with LoRA.
    add_tokens: Union[Literal["auto"], list[str]] = Field(default=[])
    # This section keeps only some of the starting model's layers.
    layers: LayerChoice = LayerChoice()

    @field_validator("add_tokens", mode="before")
    @classmethod
    def _check_tokens(cls, tokens: Any) -> Any:
        if tokens == "auto":
            return tokens
        if not isinstance(tokens, list):
            raise ValueError("should be auto, or a list of tokens in brackets")
        for token in tokens:
            if not (
                isinstance(token, str) and token and token == token.strip() and token.isprintable()
            ):
                raise ValueError(
                    f"has {token!r}. Write each token as printable text in quotes, with no "
                    "white space at its ends"
                )
        return tokens

    @model_validator(mode="after")
    def _require_model(self) -> "FinetuneConfig":
        changes_model = self.add_tokens or self.layers.encoder or self.layers.decoder
        if not self.model and (self.freeze or self.lora.rank or changes_model):
            raise ValueError("needs a model to start from. Set finetune.model")
        return self
