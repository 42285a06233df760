"""Finding the characters of a text that do not come back from a tokenizer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from transformer.text.tokenizers.base import Tokenizer
from transformer.text.tokenizers.modelzoo import ModelZooTokenizer


class LostCharacter(NamedTuple):
    character: str
    occurrences: int
    becomes: str | None  # None for the unknown token, and "" if the character is dropped


def count_characters(texts: Sequence[str]) -> Counter[str]:
    """Count with NumPy, which is many times faster than a Counter over the text."""
    code_points = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), "<u4")
    counts = np.bincount(code_points)
    (present,) = np.nonzero(counts)
    return Counter(dict(zip(map(chr, present.tolist()), counts[present].tolist())))


def find_lost_characters(tokenizer: Tokenizer, counts: Counter[str]) -> list[LostCharacter]:
    """Return those of the counted characters that are lost, the most frequent first."""
    if not tokenizer.has_text:
        return []
    # A piece list may hold a character only inside whole words.
    in_pieces = (
        set("".join(tokenizer.pieces)) if isinstance(tokenizer, ModelZooTokenizer) else set()
    )
    lost = []
    for character, count in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        expected = tokenizer.normalise(character)  # folding that the user asked for is no loss
        if character == " " or expected in in_pieces:
            continue
        # White space survives only inside a text, and a combining mark may survive only alone.
        alone, inside = (_round_trip(tokenizer, text) for text in (character, f"x{character}x"))
        if expected in (alone or "") or expected in (inside or ""):
            continue
        is_space = alone == "" and inside == "x x"
        lost.append(LostCharacter(character, count, " " if is_space else alone))
    return lost


def _round_trip(tokenizer: Tokenizer, text: str) -> str | None:
    """Return None if the text needs the unknown token."""
    ids = tokenizer.encode(text)
    return None if tokenizer.unk_id in ids else tokenizer.decode(ids)
