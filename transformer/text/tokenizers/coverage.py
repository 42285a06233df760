"""Find the characters that a tokenizer loses when a text is encoded and then decoded."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from transformer.text.tokenizers.base import Tokenizer
from transformer.text.tokenizers.modelzoo import ModelZooTokenizer


class LostCharacter(NamedTuple):
    """A character that the tokenizer loses, how often it occurs, and what it is decoded as."""

    character: str
    occurrences: int
    becomes: str | None  # None means the unknown token, and "" means that it is dropped.


def count_characters(texts: Sequence[str]) -> Counter[str]:
    """Count the characters with NumPy, which is many times faster than a Counter."""
    code_points = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), "<u4")
    counts = np.bincount(code_points)
    (present,) = np.nonzero(counts)
    return Counter(dict(zip(map(chr, present.tolist()), counts[present].tolist())))


def find_lost_characters(tokenizer: Tokenizer, counts: Counter[str]) -> list[LostCharacter]:
    """Return the characters in `counts` that the tokenizer loses, the most frequent first."""
    if not tokenizer.has_text:
        return []
    # In a ModelZoo vocabulary, a character may occur only inside longer pieces. It is not lost.
    in_pieces = (
        set("".join(tokenizer.pieces)) if isinstance(tokenizer, ModelZooTokenizer) else set()
    )
    lost = []
    for character, count in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        # The conversion to simplified Chinese is not a loss, because the user asked for it.
        expected = tokenizer.normalise(character)
        if character == " " or expected in in_pieces:
            continue
        # Test both positions: white space is kept only inside a text, and a combining mark may be
        # kept only when it stands alone.
        alone, inside = (_round_trip(tokenizer, text) for text in (character, f"x{character}x"))
        if expected in (alone or "") or expected in (inside or ""):
            continue
        is_space = alone == "" and inside == "x x"
        lost.append(LostCharacter(character, count, " " if is_space else alone))
    return lost


def _round_trip(tokenizer: Tokenizer, text: str) -> str | None:
    """Encode and then decode `text`. Return None if the text needs the unknown token."""
    ids = tokenizer.encode(text)
    return None if tokenizer.unk_id in ids else tokenizer.decode(ids)
