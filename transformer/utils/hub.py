"""Fetching the few files of a model that we read, into the hub's usual cache."""

from __future__ import annotations

import functools
from pathlib import Path

from transformer.utils.errors import UserError
from transformer.utils.extras import import_extra

SETTINGS = ("config.json", "generation_config.json")
WEIGHTS_AND_TOKENIZER = (
    *("model.safetensors", "model.safetensors.index.json", "model-*.safetensors"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "spiece.model"),
    *("vocab.json", "merges.txt", "target_vocab.json", "source.spm", "target.spm"),
    "added_tokens.json",
)


@functools.cache
def download(name: str, patterns: tuple[str, ...]) -> Path:
    """`name` may end in @revision. Without a network, the cached copy is used."""
    hub = import_extra("huggingface_hub", "hub", f"{name} is no folder, and a Hugging Face name")
    repository, _, revision = name.partition("@")
    try:
        folder = hub.snapshot_download(
            repository, revision=revision or None, allow_patterns=list(patterns)
        )
    except Exception as error:  # its errors depend on the HTTP library of its release
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{name} is not a model: it is no folder here, and Hugging Face does not give it "
            f"({reason}). Check the name; HF_ENDPOINT names a mirror, and HF_TOKEN a login."
        ) from error
    return Path(folder)
