"""Download the files that mindseq reads from Hugging Face or ModelScope, into their caches."""

from __future__ import annotations

import contextlib
import functools
import sys
from pathlib import Path

from transformer.utils.errors import UserError
from transformer.utils.extras import import_extra

MODELSCOPE_PREFIX = "modelscope:"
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

    `name` may end in @revision. It is a name on ModelScope if it starts with "modelscope:", and
    otherwise a name on Hugging Face, whose client uses its cached copy if there is no network.
    """
    if name.startswith(MODELSCOPE_PREFIX):
        return _download_from_modelscope(name, patterns)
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


def _download_from_modelscope(name: str, patterns: tuple[str, ...]) -> Path:
    client = import_extra("modelscope.hub.snapshot_download", "modelscope", f"downloading {name}")
    repository, _, revision = name.removeprefix(MODELSCOPE_PREFIX).partition("@")
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Some releases print their progress.
            folder = client.snapshot_download(
                repository, revision=revision or None, allow_file_pattern=list(patterns)
            )
    except Exception as error:  # The exception types differ between releases of modelscope.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"the download of {name} from ModelScope failed ({reason}). Check the name, which has "
            "the form modelscope:OWNER/MODEL. Set MODELSCOPE_API_TOKEN to log in."
        ) from error
    return Path(folder)
