"""The few input shapes that decoding uses on devices that compile a graph for each new shape.

This module does not import MindSpore.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from transformer.utils.errors import UserError

_SHORTEST_LENGTH = 32


def fixed_length(length: int) -> int:
    """Round `length` up to a power of two that is at least 32."""
    return max(_SHORTEST_LENGTH, 1 << (length - 1).bit_length())


class FixedShapes(NamedTuple):
    """The batch sizes, lengths and beam to which the inputs of a graph are padded.

    The sources and the KV cache are padded to the same length. If a field is empty or 0, that size
    is chosen from the request.
    """

    batches: tuple[int, ...] = ()
    lengths: tuple[int, ...] = ()
    beam: int = 0

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> FixedShapes:
        return cls(tuple(stored["batches"]), tuple(stored["lengths"]), int(stored["beam"]))

    def padded_rows(self, sentences: int, batch_size: int) -> int:
        return _round_up_to(self.batches, sentences, "batch") if self.batches else batch_size

    def padded_length(self, tokens: int) -> int:
        if not self.lengths:
            return fixed_length(tokens)
        return _round_up_to(self.lengths, tokens, "length")

    def padded_beam(self, beam: int) -> int:
        return _round_up_to((self.beam,), beam, "beam") if self.beam else beam

    def positions(self, has_encoder: bool) -> int:
        """Return the largest number of positions that always fits into these lengths.

        A decoder-only model has fewer, because its output follows a prompt that is already padded.
        """
        *shorter, longest = self.lengths
        return longest if has_encoder else min(shorter[-1], longest - shorter[-1])


def _round_up_to(sizes: tuple[int, ...], needed: int, axis_name: str) -> int:
    """Return the smallest of the ascending `sizes` that is at least `needed`."""
    if needed > sizes[-1]:
        raise UserError(
            f"this export's largest {axis_name} is {sizes[-1]}, but the request needs {needed}. "
            f"Use a smaller {axis_name}, or export the model again with larger sizes."
        )
    return next(size for size in sizes if size >= needed)
