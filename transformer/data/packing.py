"""Pack several sentence pairs into each row, so that fixed-shape batches need little padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

Row = list[int]  # the indices of the pairs that share a row

_LOOKAHEAD = 1024  # the number of pairs that are searched to fill the rest of a row


class Batch(NamedTuple):
    """The inputs of the training cells. Each is an int32 array of shape [rows, length].

    A mask holds segment numbers: 0 marks padding, and 1, 2, 3... mark the pairs in that row.
    """

    source_eos_ids: np.ndarray
    source_eos_mask: np.ndarray
    target_sos_ids: np.ndarray
    target_sos_mask: np.ndarray
    target_eos_ids: np.ndarray
    target_eos_mask: np.ndarray


def round_up(value: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `value`."""
    return -(-value // multiple) * multiple


def pack(source_lengths: np.ndarray, target_lengths: np.ndarray, row_length: int) -> list[Row]:
    """Distribute all pairs over rows of `row_length` tokens, and return the rows.

    Each row is first filled with pairs in the given order, so that neither short nor long pairs are
    preferred. When there is space for only about one more pair, the pair that best fills this space
    is added.
    """
    lengths = np.stack([source_lengths, target_lengths]).astype(np.int32)  # [2, pairs]
    if lengths.max(initial=0) > row_length:
        raise ValueError(
            f"a sentence of {lengths.max()} tokens exceeds the row length of {row_length}"
        )
    mean_length = float(lengths.max(axis=0).mean()) if lengths.size else 0.0
    already_packed = row_length + 1  # replaces the lengths of a pair once it is in a row
    rows: list[Row] = []
    for first in range(lengths.shape[1]):
        row: Row = []
        free_tokens = np.full(2, row_length, np.int32)  # for the source and the target
        while lengths[0, first] != already_packed or row:
            candidates = lengths[:, first : first + _LOOKAHEAD]
            fits = (candidates[0] <= free_tokens[0]) & (candidates[1] <= free_tokens[1])
            is_nearly_full = bool(row) and free_tokens.min() < 1.5 * mean_length
            # Choose the first pair that fits or, to end the row, the largest pair that fits.
            scores = fits * (candidates[0] + 2 * candidates[1]) if is_nearly_full else fits
            choice = int(scores.argmax())
            if not fits[choice]:
                break
            row.append(first + choice)
            free_tokens -= candidates[:, choice]
            candidates[:, choice] = already_packed
        if row:
            rows.append(row)
    return rows


def packed_lengths(
    source_lengths: np.ndarray, target_lengths: np.ndarray, is_decoder_only: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return how many positions each pair needs in a source row and in a target row.

    A decoder-only model joins source and target, and the last token of the pair is not an input.
    """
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
    """Return the batch of `shape` that holds the pairs in `rows`.

    `sources[pair]` and `targets[pair]` are token ids, including the end token.

    For a decoder-only model, source and target are joined. The source replaces the start token, and
    `target_eos_mask` excludes the source from the loss. The exception is each negative id of a
    source. It stands for the token `~id` in an earlier turn of the assistant.
    """
    batch = Batch(*np.zeros((6, *shape), np.int32))
    for row_index, row in enumerate(rows):
        source_start = target_start = 0
        for segment, pair in enumerate(row, start=1):
            source, target = sources[pair], targets[pair]
            prompt = source if is_decoder_only else [bos_id]
            if not is_decoder_only:
                span = row_index, slice(source_start, source_start + len(source))
                batch.source_eos_ids[span] = source
                batch.source_eos_mask[span] = segment
                source_start += len(source)
            first_label = target_start + len(prompt) - 1
            end = first_label + len(target)
            batch.target_sos_ids[row_index, target_start : first_label + 1] = prompt
            batch.target_sos_ids[row_index, first_label + 1 : end] = target[:-1]
            batch.target_sos_mask[row_index, target_start:end] = segment
            batch.target_eos_ids[row_index, first_label:end] = target
            batch.target_eos_mask[row_index, first_label:end] = segment
            target_start = end
    row_indices, columns = np.nonzero(batch.target_sos_ids < 0)
    ids = batch.target_sos_ids[row_indices, columns] = ~batch.target_sos_ids[row_indices, columns]
    # A token is the label of the position before it. The first token of a pair is never marked.
    batch.target_eos_ids[row_indices, columns - 1] = ids
    batch.target_eos_mask[row_indices, columns - 1] = batch.target_sos_mask[row_indices, columns]
    return batch
