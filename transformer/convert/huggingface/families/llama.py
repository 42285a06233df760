"""The adapters for Llama and Mistral, and what they share with Qwen."""

from __future__ import annotations

import json
from typing import Any, ClassVar

from transformer.convert.huggingface.families.base import ConfigKey, Family
from transformer.convert.huggingface.families.rotary_settings import (
    read_rotary_fields,
    write_rotary_keys,
)
from transformer.convert.huggingface.json_files import Settings
from transformer.convert.huggingface.tokenizer_files import TokenizerFolder
from transformer.model.spec import ModelSpec
from transformer.text.tokenizers.sentence_piece import SPACE_MARK


class LlamaLike(Family):
    """A model with no encoder, and with RMS norms, rotary positions and gated feed-forward."""

    has_encoder = False
    allows_grouped_heads = True
    keeps_stored_type = True
    default_head_size: ClassVar[int | None] = None  # None means the hidden size over the heads.

    preset: ClassVar[Settings] = {
        "encoder_layers": 0,
        "norm": "rms",
        "norm_position": "pre",
        "embedding_norm": False,
        "positions": "rotary",
        "gated_ffn": True,
        "output_bias": False,
        "scale_embeddings": False,
        "scale_attention": True,
        "scale_output": False,
    }
    config_keys: ClassVar[dict[str, ConfigKey]] = {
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
    }
    required_values: ClassVar = {"quantization_config": None}

    tensor_prefix = "model."
    weight_renames: ClassVar = [
        (r"^decoder\.", ""),
        (r"self_attention\.norm", "input_layernorm"),
        (r"feed_forward\.norm", "post_attention_layernorm"),
        (r"self_attention\.qkv", "self_attn.{q,k,v}_proj"),
        (r"self_attention\.(q|k)(?:uery|ey)_norm", r"self_attn.\1_norm"),
        (r"self_attention\.output", "self_attn.o_proj"),
        (r"feed_forward\.(?:gated_)?(up|gate|down)", r"mlp.\1_proj"),
    ]
    source_embedding_names: ClassVar = ["embed_tokens.weight"]
    target_embedding_names: ClassVar = ["embed_tokens.weight"]
    ignored_tensors = r".*rotary_emb\.inv_freq"

    def read_config(self, config: Settings) -> Settings:
        fields = super().read_config(config)
        fields.update(read_rotary_fields(config, fields["max_positions"]))
        head_size = config.get("head_dim", self.default_head_size)
        if head_size and head_size * fields["heads"] != fields["hidden_size"]:
            fields["attention_size"] = head_size * fields["heads"]
        scaling = fields["rotary_scaling"]
        if scaling.get("name") == "yarn":  # Users add YaRN to a config without raising its limit.
            stretched = int(scaling["factor"] * scaling["original_positions"])
            fields["max_positions"] = max(fields["max_positions"], stretched)
        window = self.read_sliding_window(config, fields["decoder_layers"])
        if window is not None:
            # Up to this length, a sliding window sees every earlier token.
            fields.update(sliding_window=window, max_positions=min(window, fields["max_positions"]))
        return {**fields, "dropout": 0.0, "family": self.model_type}

    def read_sliding_window(self, config: Settings, layers: int) -> Any:
        """Return the size of the window, or None if every layer attends to all earlier tokens."""
        return None

    def write_config(self, spec: ModelSpec) -> Settings:
        return {
            **super().write_config(spec),
            **write_rotary_keys(spec),
            "num_key_value_heads": spec.attention_heads.kv_count,
            "head_dim": spec.head_size,
        }


class Llama(LlamaLike):
    """Llama, which includes SmolLM and TinyLlama. Its linear layers may have biases."""

    model_type = "llama"
    architecture = "LlamaForCausalLM"

    config_keys: ClassVar = {
        **LlamaLike.config_keys,
        "attention_bias": ConfigKey("attention_bias", False),
        "ffn_bias": ConfigKey("mlp_bias", False),
    }

    def read_tokenizer_json(self, folder: TokenizerFolder) -> bytes:
        """Split the text as the tokenizer's class in transformers does, whatever the file says."""
        serialized = super().read_tokenizer_json(folder)
        class_name = str(folder.config.get("tokenizer_class")).removesuffix("Fast")
        if class_name not in ("LlamaTokenizer", "GPT2Tokenizer"):
            return serialized
        content = json.loads(serialized)
        is_byte_level = "ByteLevel" in json.dumps([content["pre_tokenizer"], content["decoder"]])
        if class_name == "GPT2Tokenizer" and is_byte_level:
            content.update(_gpt2_steps(folder.config))
        elif class_name == "LlamaTokenizer" and not is_byte_level:
            content.update(_llama_steps(folder.config))
        else:
            return serialized
        return json.dumps(content, ensure_ascii=False).encode()


class Mistral(LlamaLike):
    """Mistral is Llama with no biases, and with an optional sliding window."""

    model_type = "mistral"
    architecture = "MistralForCausalLM"
    allows_sliding_window = True

    preset: ClassVar = {**LlamaLike.preset, "attention_bias": False, "ffn_bias": False}
    config_keys: ClassVar = {
        **LlamaLike.config_keys,
        "ffn_size": ConfigKey("intermediate_size", 14336),
        "kv_heads": ConfigKey("num_key_value_heads", 8),
        "max_positions": ConfigKey("max_position_embeddings", 131072),
    }

    def read_sliding_window(self, config: Settings, layers: int) -> Any:
        return config.get("sliding_window", 4096)

    def write_config(self, spec: ModelSpec) -> Settings:
        return {**super().write_config(spec), "sliding_window": spec.sliding_window}


def _gpt2_steps(tokenizer_config: Settings) -> Settings:
    """Return the steps of `GPT2Tokenizer`. The file of SmolLM also splits before each digit."""
    pre_tokenizer = {
        "type": "ByteLevel",
        "add_prefix_space": bool(tokenizer_config.get("add_prefix_space")),
        "trim_offsets": True,
        "use_regex": True,
    }
    return {"normalizer": None, "pre_tokenizer": pre_tokenizer}


def _llama_steps(tokenizer_config: Settings) -> Settings:
    """Return the steps with which `LlamaTokenizer` marks and restores the spaces."""
    decoders: list[Settings] = [
        {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    prepend_scheme = "never"
    if tokenizer_config.get("add_prefix_space") is not False:
        # A legacy tokenizer also puts a space after each special token.
        prepend_scheme = "always" if tokenizer_config.get("legacy") else "first"
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    pre_tokenizer = {
        "type": "Metaspace",
        "replacement": SPACE_MARK,
        "prepend_scheme": prepend_scheme,
        "split": False,
    }
    decoder = {"type": "Sequence", "decoders": decoders}
    return {"normalizer": None, "pre_tokenizer": pre_tokenizer, "decoder": decoder}
