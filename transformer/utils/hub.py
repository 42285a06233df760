"""Download the model files that mindseq reads from the Hugging Face Hub, into the Hub's cache."""

from __future__ import annotations

import functools
from pathlib import Path

from transformer.utils.errors import UserError
from transformer.utils.extras import import_extra

SETTINGS = ("config.json", "generation_config.json", "adapter_config.json")
WEIGHTS_AND_TOKENIZER = (
    *("model.safetensors", "model.safetensors.index.json", "model-*.safetensors"),
    *("adapter_model.safetensors", "mindseq.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "spiece.model"),
    *("vocab.json", "merges.txt", "target_vocab.json", "source.spm", "target.spm"),
    *("added_tokens.json", "sentencepiece.bpe.model", "chat_template.jinja"),
)
PICKLED_WEIGHTS = (
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*.bin"),
    "adapter_model.bin",
)


@functools.cache
def download(name: str, patterns: tuple[str, ...]) -> Path:
    """Download the files of the model `name` that match `patterns`, and return their folder.

    `name` may end in @revision. Without a network, the cached copy is used.
    """
    purpose = f"there is no folder {name}, and downloading it from Hugging Face"
    hub = import_extra("huggingface_hub", "hub", purpose)
    repository, _, revision = name.partition("@")
    try:
        folder = hub.snapshot_download(
            repository, revision=revision or None, allow_patterns=list(patterns)
        )
    except Exception as error:  # The exception types differ between releases of huggingface_hub.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{name} is not a model: there is no folder with that name, and the download from "
            f"Hugging Face failed ({reason}). Check the name. Set HF_ENDPOINT to use a mirror, or "
            "HF_TOKEN to log in."
        ) from error
    return Path(folder)
