"""The adapter for T5 and Flan-T5: their config keys, weight names and tokenizer."""

from __future__ import annotations

import json
from typing import Any, ClassVar

from transformer.convert.huggingface.families.base import ConfigKey, Family, activation_name
from transformer.convert.huggingface.json_files import Settings
from transformer.convert.huggingface.sentence_piece_to_json import from_sentence_piece
from transformer.convert.huggingface.tokenizer_files import TokenizerFolder
from transformer.model.spec import ModelSpec
from transformer.text.tokenizers.huggingface import open_tokenizer_json
from transformer.text.tokenizers.sentence_piece import SentencePiece


class T5(Family):
    """T5 has RMS norms before each block, relative position biases, and no other biases."""

    model_type = "t5"
    architecture = "T5ForConditionalGeneration"

    preset: ClassVar = {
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
    }
    config_keys: ClassVar = {
        "vocab_size": ConfigKey("vocab_size", 32128),
        "hidden_size": ConfigKey("d_model", 512),
        "ffn_size": ConfigKey("d_ff", 2048),
        "heads": ConfigKey("num_heads", 8),
        "encoder_layers": ConfigKey("num_layers", 6),
        "max_positions": ConfigKey("n_positions", 512),
        "relative_buckets": ConfigKey("relative_attention_num_buckets", 32),
        "relative_distance": ConfigKey("relative_attention_max_distance", 128),
        "norm_epsilon": ConfigKey("layer_norm_epsilon", 1e-6),
        "dropout": ConfigKey("dropout_rate", 0.1),
    }

    weight_renames: ClassVar = [
        (r"relative_bias", "block.0.layer.0.SelfAttention.relative_attention_bias"),
        (r"^(\w+)\.norm", r"\1.final_layer_norm"),
        (r"^encoder\.layers\.(\d+)\.feed_forward", r"encoder.block.\1.layer.1.DenseReluDense"),
        (r"layers\.(\d+)\.feed_forward", r"block.\1.layer.2.DenseReluDense"),
        (r"layers\.(\d+)\.self_attention", r"block.\1.layer.0.SelfAttention"),
        (r"layers\.(\d+)\.cross_attention", r"block.\1.layer.1.EncDecAttention"),
        (r"\w+\.norm\.", "layer_norm."),
        (r"\.qkv", ".{q,k,v}"),
        (r"\.kv", ".{k,v}"),
        (r"\.query", ".q"),
        (r"\.output", ".o"),
        (r"\.up", ".wi"),
        (r"\.gated_up", ".wi_1"),
        (r"\.gate", ".wi_0"),
        (r"\.down", ".wo"),
    ]
    source_embedding_names: ClassVar = [
        "shared.weight",
        "encoder.embed_tokens.weight",
        "decoder.embed_tokens.weight",
    ]
    target_embedding_names: ClassVar = [
        "shared.weight",
        "decoder.embed_tokens.weight",
        "encoder.embed_tokens.weight",
    ]
    ignored_tensors = (
        r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight"
    )

    def read_config(self, config: Settings) -> Settings:
        fields = super().read_config(config)
        feed_forward = str(config.get("feed_forward_proj", "relu"))  # such as "gated-gelu"
        activation = (
            "gelu_new" if feed_forward == "gated-gelu" else feed_forward.removeprefix("gated-")
        )
        attention_size = config.get("d_kv", 64) * fields["heads"]
        is_tied = config.get("tie_word_embeddings", True)
        return {
            **fields,
            "decoder_layers": config.get("num_decoder_layers") or fields["encoder_layers"],
            "attention_size": None if attention_size == fields["hidden_size"] else attention_size,
            "activation": config.get("dense_act_fn", activation),
            "gated_ffn": feed_forward.startswith("gated-"),
            "scale_output": config.get("scale_decoder_outputs", is_tied),
            "attention_dropout": fields["dropout"],
            "ffn_dropout": fields["dropout"],
            "wide_outputs": True,
        }

    def write_config(self, spec: ModelSpec) -> Settings:
        activation = activation_name(spec)
        if not spec.gated_ffn:
            feed_forward = activation
        elif activation == "gelu_new":
            feed_forward = "gated-gelu"
        else:
            feed_forward = f"gated-{activation}"
        return {
            **super().write_config(spec),
            "feed_forward_proj": feed_forward,
            "d_kv": spec.head_size,
            "num_decoder_layers": spec.decoder_layers,
            "dense_act_fn": activation,
        }

    def ties_word_embeddings(self, spec: ModelSpec) -> bool:
        """In T5, `tie_word_embeddings` also says whether the decoder's output is scaled."""
        return spec.scale_output

    def shared_embedding_names(self, is_tied: bool) -> list[str]:
        """T5's encoder and decoder share `shared.weight` even if the output is not tied."""
        return ["shared.weight"]

    def read_tokenizer_json(self, folder: TokenizerFolder) -> bytes:
        """Make the tokenizer split at white space first, as transformers does for every T5.

        Without this step, Flan-T5's tokenizer.json would keep a space at the end of a text.
        """
        serialized = folder.read_tokenizer_json()
        content = json.loads(serialized)
        pre_tokenizer = content.get("pre_tokenizer") or {}
        if pre_tokenizer.get("type") != "Metaspace":
            return serialized
        steps = [{"type": "WhitespaceSplit"}, pre_tokenizer]
        content["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
        return json.dumps(content, ensure_ascii=False).encode()

    def convert_older_tokenizer(self, folder: TokenizerFolder) -> Any:
        """Convert spiece.model, and add the sentinel tokens such as `<extra_id_0>`."""
        model_file = folder.path / "spiece.model"
        if not model_file.exists():
            return super().convert_older_tokenizer(folder)
        sentence_piece = SentencePiece(model_file.read_bytes())
        backend = open_tokenizer_json(from_sentence_piece(sentence_piece, add_start_token=False))
        sentinel_numbers = reversed(range(folder.config.get("extra_ids", 100)))
        backend.add_special_tokens([f"<extra_id_{number}>" for number in sentinel_numbers])
        return backend
