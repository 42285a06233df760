"""The order of the data: a function of the seed alone, so that a cursor is all a resume needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from transformer.data.packing import Row, pack, round_up

WINDOW = 16384  # pairs that are packed together
_PAIRS_COUNTED = 100_000  # beyond these, the length of a run is extrapolated


class Cursor(NamedTuple):
    epoch: int = 0
    window: int = 0
    row: int = 0


@dataclass(frozen=True)
class UpdateLayout:
    """How the rows of one update are dealt to ranks and micro-batches."""

    rows: int
    ranks: int
    micro_batches: int
    rows_per_batch: int

    @classmethod
    def plan(cls, rows: int, ranks: int, max_rows_per_batch: int) -> UpdateLayout:
        per_rank = round_up(rows, ranks) // ranks
        micro_batches = round_up(per_rank, max_rows_per_batch) // max_rows_per_batch
        return cls(rows, ranks, micro_batches, round_up(per_rank, micro_batches) // micro_batches)

    def share(self, rows: list[Row], rank: int) -> list[list[Row]]:
        """The micro-batches of `rank`.

        Rows are dealt like cards. The training cells rely on that to work out a row's index in
        the whole update, which seeds its dropout.
        """
        hands = self.micro_batches * self.ranks
        return [rows[step * self.ranks + rank :: hands] for step in range(self.micro_batches)]


class RowSampler:
    """Shuffles the pairs anew for each epoch and packs them window by window.

    `mix` gives the size and weight of each corpus, in the order of the store. An epoch draws
    size times weight pairs from each, going on through the corpus where the last one stopped.
    """

    def __init__(
        self,
        source_lengths: np.ndarray,
        target_lengths: np.ndarray,
        row_length: int,
        seed: int,
        mix: Sequence[tuple[int, float]] = (),
    ) -> None:
        self._source_lengths, self._target_lengths = source_lengths, target_lengths
        self._row_length, self._seed = row_length, seed
        mix = mix or [(len(source_lengths), 1.0)]
        self._sizes = [size for size, _ in mix]
        self.draws = [max(round(size * weight), min(size, 1)) for size, weight in mix]
        self._windows = round_up(sum(self.draws), WINDOW) // WINDOW
        self._order: tuple[int, np.ndarray] | None = None
        self._packed: tuple[tuple[int, int], list[Row]] | None = None

    def take(
        self, cursor: Cursor, count: int, max_epochs: int | None = None
    ) -> tuple[list[Row], Cursor]:
        """The next `count` rows, fewer at the end of the last epoch, and the cursor after them."""
        taken: list[Row] = []
        epoch, window, row = cursor
        while len(taken) < count and (max_epochs is None or epoch < max_epochs):
            rows = self._rows(epoch, window)
            more = rows[row : row + count - len(taken)]
            taken += more
            row += len(more)
            if row >= len(rows):
                epoch, window = divmod(epoch * self._windows + window + 1, self._windows)
                row = 0
        return taken, Cursor(epoch, window, row)

    def count_rows(self, epochs: int) -> int:
        """The rows in `epochs` epochs: exact for a short run, a close estimate for a long one."""
        rows = pairs = 0
        for index in range(epochs * self._windows):
            packed = self._rows(*divmod(index, self._windows))
            rows += len(packed)
            pairs += sum(map(len, packed))
            if pairs >= _PAIRS_COUNTED:
                break
        return round_up(rows * epochs * sum(self.draws), pairs) // pairs

    def mean_per_epoch(self, values: np.ndarray) -> float:
        """The sum of `values`, one for each pair, over an average epoch."""
        corpora = np.split(values, np.cumsum(self._sizes)[:-1])
        return sum(draws * float(own.mean()) for draws, own in zip(self.draws, corpora) if draws)

    def fill(self) -> list[float]:
        """The share of real tokens in the first window's rows, for source and target."""
        rows = self._rows(0, 0)
        pairs = [pair for row in rows for pair in row]
        sides = (self._source_lengths, self._target_lengths)
        return [int(side[pairs].sum()) / (len(rows) * self._row_length) for side in sides]

    def _rows(self, epoch: int, window: int) -> list[Row]:
        if self._packed is None or self._packed[0] != (epoch, window):
            pairs = np.array_split(self._shuffled(epoch), self._windows)[window]
            rows = pack(self._source_lengths[pairs], self._target_lengths[pairs], self._row_length)
            order = self._rng(epoch, window + 1).permutation(len(rows))
            self._packed = (epoch, window), [pairs[rows[index]].tolist() for index in order]
        return self._packed[1]

    def _shuffled(self, epoch: int) -> np.ndarray:
        if self._order is None or self._order[0] != epoch:
            pairs = np.concatenate([self._drawn(at, epoch) for at in range(len(self._sizes))])
            self._rng(epoch, 0).shuffle(pairs)
            self._order = epoch, pairs
        return self._order[1]

    def _drawn(self, corpus: int, epoch: int) -> np.ndarray:
        size = self._sizes[corpus]
        rounds, rest = divmod(self.draws[corpus], size or 1)
        drawn = np.tile(np.arange(size), rounds)
        if rest:  # in an order that is fixed for the run, so that every pair gets its turn
            order = np.random.RandomState([self._seed, corpus]).permutation(size)
            drawn = np.append(drawn, order[(epoch * rest + np.arange(rest)) % size])
        return drawn + sum(self._sizes[:corpus])

    def _rng(self, epoch: int, stream: int) -> np.random.RandomState:
        # NumPy keeps the output of RandomState, unlike Generator, the same in every release.
        return np.random.RandomState([self._seed, epoch, stream])
