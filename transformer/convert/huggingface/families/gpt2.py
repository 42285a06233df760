"""The adapter for GPT-2: its config keys and weight names."""

from __future__ import annotations

from typing import ClassVar

from transformer.convert.huggingface.families.base import (
    CLASSIC_LAYERS,
    ConfigKey,
    Family,
    WeightLayout,
)
from transformer.convert.huggingface.json_files import Settings


class Gpt2(Family):
    """GPT-2 has no encoder. It has layer norms before each block, and learned positions."""

    model_type = "gpt2"
    architecture = "GPT2LMHeadModel"
    has_encoder = False

    preset: ClassVar = {
        **CLASSIC_LAYERS,
        "encoder_layers": 0,
        "norm_position": "pre",
        "embedding_norm": False,
        "positions": "learned",
        "output_bias": False,
        "scale_embeddings": False,
    }
    config_keys: ClassVar = {
        "vocab_size": ConfigKey("vocab_size", 50257),
        "hidden_size": ConfigKey("n_embd", 768),
        "ffn_size": ConfigKey("n_inner", None),
        "heads": ConfigKey("n_head", 12),
        "decoder_layers": ConfigKey("n_layer", 12),
        "max_positions": ConfigKey("n_positions", 1024),
        "activation": ConfigKey("activation_function", "gelu_new"),
        "norm_epsilon": ConfigKey("layer_norm_epsilon", 1e-5),
        "dropout": ConfigKey("resid_pdrop", 0.1),
        "attention_dropout": ConfigKey("attn_pdrop", 0.1),
    }
    required_values: ClassVar = {
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    }

    tensor_prefix = "transformer."
    weight_renames: ClassVar = [
        (r"^decoder\.embedding\.positions", "wpe.weight"),
        (r"^decoder\.norm", "ln_f"),
        (r"^decoder\.layers", "h"),
        (r"self_attention\.norm", "ln_1"),
        (r"feed_forward\.norm", "ln_2"),
        (r"self_attention\.qkv", "attn.c_attn"),
        (r"self_attention\.output", "attn.c_proj"),
        (r"feed_forward\.up", "mlp.c_fc"),
        (r"feed_forward\.down", "mlp.c_proj"),
    ]
    source_embedding_names: ClassVar = ["wte.weight"]
    target_embedding_names: ClassVar = ["wte.weight"]
    ignored_tensors = r"h\.\d+\.attn\.(masked_)?bias"

    def read_config(self, config: Settings) -> Settings:
        fields = super().read_config(config)
        fields["ffn_size"] = fields["ffn_size"] or 4 * fields["hidden_size"]
        return fields

    def weight_layout(self, weight_name: str) -> WeightLayout:
        """GPT-2 stores each projection as [in, out], while mindseq stores it as [out, in]."""
        layout = super().weight_layout(weight_name)
        return layout._replace(is_transposed=weight_name.endswith(".weight"))
