"""Model folders and export folders: finding, describing, reading and writing. No MindSpore."""

from __future__ import annotations

import base64
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from transformer.config.data import BleuTokenizer
from transformer.config.decoding import DecodingConfig
from transformer.config.loading import RUN_INDEX
from transformer.errors import UserError
from transformer.files import PREVIOUS, check_format_version, read_versioned_json, write_json
from transformer.model.spec import ModelSpec
from transformer.model.weights import LazyWeights, TensorFile, check_shapes, write_tensors
from transformer.text.tokenizers import SIDES, Tokenizers

FORMAT_VERSION = 1
MODEL_INDEX = "model.json"
EXPORT_INDEX = "export.json"
_WEIGHTS = "model.safetensors"
_DESCRIPTION_KEY = "mindseq"  # in the metadata of a model that is one file, beside its tokenizers


@dataclass(frozen=True)
class ModelCard:
    """Everything about a model but its weights."""

    spec: ModelSpec
    tokenizers: Tokenizers
    decoding: DecodingConfig
    target_language: str | None
    tags: tuple[str, ...] = ()  # that stood before the sources in training
    bleu_tokenizer: BleuTokenizer | None = None  # in place of the language's
    strips_text: bool = False  # whether training removed the white space around each sentence

    def save(self, index: Path, **details: Any) -> None:
        """Write the tokenizers, then the description `index`, which makes its folder valid."""
        self.tokenizers.save(index.parent)
        write_json(index, self.describe(**details))

    def check_tag(self, tag: str | None) -> None:
        if tag and tag not in self.tags:
            known = f"Its tags are: {', '.join(self.tags)}" if self.tags else "It has none"
            raise UserError(f"the model was not trained with the tag {tag[:100]!r}. {known}.")

    def describe(self, **details: Any) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "model": self.spec.model_dump(),
            "tokenizers": self.tokenizers.describe(),
            "decoding": self.decoding.model_dump(),
            "target_language": self.target_language,
            "tags": list(self.tags),
            "bleu_tokenizer": self.bleu_tokenizer,
            "strips_text": self.strips_text,
            **details,
        }


@dataclass(frozen=True)
class StoredModel:
    folder: Path
    card: ModelCard
    description: dict[str, Any]
    is_export: bool
    # Checks names and shapes, and reads nothing more until a weight is asked for.
    read_weights: Callable[[], Mapping[str, np.ndarray]]

    def with_prefix(self, prefix: str | None) -> StoredModel:
        card = replace(self.card, tokenizers=self.card.tokenizers.with_prefix(prefix))
        return replace(self, card=card)


def open_model(location: str | os.PathLike[str]) -> StoredModel:
    """Open a model folder or file, an export folder, or the best model of a run folder."""
    folder = Path(os.path.expanduser(location))
    if folder.suffix == ".safetensors" and folder.is_file():
        return _open_file(folder)
    if (folder / RUN_INDEX).is_file():
        if not (folder / "model" / MODEL_INDEX).is_file():
            raise UserError(
                f"the run {folder} has no model yet: it gets one at its first validation. "
                "Run its training command again."
            )
        folder = folder / "model"
    if not (folder / EXPORT_INDEX).exists() and (folder / PREVIOUS / EXPORT_INDEX).exists():
        folder /= PREVIOUS  # an export was killed as it replaced this one
    index = next(filter(Path.is_file, (folder / MODEL_INDEX, folder / EXPORT_INDEX)), None)
    if index is None:
        problem = (
            f"holds no {MODEL_INDEX}, {EXPORT_INDEX} or config.json"
            if folder.exists()
            else "does not exist"
        )
        raise UserError(
            f"{folder} is not a model: it {problem}. Name a model, run or export folder, or "
            "train one first."
        )
    description = read_versioned_json(index, FORMAT_VERSION)
    return _described(folder, index, description, folder / _WEIGHTS, Path.read_bytes)


def _open_file(path: Path) -> StoredModel:
    metadata = TensorFile(path).metadata
    try:
        description = json.loads(metadata[_DESCRIPTION_KEY])
        version = int(description["format_version"])
    except (KeyError, TypeError, ValueError):
        raise UserError(
            f"{path} holds weights, but not a whole model. Name its folder, or make a model of a "
            "run's checkpoints with `mindseq average`."
        ) from None
    check_format_version(path, version, FORMAT_VERSION)
    return _described(
        path, path, description, path, lambda file: base64.b64decode(metadata[file.name])
    )


def _described(
    folder: Path,
    index: Path,
    description: dict[str, Any],
    weights: Path,
    read: Callable[[Path], bytes],
) -> StoredModel:
    try:
        spec = ModelSpec.model_validate(description["model"])
        decoding = DecodingConfig.model_validate(description["decoding"])
        tokenizers = Tokenizers.load(folder, description["tokenizers"], read)
    except UserError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        summary = " ".join(str(error).split("For further")[0].split())
        raise UserError(f"{index} is damaged ({summary}). Restore it from a copy.") from error
    sizes = (spec.source_vocab_size or spec.vocab_size, spec.vocab_size)
    for side, tokenizer, size in zip(SIDES, tokenizers, sizes):
        if tokenizer.vocab_size != size:
            raise UserError(
                f"the {side} tokenizer in {folder} has {tokenizer.vocab_size} pieces, but the "
                f"model has {size}. Restore the tokenizer that it was trained with."
            )
    tags = tuple(description.get("tags", ()))
    language, bleu_tokenizer = map(description.get, ("target_language", "bleu_tokenizer"))
    strips_text = description.get("strips_text", False)
    card = ModelCard(spec, tokenizers, decoding, language, tags, bleu_tokenizer, strips_text)

    def read_weights() -> LazyWeights:
        file = TensorFile(weights)
        check_shapes(folder, file.shapes, spec.weight_shapes(), "Restore the folder from a copy.")
        return LazyWeights(file.shapes, file.read)

    return StoredModel(folder, card, description, index.name == EXPORT_INDEX, read_weights)


def save_model(
    folder: Path, card: ModelCard, weights: Mapping[str, np.ndarray], **details: Any
) -> None:
    write_tensors(folder / _WEIGHTS, card.spec.weight_shapes(), weights)
    card.save(folder / MODEL_INDEX, **details)


def save_model_file(
    path: Path, card: ModelCard, weights: Mapping[str, np.ndarray], **details: Any
) -> None:
    metadata = {
        name: base64.b64encode(one).decode() for name, one in card.tokenizers.files().items()
    }
    metadata[_DESCRIPTION_KEY] = json.dumps(card.describe(**details))
    write_tensors(path, card.spec.weight_shapes(), weights, metadata)
