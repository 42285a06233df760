"""Loading models so that another process can load the same ones again.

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
from transformer.decoding.engines.base import Engine
from transformer.model.saved_model import ModelCard, StoredModel
from transformer.translation.open_engine import open_engine, shared_card
from transformer.utils.errors import UserError
from transformer.utils.tensor_files import LazyTensors

_is_forked_from_mindspore = False


def _note_fork() -> None:
    global _is_forked_from_mindspore
    _is_forked_from_mindspore = "mindspore" in sys.modules


os.register_at_fork(after_in_child=_note_fork)


class ModelReference(NamedTuple):
    path: Path  # absolute, because another process may have another working directory
    source_prefix: str
    fingerprint: str


class LoadArguments(NamedTuple):
    models: tuple[ModelReference, ...]
    device: str
    precision: str


class LoadedModels(NamedTuple):
    engine: Engine
    card: ModelCard
    arguments: LoadArguments


class _Fingerprinter:
    """Takes a checksum of each weight as the engine reads it, so that no file is read twice."""

    def __init__(self, stored: StoredModel) -> None:
        self._stored, self._path = stored, stored.folder.absolute()
        self._checksums: dict[str, int] = {}
        self.model = dataclasses.replace(stored, read_weights=self._read_weights)

    def reference(self) -> ModelReference:
        """Call this after the engine has read the weights."""
        card = self._stored.card
        tokenizers = {name: zlib.crc32(data) for name, data in card.tokenizers.files().items()}
        # An export has no weights to read. Its description holds the checksums of its graphs.
        graphs = self._stored.description if self._stored.is_export else None
        content = json.dumps([card.describe(), tokenizers, graphs, self._checksums], sort_keys=True)
        fingerprint = hashlib.sha256(content.encode()).hexdigest()
        return ModelReference(self._path, card.tokenizers.source.prefix, fingerprint)

    def _read_weights(self) -> Mapping[str, np.ndarray]:
        weights = self._stored.read_weights()
        checksums = self._checksums

        def read(name: str) -> np.ndarray:
            weight = weights[name]
            checksums[name] = zlib.crc32(weight.ravel(order="K").data)  # "K" avoids a copy
            return weight

        return LazyTensors(weights, read)


def load_models(
    models: Sequence[StoredModel], device: str, precision: str, is_forked: bool = False
) -> LoadedModels:
    card = shared_card(models)
    fingerprinters = [_Fingerprinter(stored) for stored in models]
    engine = open_engine([member.model for member in fingerprinters], device, precision, is_forked)
    references = tuple(member.reference() for member in fingerprinters)
    return LoadedModels(engine, card, LoadArguments(references, device, precision))


# A process pool sends its arguments again with every task, and a worker should load them once.
@functools.lru_cache(maxsize=1)
def reload_models(arguments: LoadArguments) -> LoadedModels:
    """Load the models that `load_models` loaded, and refuse them if they have changed."""
    try:
        models = [open_any_model(path).with_prefix(prefix) for path, prefix, _ in arguments.models]
    except UserError as error:
        raise UserError(
            f"a Translator from another process cannot open its model again: {error}"
        ) from error
    loaded = load_models(models, arguments.device, arguments.precision, _is_forked_from_mindspore)
    for expected, found in zip(arguments.models, loaded.arguments.models):
        if found.fingerprint != expected.fingerprint:
            raise UserError(
                f"{expected.path} has changed since this Translator was loaded, so another process "
                "cannot open the same model. Load it again, from a copy if a run is replacing it."
            )
    return loaded
