"""Turns a `PagedBatch` into the inputs of the graphs in `paged_graphs.py`.

A batch may need several calls of a graph. With fixed shapes, each call is padded to one of a few
row counts and lengths. Padding rows read and write the null block. All arrays are int32. In shapes,
R is rows and T is tokens in a row. This module does not import MindSpore.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from transformer.data.packing import round_up
from transformer.decoding.paged_batch import NULL_BLOCK, BlockCopies, PagedBatch

_ENCODER_ROWS = (1, 8, 32)
_PREFILL_ROWS = (4, 32)  # A row of a prefill holds the tokens of one block.
_DECODE_ROWS = (8, 32, 128, 256, 512)

_SHORTEST_LENGTH = 64
_LENGTH_FACTOR = 4
# These bound rows * length in one call, and so the memory for its attention.
_MAX_ENCODER_TOKENS = 2**13
_MAX_DECODER_KEYS = 2**17


class EncoderInputs(NamedTuple):
    """The inputs of `PagedEncoderGraph`."""

    ids: np.ndarray  # [R, length]
    mask: np.ndarray  # [R, length]
    blocks: np.ndarray  # [R * length / block size]: the blocks that receive the rows


class DecoderInputs(NamedTuple):
    """The inputs of `ReadBlocks` and `PagedDecoderGraph`. See also `PagedSelfAttention`."""

    old_blocks: np.ndarray  # [R]: the input of `ReadBlocks`
    ids: np.ndarray  # [R * T]
    positions: np.ndarray  # [R * T]
    new_blocks: np.ndarray  # [R]
    slot_sources: np.ndarray  # [R * block size]
    block_tables: np.ndarray  # [R, width]
    # A decoder-only model does not read these two.
    source_block_tables: np.ndarray  # [R, width]
    last_source_positions: np.ndarray  # [R * T]


class PagedInputs:
    """Lays out the batches of one model."""

    def __init__(self, block_size: int, max_positions: int, has_fixed_shapes: bool) -> None:
        self._block_size = block_size
        self._longest = round_up(max_positions, block_size)
        self._has_fixed_shapes = has_fixed_shapes

    def for_encoder(self, batch: PagedBatch) -> Iterator[EncoderInputs]:
        """Yield the inputs of each call. The longest sources come first."""
        lengths = np.diff(batch.query_starts)
        remaining = np.argsort(-lengths, kind="stable")
        while len(remaining):
            length = self._padded_length(int(lengths[remaining[0]]))
            rows = self._row_count(len(remaining), _ENCODER_ROWS, _MAX_ENCODER_TOKENS // length)
            ids, mask = np.zeros((2, rows, length), np.int32)
            blocks = np.full((rows, length // self._block_size), NULL_BLOCK, np.int32)
            for row, sequence in enumerate(remaining[:rows]):
                tokens = slice(*batch.query_starts[sequence : sequence + 2])
                ids[row, : lengths[sequence]] = batch.ids[tokens]
                mask[row, : lengths[sequence]] = 1
                first_slots = batch.slot_mapping[tokens][:: self._block_size]
                blocks[row, : len(first_slots)] = first_slots // self._block_size
            yield EncoderInputs(ids, mask, blocks.ravel())
            remaining = remaining[rows:]

    def for_prefill(self, batch: PagedBatch) -> Iterator[DecoderInputs]:
        """Yield the inputs of each call. No call reads a block that a later call writes."""
        starts_row = batch.positions % self._block_size == 0
        starts_row[batch.query_starts[:-1]] = True
        (first_tokens,) = np.nonzero(starts_row)
        blocks = batch.slot_mapping[first_tokens] // self._block_size
        return self._for_decoder(batch, first_tokens, blocks, self._block_size, _PREFILL_ROWS)

    def for_decode(self, batch: PagedBatch, copies: BlockCopies) -> Iterator[DecoderInputs]:
        """Yield the inputs of each call, in the order of the sequences.

        The destination of each copy must be a block that a token of the batch is written to.
        """
        old_blocks = batch.slot_mapping // self._block_size
        order = np.argsort(old_blocks)
        old_blocks[order[np.searchsorted(old_blocks[order], copies.destinations)]] = copies.sources
        return self._for_decoder(batch, batch.query_starts[:-1], old_blocks, 1, _DECODE_ROWS)

    def encoder_shapes(self) -> Iterator[EncoderInputs]:
        """Yield inputs that hold only padding, in every shape that `for_encoder` can give."""
        for rows, length in self._shapes(_ENCODER_ROWS, _MAX_ENCODER_TOKENS):
            ids, mask = np.zeros((2, rows, length), np.int32)
            yield EncoderInputs(ids, mask, np.zeros(ids.size // self._block_size, np.int32))

    def prefill_shapes(self, has_encoder: bool) -> Iterator[DecoderInputs]:
        """Yield inputs that hold only padding, in every shape that `for_prefill` can give."""
        return self._decoder_shapes(_PREFILL_ROWS, self._block_size, has_encoder)

    def decode_shapes(self, max_rows: int, has_encoder: bool) -> Iterator[DecoderInputs]:
        """Yield inputs that hold only padding, in every shape for up to `max_rows` sequences."""
        smaller_count = sum(rows < max_rows for rows in _DECODE_ROWS)
        return self._decoder_shapes(_DECODE_ROWS[: smaller_count + 1], 1, has_encoder)

    def _decoder_shapes(
        self, row_counts: tuple[int, ...], tokens_per_row: int, has_encoder: bool
    ) -> Iterator[DecoderInputs]:
        for rows, length in self._shapes(row_counts, _MAX_DECODER_KEYS):
            tokens = np.zeros((rows, tokens_per_row), np.int32)
            blocks = np.zeros(rows, np.int32)
            tables = np.zeros((rows, length // self._block_size), np.int32)
            source_tables = tables if has_encoder else tables[:, :1]
            yield self._decoder_inputs(
                tokens, tokens, blocks, blocks, tables, source_tables, tokens
            )

    def _shapes(self, row_counts: tuple[int, ...], max_size: int) -> list[tuple[int, int]]:
        """Return each pair of a row count and a length. Without fixed shapes, one is enough."""
        if not self._has_fixed_shapes:
            return [(row_counts[0], self._block_size)]
        lengths = {self._padded_length(length) for length in range(1, self._longest + 1)}
        return sorted(
            {
                (self._row_count(rows, row_counts, max_size // length), length)
                for rows in row_counts
                for length in lengths
            }
        )

    def _for_decoder(
        self,
        batch: PagedBatch,
        first_tokens: np.ndarray,
        old_blocks: np.ndarray,
        tokens_per_row: int,
        row_counts: tuple[int, ...],
    ) -> Iterator[DecoderInputs]:
        """Make a row of the tokens from each of `first_tokens` to the next, and yield the calls."""
        size = self._block_size
        last_tokens = np.append(first_tokens[1:], len(batch.ids)) - 1
        sequences = np.searchsorted(batch.query_starts, first_tokens, "right") - 1
        # A row that is not full repeats its last token.
        tokens = np.minimum(first_tokens[:, None] + np.arange(tokens_per_row), last_tokens[:, None])
        positions = batch.positions[tokens]  # [rows, T]
        length = self._padded_length(int(positions.max()) + 1)
        if batch.source_block_tables is None or batch.source_lengths is None:
            source_tables = last_source_positions = np.zeros((len(tokens), 1), np.int32)
        else:
            source_length = self._padded_length(int(batch.source_lengths.max()))
            if self._has_fixed_shapes:  # One length for both gives far fewer shapes.
                length = source_length = max(length, source_length)
            last_source_positions = batch.source_lengths[sequences, None] - 1
            source_tables = self._tables(
                batch.source_block_tables[sequences], last_source_positions, source_length
            )
        by_row = (
            batch.ids[tokens],
            positions,
            old_blocks,
            batch.slot_mapping[first_tokens] // size,
            self._tables(batch.block_tables[sequences], positions[:, -1:], length),
            source_tables,
            last_source_positions.repeat(tokens_per_row, 1),
        )
        start = 0
        while start < len(tokens):
            rows = self._row_count(len(tokens) - start, row_counts, _MAX_DECODER_KEYS // length)
            yield self._decoder_inputs(*(_padded(array[start:][:rows], rows) for array in by_row))
            start += rows

    def _decoder_inputs(self, *by_row: np.ndarray) -> DecoderInputs:
        ids, positions, old_blocks, new_blocks, tables, source_tables, last_positions = by_row
        size = self._block_size
        row_count, tokens_per_row = ids.shape
        rows, slots = np.arange(row_count)[:, None], np.arange(size)
        # The slots after the new tokens repeat the last of them.
        columns = np.minimum(slots - positions[:, :1] % size, tokens_per_row - 1)
        slot_sources = rows * (size + tokens_per_row) + np.where(columns < 0, slots, size + columns)
        return DecoderInputs(
            old_blocks,
            ids.ravel(),
            positions.ravel(),
            new_blocks,
            slot_sources.ravel().astype(np.int32),
            tables,
            source_tables,
            last_positions.ravel(),
        )

    def _tables(self, tables: np.ndarray, last_positions: np.ndarray, length: int) -> np.ndarray:
        """Return tables for `length` tokens, in which the last block of each row is repeated."""
        size = self._block_size
        columns = np.minimum(np.arange(length // size), last_positions // size)
        return np.take_along_axis(tables, columns, 1)

    def _padded_length(self, length: int) -> int:
        if not self._has_fixed_shapes:
            return round_up(length, self._block_size)
        padded = _SHORTEST_LENGTH
        while padded < length:
            padded *= _LENGTH_FACTOR
        return min(padded, self._longest) if length <= self._longest else padded

    def _row_count(self, remaining: int, row_counts: tuple[int, ...], limit: int) -> int:
        """Return the number of rows of the next call, including any padding."""
        allowed = [rows for rows in row_counts if rows <= limit] or [row_counts[0]]
        if not self._has_fixed_shapes:
            return min(remaining, allowed[-1])
        return next((rows for rows in allowed if rows >= remaining), allowed[-1])


def _padded(array: np.ndarray, rows: int) -> np.ndarray:
    """Add rows of zeros, which stand for the first token, position 0 and the null block."""
    padded = np.zeros((rows, *array.shape[1:]), np.int32)
    padded[: len(array)] = array
    return padded
