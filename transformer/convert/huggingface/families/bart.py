"""The adapter for BART: its config keys and weight names, which Marian and Pegasus also use."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from transformer.convert.huggingface.families.base import (
    CLASSIC_LAYERS,
    OUTPUT_BIAS_TENSOR,
    ConfigKey,
    ExtraTensor,
    Family,
    WeightLayout,
)
from transformer.convert.huggingface.json_files import Settings
from transformer.model.spec import ModelSpec


class BartLike(Family):
    """The base of the families that use BART's names. They differ in their norms and positions."""

    config_keys: ClassVar = {
        "vocab_size": ConfigKey("vocab_size", 50265),
        "hidden_size": ConfigKey("d_model", 1024),
        "ffn_size": ConfigKey("encoder_ffn_dim", 4096),
        "heads": ConfigKey("encoder_attention_heads", 16),
        "encoder_layers": ConfigKey("encoder_layers", 12),
        "decoder_layers": ConfigKey("decoder_layers", 12),
        "max_positions": ConfigKey("max_position_embeddings", 1024),
        "activation": ConfigKey("activation_function", "gelu"),
        "scale_embeddings": ConfigKey("scale_embedding", False),
        "dropout": ConfigKey("dropout", 0.1),
        "attention_dropout": ConfigKey("attention_dropout", 0.0),
        "ffn_dropout": ConfigKey("activation_dropout", 0.0),
    }
    equal_keys: ClassVar = {
        "decoder_ffn_dim": "encoder_ffn_dim",
        "decoder_attention_heads": "encoder_attention_heads",
    }

    tensor_prefix = "model."
    weight_renames: ClassVar = [
        (r"embedding\.positions", "embed_positions.weight"),
        (r"embedding\.norm", "layernorm_embedding"),
        (r"^(\w+)\.norm", r"\1.layer_norm"),
        (r"feed_forward\.norm", "final_layer_norm"),
        (r"attention\.norm", "attention_layer_norm"),
        (r"feed_forward\.up", "fc1"),
        (r"feed_forward\.down", "fc2"),
        (r"self_attention", "self_attn"),
        (r"cross_attention", "encoder_attn"),
        (r"\.qkv", ".{q,k,v}_proj"),
        (r"\.kv", ".{k,v}_proj"),
        (r"\.query", ".q_proj"),
        (r"\.output", ".out_proj"),
    ]
    source_embedding_names: ClassVar = [
        "encoder.embed_tokens.weight",
        "shared.weight",
        "decoder.embed_tokens.weight",
    ]
    target_embedding_names: ClassVar = [
        "decoder.embed_tokens.weight",
        "shared.weight",
        "encoder.embed_tokens.weight",
    ]
    # mindseq computes sinusoidal positions, so it does not read the stored ones.
    ignored_tensors = r"(en|de)coder\.(version|embed_positions\.weight)"

    def write_config(self, spec: ModelSpec) -> Settings:
        return {
            **super().write_config(spec),
            # CTranslate2 reads these two keys.
            "normalize_before": spec.norm_position == "pre",
            "normalize_embedding": spec.embedding_norm,
            # The default in transformers is a fixed id, which may not be this model's end token.
            "forced_eos_token_id": None,
        }

    def shared_embedding_names(self, is_tied: bool) -> list[str]:
        return ["shared.weight"] if is_tied else self.target_embedding_names

    def extra_tensors(
        self, spec: ModelSpec, weights: Mapping[str, np.ndarray]
    ) -> dict[str, ExtraTensor]:
        """BART, Marian and Pegasus always store an output bias. It is 0 if the model has none."""

        def output_bias() -> np.ndarray:
            return weights.get("output_bias", np.zeros(spec.vocab_size, np.float32))

        return {OUTPUT_BIAS_TENSOR: ExtraTensor((1, spec.vocab_size), output_bias)}


class Bart(BartLike):
    """BART has layer norms after each block and after the embedding, and learned positions."""

    model_type = "bart"
    architecture = "BartForConditionalGeneration"

    preset: ClassVar = {
        **CLASSIC_LAYERS,
        "norm_position": "post",
        "norm_epsilon": 1e-5,
        "embedding_norm": True,
        "positions": "learned",
    }
    ignored_tensors = r"(en|de)coder\.version"

    def weight_layout(self, weight_name: str) -> WeightLayout:
        """BART stores position 0 in row 2 of its position embeddings."""
        layout = super().weight_layout(weight_name)
        return layout._replace(unused_rows=2) if weight_name.endswith("positions") else layout
