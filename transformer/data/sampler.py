"""Choose the order of the training data, and divide each update among the ranks.

The order depends only on the seed, so a run needs only its position in the data to resume.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from transformer.config.schema import TrainingConfig
from transformer.data.packing import Row, pack, round_up

WINDOW = 16384  # the number of pairs that are packed together
_PAIRS_COUNTED = 100_000  # `count_rows` packs this many pairs, and estimates the rest


class Cursor(NamedTuple):
    """A position in the training data: an epoch, a window in it, and a row in that window.

    A window is a group of pairs that are packed into rows together.
    """

    epoch: int = 0
    window: int = 0
    row: int = 0


@dataclass(frozen=True)
class UpdateLayout:
    """Describes how the rows of one update are divided among ranks and micro-batches."""

    rows: int
    ranks: int
    micro_batches: int
    rows_per_batch: int

    @classmethod
    def plan(cls, rows: int, ranks: int, max_rows_per_batch: int) -> UpdateLayout:
        """Return the layout with the fewest micro-batches that `max_rows_per_batch` allows."""
        per_rank = round_up(rows, ranks) // ranks
        micro_batches = round_up(per_rank, max_rows_per_batch) // max_rows_per_batch
        return cls(rows, ranks, micro_batches, round_up(per_rank, micro_batches) // micro_batches)

    @classmethod
    def for_training(
        cls, training: TrainingConfig, row_length: int, ranks: int, max_rows: int | None = None
    ) -> UpdateLayout:
        """Return the layout for a run's token budgets. `max_rows` also limits a micro-batch."""
        rows = max(1, training.tokens_per_update // row_length)
        rows_per_batch = max(1, training.tokens_per_batch // row_length)
        return cls.plan(rows, ranks, min(rows_per_batch, max_rows or rows_per_batch))

    def share(self, rows: list[Row], rank: int) -> list[list[Row]]:
        """Return the rows of each micro-batch of `rank`.

        Rows are assigned round-robin. The training cells rely on this to compute the index of a row
        in the whole update, which seeds the dropout of that row.
        """
        stride = self.micro_batches * self.ranks
        return [rows[step * self.ranks + rank :: stride] for step in range(self.micro_batches)]


class RowSampler:
    """Shuffles the pairs for each epoch, and packs them into rows one window at a time.

    A window is a group of `WINDOW` pairs. `mix` gives the size and weight of each corpus, in the
    order of the token store. An epoch draws size times weight pairs from each corpus, and continues
    where the previous epoch stopped.
    """

    def __init__(
        self,
        source_lengths: np.ndarray,
        target_lengths: np.ndarray,
        row_length: int,
        seed: int,
        mix: Sequence[tuple[int, float]] = (),
    ) -> None:
        self._source_lengths = source_lengths
        self._target_lengths = target_lengths
        self._row_length = row_length
        self._seed = seed
        mix = mix or [(len(source_lengths), 1.0)]
        self._sizes = [size for size, _ in mix]
        # An epoch draws this many pairs from each corpus, and at least one if there is any.
        self.draws = [max(round(size * weight), min(size, 1)) for size, weight in mix]
        self._windows_per_epoch = round_up(sum(self.draws), WINDOW) // WINDOW
        # These cache the latest epoch with its order, and the latest window with its rows.
        self._order: tuple[int, np.ndarray] | None = None
        self._packed: tuple[tuple[int, int], list[Row]] | None = None

    def take(
        self, cursor: Cursor, count: int, max_epochs: int | None = None
    ) -> tuple[list[Row], Cursor]:
        """Return the next `count` rows, and the cursor after them.

        Fewer rows are returned at the end of the last epoch.
        """
        taken: list[Row] = []
        epoch, window, row = cursor
        while len(taken) < count and (max_epochs is None or epoch < max_epochs):
            rows = self._window_rows(epoch, window)
            next_rows = rows[row : row + count - len(taken)]
            taken += next_rows
            row += len(next_rows)
            if row >= len(rows):
                epoch, window = divmod(
                    epoch * self._windows_per_epoch + window + 1, self._windows_per_epoch
                )
                row = 0
        return taken, Cursor(epoch, window, row)

    def count_rows(self, epochs: int) -> int:
        """Return the number of rows in `epochs` epochs. For a long run it is a close estimate."""
        rows = pairs = 0
        for index in range(epochs * self._windows_per_epoch):
            packed = self._window_rows(*divmod(index, self._windows_per_epoch))
            rows += len(packed)
            pairs += sum(map(len, packed))
            if pairs >= _PAIRS_COUNTED:
                break
        return round_up(rows * epochs * sum(self.draws), pairs) // pairs

    def mean_per_epoch(self, values: np.ndarray) -> float:
        """Return the sum of `values` over an average epoch. Each pair has one value."""
        values_by_corpus = np.split(values, np.cumsum(self._sizes)[:-1])
        return sum(
            draws * float(corpus_values.mean())
            for draws, corpus_values in zip(self.draws, values_by_corpus)
            if draws
        )

    def fill_rates(self) -> list[float]:
        """Return the fraction of non-padding tokens for source and target, in the first window."""
        rows = self._window_rows(0, 0)
        pairs = [pair for row in rows for pair in row]
        sides = (self._source_lengths, self._target_lengths)
        return [int(side[pairs].sum()) / (len(rows) * self._row_length) for side in sides]

    def _window_rows(self, epoch: int, window: int) -> list[Row]:
        """Return the packed rows of one window, in random order."""
        if self._packed is None or self._packed[0] != (epoch, window):
            pairs = np.array_split(self._shuffled_pairs(epoch), self._windows_per_epoch)[window]
            rows = pack(self._source_lengths[pairs], self._target_lengths[pairs], self._row_length)
            order = self._rng(epoch, window + 1).permutation(len(rows))
            self._packed = (epoch, window), [pairs[rows[index]].tolist() for index in order]
        return self._packed[1]

    def _shuffled_pairs(self, epoch: int) -> np.ndarray:
        """Return the indices of all pairs of an epoch, in random order."""
        if self._order is None or self._order[0] != epoch:
            corpora = range(len(self._sizes))
            pairs = np.concatenate([self._draw_pairs(corpus, epoch) for corpus in corpora])
            self._rng(epoch, 0).shuffle(pairs)
            self._order = epoch, pairs
        return self._order[1]

    def _draw_pairs(self, corpus: int, epoch: int) -> np.ndarray:
        """Return the indices of the pairs that an epoch draws from one corpus."""
        size = self._sizes[corpus]
        full_passes, remainder = divmod(self.draws[corpus], size or 1)
        drawn = np.tile(np.arange(size), full_passes)
        if remainder:
            # All epochs share this order, so that every pair is drawn equally often.
            order = np.random.RandomState([self._seed, corpus]).permutation(size)
            drawn = np.append(drawn, order[(epoch * remainder + np.arange(remainder)) % size])
        return drawn + sum(self._sizes[:corpus])

    def _rng(self, epoch: int, stream: int) -> np.random.RandomState:
        # NumPy keeps the output of RandomState, unlike Generator, the same in every release.
        return np.random.RandomState([self._seed, epoch, stream])
