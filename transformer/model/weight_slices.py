"""The slice of each weight that one rank holds. This module does not import MindSpore.

Tensor parallelism first cuts a weight along the axis that the weight table names. Sharding then
gives each data parallel rank an equal number of the remaining rows. Rows that do not divide evenly
are padded with zeros, and their gradients are zero.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from transformer.model.weight_table import WeightInfo
from transformer.runtime.rank_layout import RankLayout
from transformer.utils.tensor_files import RowReader, row_reader

_VALUES_PER_READ = 2**22  # Columns are cut from this many values at a time.


@dataclass(frozen=True)
class WeightSlice:
    """Some rows of a tensor, optionally cut to some columns, followed by rows of zeros."""

    whole_shape: tuple[int, ...]
    row_ranges: tuple[tuple[int, int], ...]  # the start and the stop of each run of rows
    padding: int = 0  # the number of rows of zeros
    columns: tuple[int, int] | None = None  # the start and the stop, or None for all columns
    # Several ranks may hold the same slice. Only the first counts it in norms, and saves it.
    is_first_copy: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        rows = sum(stop - start for start, stop in self.row_ranges) + self.padding
        if self.columns is None:
            return (rows, *self.whole_shape[1:])
        return rows, self.columns[1] - self.columns[0]

    def take(self, whole: np.ndarray) -> np.ndarray:
        """Return this slice of an array."""
        return self.read(lambda start, stop: whole[start:stop])

    def take_from(self, tensors: Mapping[str, np.ndarray], name: str) -> np.ndarray:
        """Return this slice of a tensor. From a file, only the rows of the slice are read."""
        return self.read(row_reader(tensors, name))

    def read(self, read_rows: RowReader) -> np.ndarray:
        """Return this slice of the tensor whose rows `read_rows` gives."""
        values = np.zeros(self.shape, read_rows(0, 0).dtype)
        step = max(_VALUES_PER_READ // int(np.prod(self.whole_shape[1:])), 1)
        for offset, start, stop in self._runs():
            for first in range(start, stop, step):
                rows = read_rows(first, min(first + step, stop))
                place = offset + first - start
                values[place : place + len(rows)] = rows[..., self._column_index]
        return values

    def put(self, values: np.ndarray, whole: np.ndarray) -> None:
        """Copy `values`, which have the shape of this slice, to their place in `whole`."""
        for offset, start, stop in self._runs():
            whole[start:stop][..., self._column_index] = values[offset : offset + stop - start]

    def shard(self, index: int, count: int) -> WeightSlice:
        """Divide the rows of this slice into `count` equal shards, and return one of them."""
        rows = -(-self.shape[0] // count)
        first, last = index * rows, (index + 1) * rows
        ranges = [
            (start + max(first - offset, 0), min(start + last - offset, stop))
            for offset, start, stop in self._runs()
        ]
        kept = tuple((start, stop) for start, stop in ranges if start < stop)
        padding = rows - sum(stop - start for start, stop in kept)
        return replace(self, row_ranges=kept, padding=padding)

    @property
    def _column_index(self) -> slice:
        return slice(*self.columns) if self.columns else slice(None)

    def _runs(self) -> Iterator[tuple[int, int, int]]:
        """Yield the place of each run of rows in this slice, and its start and stop."""
        offset = 0
        for start, stop in self.row_ranges:
            yield offset, start, stop
            offset += stop - start


def tensor_slice(info: WeightInfo, layout: RankLayout) -> WeightSlice:
    """Return the part of a weight that this rank computes with. Sharding does not change it."""
    is_cut = layout.tensor > 1 and info.shard_axis is not None
    is_first_copy = layout.data_rank == 0 and (is_cut or layout.tensor_rank == 0)
    whole = WeightSlice(info.shape, ((0, info.shape[0]),), is_first_copy=is_first_copy)
    if not is_cut:
        return whole
    if info.shard_axis == 1:
        width = info.shape[1] // layout.tensor
        first = layout.tensor_rank * width
        return replace(whole, columns=(first, first + width))
    if not info.blocks:  # Only a vocabulary may need padding.
        return whole.shard(layout.tensor_rank, layout.tensor)
    ranges = []
    for start, rows in zip(itertools.accumulate(info.blocks, initial=0), info.blocks):
        share = rows // layout.tensor
        first = start + layout.tensor_rank * share
        ranges.append((first, first + share))
    return replace(whole, row_ranges=tuple(ranges))


def is_sharded(info: WeightInfo, layout: RankLayout, is_frozen: bool = False) -> bool:
    """Return whether the data parallel ranks keep different rows of a weight.

    Norms, biases and adapters are too small to be worth their collectives. A frozen weight has no
    optimizer state, so only full sharding divides it.
    """
    return info.is_matmul_weight and (layout.is_fully_sharded if is_frozen else layout.is_sharded)


def kept_slice(info: WeightInfo, layout: RankLayout, is_frozen: bool = False) -> WeightSlice:
    """Return the part of a weight that this rank keeps, and that its optimizer updates."""
    cut = tensor_slice(info, layout)
    if not is_sharded(info, layout, is_frozen):
        return cut
    return replace(cut.shard(layout.data_rank, layout.data_ranks), is_first_copy=True)
