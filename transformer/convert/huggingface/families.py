"""Each family is a preset of our model's fields, and a table of its weights' names."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from transformer.convert.weight_names import stacked_names
from transformer.model.spec import ModelSpec

Fields = dict[str, Any]

ACTIVATIONS = {  # theirs to ours; the first of each is the one that we write
    **{name: name for name in ("relu", "gelu", "silu", "sigmoid")},
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    "swish": "silu",
}


class Source(NamedTuple):
    """Where one of our weights is in their file."""

    names: list[str]  # several are stacked, as Q, K and V are
    is_transposed: bool = False
    unused_rows: int = 0  # at the top


@dataclass(frozen=True)
class Family:
    architecture: str
    prefix: str  # of the names of its weights, which some files leave out
    preset: Fields  # what is the same in all its models
    keys: dict[str, tuple[str, Any]]  # our field: their key, and their default
    renames: list[tuple[str, str]]  # see `stacked_names`
    tables: dict[str, list[str]]  # for the source's and the target's embedding, where it may be
    unread: str  # a pattern for tensors that are no weights
    required: Fields = field(default_factory=dict)  # their keys of which we know only one value
    twins: dict[str, str] = field(default_factory=dict)  # their keys that must equal another
    adjust: Callable[[str, Source], Source] = lambda _, source: source

    def sources(self, spec: ModelSpec) -> dict[str, Source]:
        """For all weights but the tables and the output's bias."""
        gating = [(r"\.up\.", ".gated_up.")] * spec.gated_ffn
        renames = [*gating, *self.renames, ("gamma$", "weight"), ("beta$", "bias")]
        return {
            ours: self.adjust(ours, Source(stacked_names(ours, renames)))
            for ours in spec.weight_shapes()
            if "." in ours
        }


_PLAIN = {
    "gated_ffn": False,
    "ffn_bias": True,
    "attention_bias": True,
    "attention_size": None,
    "norm": "layer",
    "scale_attention": True,
    "scale_output": False,
}

_T5 = Family(
    "T5ForConditionalGeneration",
    "",
    {
        "norm": "rms",
        "norm_position": "pre",
        "embedding_norm": False,
        "positions": "relative",
        "attention_bias": False,
        "ffn_bias": False,
        "output_bias": False,
        "scale_embeddings": False,
        "scale_attention": False,
        "share_embeddings": True,
    },
    {
        "vocab_size": ("vocab_size", 32128),
        "hidden_size": ("d_model", 512),
        "ffn_size": ("d_ff", 2048),
        "heads": ("num_heads", 8),
        "encoder_layers": ("num_layers", 6),
        "max_positions": ("n_positions", 512),
        "relative_buckets": ("relative_attention_num_buckets", 32),
        "relative_distance": ("relative_attention_max_distance", 128),
        "norm_epsilon": ("layer_norm_epsilon", 1e-6),
        "dropout": ("dropout_rate", 0.1),
    },
    [
        (r"relative_bias", "block.0.layer.0.SelfAttention.relative_attention_bias"),
        (r"^(\w+)\.norm", r"\1.final_layer_norm"),
        (r"^encoder\.layers\.(\d+)\.feed_forward", r"encoder.block.\1.layer.1.DenseReluDense"),
        (r"layers\.(\d+)\.feed_forward", r"block.\1.layer.2.DenseReluDense"),
        (r"layers\.(\d+)\.self_attention", r"block.\1.layer.0.SelfAttention"),
        (r"layers\.(\d+)\.cross_attention", r"block.\1.layer.1.EncDecAttention"),
        (r"\w+\.norm\.", "layer_norm."),
        *[(r"\.qkv", ".{q,k,v}"), (r"\.kv", ".{k,v}"), (r"\.query", ".q"), (r"\.output", ".o")],
        *[(r"\.up", ".wi"), (r"\.gated_up", ".wi_1"), (r"\.gate", ".wi_0"), (r"\.down", ".wo")],
    ],
    {
        "source": ["shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"],
        "target": ["shared.weight", "decoder.embed_tokens.weight", "encoder.embed_tokens.weight"],
    },
    r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight",
)

