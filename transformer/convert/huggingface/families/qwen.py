"""The adapters for Qwen2 and Qwen3."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from transformer.convert.huggingface.families.base import ConfigKey
from transformer.convert.huggingface.families.llama import LlamaLike
from transformer.convert.huggingface.json_files import Settings
from transformer.convert.huggingface.tokenizer_files import TokenizerFolder
from transformer.model.saved_model import ModelCard
from transformer.model.spec import ModelSpec
from transformer.text.tokenizers.huggingface import HubTokenizer
from transformer.utils.extras import import_extra

logger = logging.getLogger(__name__)

# Qwen's tokenizer merges bytes only inside a match of this pattern.
_WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class _Qwen(LlamaLike):
    """The config keys and the tokenizer that Qwen2 and Qwen3 share."""

    allows_sliding_window = True

    config_keys: ClassVar[dict[str, ConfigKey]] = {
        **LlamaLike.config_keys,
        "vocab_size": ConfigKey("vocab_size", 151936),
        "ffn_size": ConfigKey("intermediate_size", 22016),
        "kv_heads": ConfigKey("num_key_value_heads", 32),
        "max_positions": ConfigKey("max_position_embeddings", 32768),
    }

    def read_sliding_window(self, config: Settings, layers: int) -> Any:
        if config.get("layer_types"):
            has_sliding_layer = "sliding_attention" in config["layer_types"]
        else:
            has_sliding_layer = config.get("max_window_layers", 28) < layers
        is_used = config.get("use_sliding_window") and has_sliding_layer
        return config.get("sliding_window", 4096) if is_used else None

    def write_config(self, spec: ModelSpec) -> Settings:
        keys = super().write_config(spec)
        if spec.sliding_window:
            keys.update(
                use_sliding_window=True, sliding_window=spec.sliding_window, max_window_layers=0
            )
        return keys

    def convert_older_tokenizer(self, folder: TokenizerFolder) -> Any:
        library = import_extra("tokenizers", "hub", "a tokenizer")
        splitters = library.pre_tokenizers
        backend = folder.convert_byte_level_bpe()
        backend.normalizer = library.normalizers.NFC()
        backend.pre_tokenizer = splitters.Sequence(
            [
                splitters.Split(library.Regex(_WORD_PATTERN), "isolated"),
                splitters.ByteLevel(bool(folder.config.get("add_prefix_space")), use_regex=False),
            ]
        )
        return backend


class Qwen2(_Qwen):
    """Qwen2 and Qwen2.5 have biases on the queries, keys and values, and nowhere else."""

    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"

    preset: ClassVar = {
        **LlamaLike.preset,
        "qkv_bias": True,
        "attention_bias": False,
        "ffn_bias": False,
    }

    def warn_about_export(self, card: ModelCard, weights: Mapping[str, np.ndarray]) -> None:
        if card.tokenizers.source.kind != HubTokenizer.kind:
            logger.warning(
                "AutoTokenizer treats the tokenizer of every Qwen2 model as Qwen's own, which "
                "gives wrong ids for this model. In transformers, load the tokenizer with "
                "PreTrainedTokenizerFast."
            )


class Qwen3(_Qwen):
    """Qwen3 normalizes each head's query and key."""

    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"
    default_head_size = 128

    preset: ClassVar = {**LlamaLike.preset, "qk_norm": True, "ffn_bias": False}
    config_keys: ClassVar = {
        **_Qwen.config_keys,
        "attention_bias": ConfigKey("attention_bias", False),
    }
