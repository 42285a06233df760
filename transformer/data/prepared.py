"""A folder of prepared data, as training reads it."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from transformer.config.sections.data import ROW_ALIGNMENT, DataConfig
from transformer.data.checksums import DamagedDataError, file_checksums, verify_files
from transformer.data.corpus import Example, open_split
from transformer.data.packing import packed_lengths, round_up
from transformer.data.sampler import RowSampler
from transformer.data.token_store import TokenStore, fingerprint_of
from transformer.text.lines import is_blank
from transformer.text.tokenizers.pair import SIDES, Tokenizers
from transformer.utils.errors import UserError
from transformer.utils.files import read_versioned_json

FORMAT_VERSION = 1
INDEX = "data.json"
REPORT = "report.json"
JOINED_KEY = "whether model.encoder_layers is 0"

_SENTENCES_PER_ROW = 4  # of mean length; with fewer, rows cannot be filled well


class PreparedData:
    def __init__(self, folder: Path, index: dict[str, Any]) -> None:
        self.folder = folder
        with _explaining_damage(folder):
            has_checksums = "checksums" in index
            if has_checksums:
                verify_files(folder, index["checksums"])
            self.tokenizers = Tokenizers.load(folder, index["tokenizers"])
            self.sources, self.targets = (TokenStore(folder, side, has_checksums) for side in SIDES)
            self.held_out: dict[str, list[Example]] = {
                split: [tuple(pair) for pair in index["held_out"][split]]
                for split in ("valid", "test")
            }
            self.recipe: dict[str, Any] = index["recipe"]
            self.is_decoder_only = bool(self.recipe.get(JOINED_KEY))
            self.fingerprint: str = index["fingerprint"]
            self._mix = [(size, weight) for size, weight in index["mix"]]
            if not len(self.sources) == len(self.targets) == sum(size for size, _ in self._mix):
                raise ValueError("its sides differ in length")
            if not has_checksums:
                self._verify_without_checksums()

    @classmethod
    def open(cls, folder: Path) -> PreparedData:
        return cls(folder, read_index(folder))

    @functools.cached_property
    def row_length(self) -> int:
        sides = self.packed_lengths()
        longest = max(int(side.max()) for side in sides)
        roomy = max(int(side.mean() * _SENTENCES_PER_ROW) for side in sides)
        fitting = round_up(max(longest, min(roomy, 128)), ROW_ALIGNMENT)
        return int(self.recipe["data.row_length"] or fitting)

    def packed_lengths(self) -> tuple[np.ndarray, np.ndarray]:
        return packed_lengths(self.sources.lengths, self.targets.lengths, self.is_decoder_only)

    def sampler(self, seed: int) -> RowSampler:
        return RowSampler(*self.packed_lengths(), self.row_length, seed, self._mix)

    def validation_examples(self, data: DataConfig) -> list[Example]:
        return self.held_out["valid"] or named_validation_examples(data, self.tokenizers)

    def report(self) -> dict[str, Any]:
        with _explaining_damage(self.folder):
            return dict(json.loads((self.folder / REPORT).read_bytes()))

    def _verify_without_checksums(self) -> None:
        """The fingerprint needs all ids, so a large store gets only a check of a sample."""
        stores = (self.sources, self.targets)
        if all(store.is_small for store in stores):
            if fingerprint_of(stores) != self.fingerprint:
                raise ValueError("its ids or lengths do not match their fingerprint")
            return
        for store, tokenizer in zip(stores, self.tokenizers):
            if tokenizer.closing:
                store.check_end_tokens(tokenizer.closing[-1])


def index_checksums(folder: Path, tokenizers: Tokenizers) -> dict[str, int]:
    """Return the checksums that the index holds. Those of the ids are in files of their own."""
    names = [f"{side}.{suffix}" for side in SIDES for suffix in ("lengths", "checksums")]
    return file_checksums(folder, [*names, *tokenizers.files()])


def named_validation_examples(data: DataConfig, tokenizers: Tokenizers | None) -> list[Example]:
    return [
        example
        for reader in open_split(data, "valid", tokenizers)
        for example in reader.examples(warn=lambda _: None)  # `prepare` has warned
        if not any(map(is_blank, example[:2]))
    ]


def read_index(folder: Path) -> dict[str, Any]:
    index = read_versioned_json(folder / INDEX, FORMAT_VERSION)
    with _explaining_damage(folder):
        if not (isinstance(index["inputs"], dict) and index["recipe"]["data.train"]):
            raise ValueError("it does not say what it was made from")
    return index


@contextmanager
def _explaining_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError) as error:
        if isinstance(error, UserError) and (
            "damaged" not in str(error) or isinstance(error, DamagedDataError)
        ):
            raise
        raise DamagedDataError.of(folder, error) from error
