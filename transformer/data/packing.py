"""Several pairs a row, so that one shape holds a corpus with almost no padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

Row = list[int]  # the indices of the pairs that share a row

_LOOKAHEAD = 1024  # pairs among which a gap is filled


class Batch(NamedTuple):
    """The inputs of the training cells, each int32 [rows, length].

    A mask holds segment numbers: 0 is padding, and 1, 2, 3... are the pairs of that row.
    """

    source_eos_ids: np.ndarray
    source_eos_mask: np.ndarray
    target_sos_ids: np.ndarray
    target_sos_mask: np.ndarray
    target_eos_ids: np.ndarray
    target_eos_mask: np.ndarray


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def pack(source_lengths: np.ndarray, target_lengths: np.ndarray, row_length: int) -> list[Row]:
    """Fill row after row with pairs, taken in the given order, until none is left.

    A row starts with the next pairs as they come, so it is a fair sample of lengths. Once there
    is room for about one more, it takes the pair that fills it best.
    """
    lengths = np.stack([source_lengths, target_lengths]).astype(np.int32)  # [2, pairs]
    if lengths.max(initial=0) > row_length:
        raise ValueError(f"a sentence of {lengths.max()} tokens exceeds a row of {row_length}")
    typical = float(lengths.max(axis=0).mean()) if lengths.size else 0.0
    too_long = row_length + 1  # marks a pair that has its row
    rows: list[Row] = []
    for first in range(lengths.shape[1]):
        row: Row = []
        room = np.full(2, row_length, np.int32)
        while lengths[0, first] != too_long or row:
            ahead = lengths[:, first : first + _LOOKAHEAD]
            fits = (ahead[0] <= room[0]) & (ahead[1] <= room[1])
            is_last = bool(row) and room.min() < 1.5 * typical
            choice = int((fits * (ahead[0] + 2 * ahead[1]) if is_last else fits).argmax())
            if not fits[choice]:
                break
            row.append(first + choice)
            room -= ahead[:, choice]
            ahead[:, choice] = too_long
        if row:
            rows.append(row)
    return rows


def packed_lengths(
    source_lengths: np.ndarray, target_lengths: np.ndarray, is_decoder_only: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The room that pairs take on each side of a row. A joined one's last token is no input."""
    if is_decoder_only:
        source_lengths = target_lengths = source_lengths + target_lengths - 1
    return source_lengths, target_lengths


def build_batch(
    rows: Sequence[Row],
    sources: Any,
    targets: Any,
    shape: tuple[int, int],
    bos_id: int,
    is_decoder_only: bool = False,
) -> Batch:
    """Lay `rows` out in arrays of `shape`. Sources and targets are ids with their end token.

    For a model with no encoder, pairs are joined: the source stands where the start token would,
    and `target_eos_mask` leaves it out of the loss.
    """
    batch = Batch(*np.zeros((6, *shape), np.int32))
    for index, row in enumerate(rows):
        source_start = target_start = 0
        for segment, pair in enumerate(row, start=1):
            source, target = sources[pair], targets[pair]
            lead = source if is_decoder_only else [bos_id]
            if not is_decoder_only:
                span = index, slice(source_start, source_start + len(source))
                batch.source_eos_ids[span], batch.source_eos_mask[span] = source, segment
                source_start += len(source)
            first_label = target_start + len(lead) - 1
            end = first_label + len(target)
            batch.target_sos_ids[index, target_start : first_label + 1] = lead
            batch.target_sos_ids[index, first_label + 1 : end] = target[:-1]
            batch.target_sos_mask[index, target_start:end] = segment
            batch.target_eos_ids[index, first_label:end] = target
            batch.target_eos_mask[index, first_label:end] = segment
            target_start = end
    return batch