_GPT2 = Family(
    "GPT2LMHeadModel",
    "transformer.",
    {
        **_PLAIN,
        "encoder_layers": 0,
        "norm_position": "pre",
        "embedding_norm": False,
        "positions": "learned",
        "output_bias": False,
        "scale_embeddings": False,
    },
    {
        "vocab_size": ("vocab_size", 50257),
        "hidden_size": ("n_embd", 768),
        "ffn_size": ("n_inner", None),
        "heads": ("n_head", 12),
        "decoder_layers": ("n_layer", 12),
        "max_positions": ("n_positions", 1024),
        "activation": ("activation_function", "gelu_new"),
        "norm_epsilon": ("layer_norm_epsilon", 1e-5),
        "dropout": ("resid_pdrop", 0.1),
        "attention_dropout": ("attn_pdrop", 0.1),
    },
    [
        *[(r"^decoder\.embedding\.positions", "wpe.weight"), (r"^decoder\.norm", "ln_f")],
        *[(r"^decoder\.layers", "h"), (r"self_attention\.norm", "ln_1")],
        *[(r"feed_forward\.norm", "ln_2"), (r"self_attention\.qkv", "attn.c_attn")],
        *[(r"self_attention\.output", "attn.c_proj"), (r"feed_forward\.up", "mlp.c_fc")],
        (r"feed_forward\.down", "mlp.c_proj"),
    ],
    {"source": ["wte.weight"], "target": ["wte.weight"]},
    r"h\.\d+\.attn\.(masked_)?bias",
    required={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
    adjust=lambda ours, source: source._replace(is_transposed=ours.endswith(".weight")),
)


def _like_bart(architecture: str, norm_position: str, is_bart: bool = False) -> Family:
    """BART, Marian and Pegasus differ in where their norms are, and in their positions."""

    def embedding(own: str, other: str) -> list[str]:
        return [f"{own}.embed_tokens.weight", "shared.weight", f"{other}.embed_tokens.weight"]

    return Family(
        architecture,
        "model.",
        {
            **_PLAIN,
            "norm_position": norm_position,
            "norm_epsilon": 1e-5,
            "embedding_norm": is_bart,
            "positions": "learned" if is_bart else "sinusoidal",
        },
        {
            "vocab_size": ("vocab_size", 50265),
            "hidden_size": ("d_model", 1024),
            "ffn_size": ("encoder_ffn_dim", 4096),
            "heads": ("encoder_attention_heads", 16),
            "encoder_layers": ("encoder_layers", 12),
            "decoder_layers": ("decoder_layers", 12),
            "max_positions": ("max_position_embeddings", 1024),
            "activation": ("activation_function", "gelu"),
            "scale_embeddings": ("scale_embedding", False),
            "dropout": ("dropout", 0.1),
            "attention_dropout": ("attention_dropout", 0.0),
            "ffn_dropout": ("activation_dropout", 0.0),
        },
        [
            (r"embedding\.positions", "embed_positions.weight"),
            *[(r"embedding\.norm", "layernorm_embedding"), (r"^(\w+)\.norm", r"\1.layer_norm")],
            *[
                (r"feed_forward\.norm", "final_layer_norm"),
                (r"attention\.norm", "attention_layer_norm"),
            ],
            *[(r"feed_forward\.up", "fc1"), (r"feed_forward\.down", "fc2")],
            *[("self_attention", "self_attn"), ("cross_attention", "encoder_attn")],
            *[(r"\.qkv", ".{q,k,v}_proj"), (r"\.kv", ".{k,v}_proj")],
            *[(r"\.query", ".q_proj"), (r"\.output", ".out_proj")],
        ],
        {"source": embedding("encoder", "decoder"), "target": embedding("decoder", "encoder")},
        r"(en|de)coder\.version" + ("" if is_bart else r"|(en|de)coder\.embed_positions\.weight"),
        twins={
            "decoder_ffn_dim": "encoder_ffn_dim",
            "decoder_attention_heads": "encoder_attention_heads",
        },
        adjust=lambda ours, source: source._replace(unused_rows=2 * ours.endswith("positions")),
    )


FAMILIES = {
    "t5": _T5,
    "gpt2": _GPT2,
    "pegasus": _like_bart("PegasusForConditionalGeneration", "pre"),
    "bart": _like_bart("BartForConditionalGeneration", "post", is_bart=True),
    "marian": _like_bart("MarianMTModel", "post"),
}
