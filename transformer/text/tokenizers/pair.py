"""The source and target tokenizers of a model, and how they are saved and loaded."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from transformer.config import registry
from transformer.config.sections import tokenizers  # noqa: F401 (registers the built-in kinds)
from transformer.text.language_codes import match_language
from transformer.text.tokenizers.base import Tokenizer
from transformer.text.tokenizers.huggingface import (
    ChosenHubTokenizer,
    HubTokenizer,
    MarianTokenizer,
)
from transformer.text.tokenizers.m2m100 import M2M100Tokenizer
from transformer.text.tokenizers.modelzoo import ModelZooTokenizer
from transformer.text.tokenizers.sentence_piece import SentencePiece
from transformer.utils.errors import UserError
from transformer.utils.files import write_bytes

SIDES = ("source", "target")

_CLASS_BY_KIND: dict[str, Any] = {
    tokenizer_class.kind: tokenizer_class
    for tokenizer_class in (
        SentencePiece,
        HubTokenizer,
        ChosenHubTokenizer,
        MarianTokenizer,
        M2M100Tokenizer,
        ModelZooTokenizer,
    )
}
_SPECIAL_IDS = ("pad_id", "unk_id", "bos_id", "eos_id")


class Tokenizers(NamedTuple):
    """The source tokenizer and the target tokenizer of a model, which may be the same."""

    source: Tokenizer
    target: Tokenizer

    @property
    def is_joint(self) -> bool:
        """Return whether the source and the target share one vocabulary."""
        return self.source.serialized == self.target.serialized

    def with_prefix(self, prefix: str | None) -> Tokenizers:
        """Return the tokenizers with a new source prefix. None keeps the current prefix."""
        return self if prefix is None else self._replace(source=self.source.with_prefix(prefix))

    def with_languages(self, source: str | None, target: str | None) -> Tokenizers:
        """Return the tokenizers for other languages. None keeps the current language.

        A tokenizer without language ids is not changed.
        """
        changed = list(self)
        for index, (side, tokenizer, language) in enumerate(zip(SIDES, self, (source, target))):
            if language is not None and tokenizer.language_ids:
                code = match_language(language, tokenizer.language_ids, f"the {side} language")
                changed[index] = tokenizer.with_language(code)
        return Tokenizers(*changed)

    def describe(self) -> dict[str, Any]:
        """Return the JSON description that `load` needs in addition to the files."""
        return {
            side: {
                "kind": tokenizer.kind,
                "file": self._file_name(side),
                **{name: getattr(tokenizer, name) for name in _SPECIAL_IDS},
                "options": tokenizer.options(),
            }
            for side, tokenizer in zip(SIDES, self)
        }

    def files(self) -> dict[str, bytes]:
        """Return the content of each tokenizer file, by file name."""
        return {self._file_name(side): tokenizer.serialized for side, tokenizer in zip(SIDES, self)}

    def save(self, folder: Path) -> None:
        for name, content in self.files().items():
            write_bytes(folder / name, content)

    @classmethod
    def load(
        cls,
        folder: Path,
        description: dict[str, Any],
        read: Callable[[Path], bytes] = Path.read_bytes,
    ) -> Tokenizers:
        """Load the tokenizers from `folder`. Raise a KeyError if `description` lacks a key."""
        source_entry, target_entry = (description[side] for side in SIDES)
        target_tokenizer = _load_tokenizer(folder, target_entry, read)
        if source_entry == target_entry:
            return cls(target_tokenizer, target_tokenizer)
        return cls(_load_tokenizer(folder, source_entry, read), target_tokenizer)

    def _file_name(self, side: str) -> str:
        prefix = "source_" if side == "source" and not self.is_joint else ""
        return f"{prefix}tokenizer{getattr(self, side).suffix}"


def _load_tokenizer(
    folder: Path, entry: dict[str, Any], read: Callable[[Path], bytes]
) -> Tokenizer:
    path = folder / Path(entry["file"]).name
    try:
        tokenizer_class = _CLASS_BY_KIND.get(entry["kind"]) or registry.load_builder(
            registry.find("tokenizer", entry["kind"])
        )
    except ValueError:
        raise UserError(
            f"the tokenizer in {folder} is of the kind {entry['kind']!r}, which is not registered. "
            "Install the package that provides this kind, or pass a --config that lists the "
            "tokenizer's Python file under plugins."
        ) from None
    try:
        tokenizer: Tokenizer = tokenizer_class(read(path), **entry.get("options", {}))
    except UserError:
        raise
    except (OSError, ValueError) as error:
        raise UserError(
            f"the tokenizer {path} is missing or damaged. Restore it from a copy."
        ) from error
    return tokenizer
