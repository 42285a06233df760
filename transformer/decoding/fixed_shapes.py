"""The few shapes that decoding keeps to where each new one costs a compile. No MindSpore."""

from __future__ import annotations

from typing import Any, NamedTuple

from transformer.utils.errors import UserError

_SHORTEST_LENGTH = 32


def fixed_length(length: int) -> int:
    """The next of 32, 64, 128..."""
    return max(_SHORTEST_LENGTH, 1 << (length - 1).bit_length())


class FixedShapes(NamedTuple):
    """Source and cache share one length. What is left empty follows from the request."""

    batches: tuple[int, ...] = ()
    lengths: tuple[int, ...] = ()
    beam: int = 0

    @classmethod
    def read(cls, stored: dict[str, Any]) -> FixedShapes:
        return cls(tuple(stored["batches"]), tuple(stored["lengths"]), int(stored["beam"]))

    def rows(self, sentences: int, batch_size: int) -> int:
        return _next_of(self.batches, sentences, "batch") if self.batches else batch_size

    def length(self, tokens: int) -> int:
        return _next_of(self.lengths, tokens, "length") if self.lengths else fixed_length(tokens)

    def width(self, beam: int) -> int:
        return _next_of((self.beam,), beam, "beam") if self.beam else beam

    def positions(self, has_encoder: bool) -> int:
        """The most that always fit. A prompt is padded on the left, and its output follows that."""
        *shorter, longest = self.lengths
        return longest if has_encoder else min(shorter[-1], longest - shorter[-1])


def _next_of(sizes: tuple[int, ...], needed: int, what: str) -> int:
    if needed > sizes[-1]:
        raise UserError(
            f"this export's largest {what} is {sizes[-1]}, and {needed} is asked for. Lower that, "
            "or export again with other sizes."
        )
    return next(size for size in sizes if size >= needed)
