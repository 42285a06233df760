"""A model's two tokenizers, and their files."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from transformer.config import registry
from transformer.config.sections import tokenizers  # noqa: F401 (which enters ours in the registry)
from transformer.text.tokenizers.base import Tokenizer
from transformer.text.tokenizers.huggingface import (
    ChosenHubTokenizer,
    HubTokenizer,
    MarianTokenizer,
)
from transformer.text.tokenizers.modelzoo import ModelZooTokenizer
from transformer.text.tokenizers.sentence_piece import SentencePiece
from transformer.utils.errors import UserError
from transformer.utils.files import write_bytes

SIDES = ("source", "target")

_KINDS: dict[str, Any] = {
    kind.kind: kind
    for kind in (
        SentencePiece,
        HubTokenizer,
        ChosenHubTokenizer,
        MarianTokenizer,
        ModelZooTokenizer,
    )
}
_SPECIAL_IDS = ("pad_id", "unk_id", "bos_id", "eos_id")


class Tokenizers(NamedTuple):
    source: Tokenizer
    target: Tokenizer

    @property
    def is_joint(self) -> bool:
        return self.source.serialized == self.target.serialized

    def with_prefix(self, prefix: str | None) -> Tokenizers:
        """None leaves the source's prefix as it is."""
        return self if prefix is None else self._replace(source=self.source.with_prefix(prefix))

    def describe(self) -> dict[str, Any]:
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
        return {self._file_name(side): one.serialized for side, one in zip(SIDES, self)}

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
        """A description that lacks a key raises KeyError."""
        source, target = (description[side] for side in SIDES)
        loaded = _load(folder, target, read)
        return cls(loaded if source == target else _load(folder, source, read), loaded)

    def _file_name(self, side: str) -> str:
        prefix = "source_" if side == "source" and not self.is_joint else ""
        return f"{prefix}tokenizer{getattr(self, side).suffix}"


def _load(folder: Path, entry: dict[str, Any], read: Callable[[Path], bytes]) -> Tokenizer:
    path = folder / Path(entry["file"]).name
    try:
        kind = _KINDS.get(entry["kind"]) or registry.load_builder(
            registry.find("tokenizer", entry["kind"])
        )
    except ValueError:
        raise UserError(
            f"the tokenizer in {folder} is of the kind {entry['kind']!r}, which is not registered. "
            "Install the package that offers it, or name its file under plugins in a --config."
        ) from None
    try:
        tokenizer: Tokenizer = kind(read(path), **entry.get("options", {}))
    except UserError:
        raise
    except (OSError, ValueError) as error:
        raise UserError(
            f"the tokenizer {path} is missing or damaged. Restore it from a copy."
        ) from error
    return tokenizer
