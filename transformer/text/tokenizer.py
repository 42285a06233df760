"""What every kind of tokenizer offers."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from transformer.extras import import_extra


class Tokenizer(abc.ABC):
    """Text to ids and back. `encode` adds no special ids.

    `serialized` is the content of the tokenizer's file. With `simplify_chinese`, traditional
    characters are folded to simplified ones before anything else.
    """

    kind: ClassVar[str]  # its name in a model's description
    suffix: ClassVar[str]  # of its file

    vocab_size: int
    pad_id: int | None
    unk_id: int | None
    bos_id: int
    eos_id: int

    def __init__(self, serialized: bytes, simplify_chinese: bool = False) -> None:
        self.serialized, self.simplify_chinese = serialized, simplify_chinese
        self.normalise = normaliser(simplify_chinese)

    def encode(self, text: str) -> list[int]:
        return self.encode_many([text])[0]

    @abc.abstractmethod
    def encode_many(self, texts: Sequence[str], threads: int = 1) -> list[list[int]]: ...

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    def options(self) -> dict[str, Any]:
        """The keywords that rebuild this tokenizer from `serialized`."""
        return {"simplify_chinese": self.simplify_chinese}


@functools.cache
def normaliser(simplify_chinese: bool) -> Callable[[str], str]:
    if not simplify_chinese:
        return str
    convert = import_extra("opencc", "opencc", "tokenizer.simplify_chinese").OpenCC("t2s").convert

    def simplified(text: str) -> str:  # OpenCC would stop at a NUL
        return text if text.isascii() else "\0".join(map(convert, text.split("\0")))

    return simplified
