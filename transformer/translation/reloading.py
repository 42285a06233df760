"""Load models in a way that lets another process load the same models again.

An engine holds compiled graphs and native memory, which cannot be pickled. Another process gets
the models' paths instead, with fingerprints that show whether the files still hold those models.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import os
import sys
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from transformer.convert.open_model import open_any_model
from transformer.decoding.engines.base import Searcher
from transformer.model.saved_model import ModelCard, StoredModel
from transformer.text.chat.chat_format import ChatOptions
from transformer.translation.open_engine import open_searcher, shared_card
from transformer.utils.errors import UserError
from transformer.utils.tensor_files import LazyTensors

_is_forked_from_mindspore = False


def _record_fork() -> None:
    global _is_forked_from_mindspore
    _is_forked_from_mindspore = "mindspore" in sys.modules


os.register_at_fork(after_in_child=_record_fork)


class ModelReference(NamedTuple):
    """The location of a stored model, and a fingerprint of its content."""

    path: Path  # This is absolute, because another process may have another working directory.
    source_prefix: str
    fingerprint: str
    languages: tuple[str | None, str | None] = (None, None)
    chat: ChatOptions = ChatOptions()


class LoadArguments(NamedTuple):
    """Everything that another process needs to load the same models. It can be pickled."""

    models: tuple[ModelReference, ...]
    device: str
    precision: str
    cache_megabytes: int | None


class LoadedModels(NamedTuple):
    """The result of `load_models`."""

    searcher: Searcher
    card: ModelCard
    arguments: LoadArguments


class _Fingerprinter:
    """Takes a checksum of each weight as the engine reads it, so that no file is read twice."""

    def __init__(self, stored: StoredModel) -> None:
        self._stored = stored
        self._path = stored.folder.absolute()
        self._checksums: dict[str, int] = {}
        self.model = dataclasses.replace(stored, read_weights=self._read_weights)

    def reference(self) -> ModelReference:
        """Return the model's location and fingerprint. Call this after the weights are read."""
        card = self._stored.card
        tokenizers = {name: zlib.crc32(data) for name, data in card.tokenizers.files().items()}
        # An export has no weights to read. Its description holds the checksums of its graphs.
        graphs = self._stored.description if self._stored.is_export else None
        content = json.dumps([card.describe(), tokenizers, graphs, self._checksums], sort_keys=True)
        fingerprint = hashlib.sha256(content.encode()).hexdigest()
        languages = card.usable_languages(card.source_language, card.target_language)
        prefix = card.tokenizers.source.prefix
        return ModelReference(self._path, prefix, fingerprint, languages, card.chat.as_options())

    def _read_weights(self) -> Mapping[str, np.ndarray]:
        weights = self._stored.read_weights()
        checksums = self._checksums

        def read(name: str) -> np.ndarray:
            weight = weights[name]
            checksums[name] = zlib.crc32(weight.ravel(order="K").data)  # "K" avoids a copy
            return weight

        return LazyTensors(weights, read)


def load_models(
    models: Sequence[StoredModel],
    device: str,
    precision: str,
    cache_megabytes: int | None,
    is_forked: bool = False,
) -> LoadedModels:
    """Load the models, and record the arguments with which `reload_models` can load them."""
    card = shared_card(models)
    fingerprinters = [_Fingerprinter(stored) for stored in models]
    tracked_models = [fingerprinter.model for fingerprinter in fingerprinters]
    searcher = open_searcher(tracked_models, device, precision, is_forked)
    if cache_megabytes is not None:
        searcher.limit_cache(cache_megabytes)
    references = tuple(fingerprinter.reference() for fingerprinter in fingerprinters)
    return LoadedModels(
        searcher, card, LoadArguments(references, device, precision, cache_megabytes)
    )


# A process pool sends its arguments again with every task, and a worker should load them once.
@functools.lru_cache(maxsize=1)
def reload_models(arguments: LoadArguments) -> LoadedModels:
    """Load the models that `arguments` names. Raise a UserError if their files have changed."""
    try:
        models = [
            open_any_model(model.path)
            .with_prefix(model.source_prefix)
            .with_chat(model.chat)
            .with_languages(*model.languages)
            for model in arguments.models
        ]
    except UserError as error:
        raise UserError(
            f"a Translator from another process cannot open its model again: {error}"
        ) from error
    loaded = load_models(
        models,
        arguments.device,
        arguments.precision,
        arguments.cache_megabytes,
        _is_forked_from_mindspore,
    )
    for expected, actual in zip(arguments.models, loaded.arguments.models):
        if actual.fingerprint != expected.fingerprint:
            raise UserError(
                f"{expected.path} has changed since this Translator was loaded, so another process "
                "cannot open the same model. Call Translator.load again. If a training run keeps "
                "replacing the model, load a copy of it."
            )
    return loaded
