"""The adapters for mT5 and UMT5. Most of their config keys and weight names are in `t5.py`."""

from __future__ import annotations

import json
from typing import Any, ClassVar

from transformer.convert.huggingface.families.base import ConfigKey
from transformer.convert.huggingface.families.t5 import T5
from transformer.convert.huggingface.json_files import Settings
from transformer.convert.huggingface.language_tokenizers import precompiled_character_map
from transformer.convert.huggingface.tokenizer_files import TokenizerFolder
from transformer.text.tokenizers.huggingface import open_tokenizer_json
from transformer.utils.extras import import_extra


class _MultilingualT5(T5):
    """The base of mT5 and UMT5, whose configs have other defaults than T5's."""

    config_keys: ClassVar = {
        **T5.config_keys,
        "vocab_size": ConfigKey("vocab_size", 250112),
        "ffn_size": ConfigKey("d_ff", 1024),
        "heads": ConfigKey("num_heads", 6),
        "encoder_layers": ConfigKey("num_layers", 8),
    }

    def read_config(self, config: Settings) -> Settings:
        return super().read_config({"feed_forward_proj": "gated-gelu", **config})


class MT5(_MultilingualT5):
    """mT5 is T5, except that it never scales the decoder's output."""

    model_type = "mt5"
    architecture = "MT5ForConditionalGeneration"

    preset: ClassVar = {**T5.preset, "scale_output": False}

    def read_config(self, config: Settings) -> Settings:
        return {**super().read_config(config), "scale_output": False, "family": self.model_type}

    def read_tokenizer_json(self, folder: TokenizerFolder) -> bytes:
        serialized = folder.read_tokenizer_json()
        if not str(folder.config.get("tokenizer_class", "T5")).startswith(("T5", "MT5")):
            return serialized
        return str(_with_t5_steps(open_tokenizer_json(serialized)).to_str()).encode()

    def convert_older_tokenizer(self, folder: TokenizerFolder) -> Any:
        return _with_t5_steps(super().convert_older_tokenizer(folder))


class UMT5(_MultilingualT5):
    """UMT5 is T5 with a relative position bias in every layer."""

    model_type = "umt5"
    architecture = "UMT5ForConditionalGeneration"

    preset: ClassVar = {**T5.preset, "positions": "relative_per_layer"}
    weight_renames: ClassVar = [("relative_bias", "relative_attention_bias"), *T5.weight_renames]

    def read_tokenizer_json(self, folder: TokenizerFolder) -> bytes:
        """transformers uses UMT5's tokenizer.json without changing it."""
        return folder.read_tokenizer_json()


def _with_t5_steps(backend: Any) -> Any:
    """Give a tokenizer the steps of T5Tokenizer in transformers.

    That class writes an unknown character as <unk>, although mT5's vocabulary has byte pieces.
    """
    library = import_extra("tokenizers", "hub", "a Hugging Face tokenizer")
    character_map = precompiled_character_map(backend)
    content = json.loads(backend.to_str())
    content["model"]["byte_fallback"] = False
    content["normalizer"] = None
    backend = open_tokenizer_json(json.dumps(content).encode())
    if character_map:
        backend.normalizer = library.normalizers.Precompiled(character_map)
    pre_tokenizers = library.pre_tokenizers
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )
    backend.decoder = library.decoders.Metaspace()
    return backend
