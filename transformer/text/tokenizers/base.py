"""What every kind of tokenizer offers."""

from __future__ import annotations

import abc
import copy
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

from transformer.utils.extras import import_extra


class Tokenizer(abc.ABC):
    """Text to ids and back. `encode` adds nothing; a *sentence* is what a model sees.

    `serialized` is the content of the tokenizer's file. With `simplify_chinese`, traditional
    characters are folded to simplified ones before anything else.
    """

    kind: ClassVar[str]  # its name in a model's description
    suffix: ClassVar[str] = ".model"  # of its file

    vocab_size: int
    pad_id: int | None = None
    unk_id: int | None = None
    bos_id: int  # the decoder's first input
    eos_id: int
    opening: Sequence[int] = ()  # ids before each sentence
    closing: Sequence[int]  # and after it
    has_text = True  # false where the "text" is only the ids themselves

    def __init__(self, serialized: bytes, simplify_chinese: bool = False, prefix: str = "") -> None:
        self.serialized, self.simplify_chinese, self.prefix = serialized, simplify_chinese, prefix
        self.normalise = normaliser(simplify_chinese)

    @classmethod
    def open(cls, location: str, options: Any, simplify_chinese: bool) -> Tokenizer:
        """The tokenizer that a config names. Raises OSError or ValueError."""
        return cls(Path(location).read_bytes(), simplify_chinese)

    def encode(self, text: str) -> list[int]:
        return self.encode_many([text])[0]

    def sentences(self, texts: Sequence[str], threads: int = 1) -> list[list[int]]:
        """With the prefix and the special ids, and never empty."""
        encoded = self.encode_many([self.prefix + text for text in texts], threads)
        for ids in encoded:  # in place: a copy of each list slows a large corpus down
            ids[:0] = self.opening
            ids += self.closing
        return [ids or [self.bos_id] for ids in encoded]

    def overhead(self, tag: str | None) -> int:
        """How many of a sentence's ids are not its text."""
        before = self.encode((self.prefix + (tag or "")).rstrip())
        return len(self.opening) + len(before) + len(self.closing)

    def keeps_nothing_of(self, text: str) -> bool:
        """Whether at most spaces are left of `text`, as when normalisation removes all of it."""
        ids, space = self.encode_many([text, " "])
        return set(ids) <= set(space) - {self.unk_id}

    def with_prefix(self, prefix: str) -> Tokenizer:
        changed = copy.copy(self)
        changed.prefix = prefix
        return changed

    def normalise_reference(self, text: str) -> str:
        """A reference in the form that `decode` gives, so that the two compare."""
        return self.normalise(text)

    def suppressed_ids(self) -> set[int | None]:
        """Ids that the search leaves out."""
        return {self.pad_id, self.bos_id, self.unk_id} - {self.eos_id}

    @abc.abstractmethod
    def encode_many(self, texts: Sequence[str], threads: int = 1) -> list[list[int]]: ...

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    def options(self) -> dict[str, Any]:
        """The keywords that rebuild this tokenizer from `serialized`."""
        prefix = {"prefix": self.prefix} if self.prefix else {}
        return {"simplify_chinese": self.simplify_chinese, **prefix}


@functools.cache
def normaliser(simplify_chinese: bool) -> Callable[[str], str]:
    if not simplify_chinese:
        return str
    convert = import_extra("opencc", "opencc", "tokenizer.simplify_chinese").OpenCC("t2s").convert

    def simplified(text: str) -> str:  # OpenCC would stop at a NUL
        return text if text.isascii() else "\0".join(map(convert, text.split("\0")))

    return simplified
