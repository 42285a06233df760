"""The adapter for Llama: its config keys and weight names."""

from __future__ import annotations

from typing import ClassVar

from transformer.convert.huggingface.families.base import ConfigKey, Family
from transformer.convert.huggingface.json_files import Settings
from transformer.model.spec import ModelSpec


class Llama(Family):
    """Llama has no encoder. It has RMS norms, rotary positions and gated feed-forward blocks."""

    model_type = "llama"
    architecture = "LlamaForCausalLM"
    has_encoder = False
    allows_grouped_heads = True

    preset: ClassVar = {
        "encoder_layers": 0,
        "norm": "rms",
        "norm_position": "pre",
        "embedding_norm": False,
        "positions": "rotary",
        "gated_ffn": True,
        "attention_bias": False,
        "ffn_bias": False,
        "output_bias": False,
        "scale_embeddings": False,
        "scale_attention": True,
        "scale_output": False,
    }
    config_keys: ClassVar = {
        "vocab_size": ConfigKey("vocab_size", 32000),
        "hidden_size": ConfigKey("hidden_size", 4096),
        "ffn_size": ConfigKey("intermediate_size", 11008),
        "heads": ConfigKey("num_attention_heads", 32),
        "kv_heads": ConfigKey("num_key_value_heads", None),
        "decoder_layers": ConfigKey("num_hidden_layers", 32),
        "max_positions": ConfigKey("max_position_embeddings", 2048),
        "activation": ConfigKey("hidden_act", "silu"),
        "norm_epsilon": ConfigKey("rms_norm_eps", 1e-6),
        "attention_dropout": ConfigKey("attention_dropout", 0.0),
        "rotary_base": ConfigKey("rope_theta", 10000.0),
    }
    required_values: ClassVar = {"rope_scaling": None, "rope_parameters": None}

    tensor_prefix = "model."
    weight_renames: ClassVar = [
        (r"^decoder\.", ""),
        (r"self_attention\.norm", "input_layernorm"),
        (r"feed_forward\.norm", "post_attention_layernorm"),
        (r"self_attention\.qkv", "self_attn.{q,k,v}_proj"),
        (r"self_attention\.output", "self_attn.o_proj"),
        (r"feed_forward\.(?:gated_)?(up|gate|down)", r"mlp.\1_proj"),
    ]
    source_embedding_names: ClassVar = ["embed_tokens.weight"]
    target_embedding_names: ClassVar = ["embed_tokens.weight"]
    ignored_tensors = r".*rotary_emb\.inv_freq"

    def read_config(self, config: Settings) -> Settings:
        fields = {**super().read_config(config), "dropout": 0.0}
        if head_size := config.get("head_dim"):
            fields["attention_size"] = head_size * fields["heads"]
        return fields

    def write_config(self, spec: ModelSpec) -> Settings:
        return {**super().write_config(spec), "head_dim": spec.head_size}
