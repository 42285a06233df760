"""This rank's batches, made ahead of the step that needs them."""

from __future__ import annotations

import collections
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from transformer.config.lengths import Units
from transformer.config.schema import Config
from transformer.data.packing import build_batch
from transformer.data.prepared import PreparedData
from transformer.data.sampler import Cursor, UpdateLayout
from transformer.runtime.device import to_device


class UpdateBatches(NamedTuple):
    micro_batches: list[Any]  # each is the six inputs of a training cell
    tokens: int  # real target tokens, over all ranks
    cursor: Cursor  # after this update; the sampler itself may be further ahead


class BatchSource:
    def __init__(
        self, config: Config, data: PreparedData, rank: int, ranks: int, most_rows: int | None
    ) -> None:
        training = config.training
        self.row_length = data.row_length
        rows_per_batch = max(1, training.tokens_per_batch // self.row_length)
        self.layout = UpdateLayout.plan(
            max(1, training.tokens_per_update // self.row_length),
            ranks,
            min(rows_per_batch, most_rows or rows_per_batch),
        )
        self._sampler = data.sampler(config.seed)
        self._data, self._rank, self._training = data, rank, training
        self._prefetch = config.runtime.prefetch

    def planned_updates(self) -> int | None:
        """The length of the run, unless only its minutes are limited."""
        limits = [self._training.max_updates]
        if self._training.max_epochs:
            rows = self._sampler.count_rows(self._training.max_epochs)
            limits.append(-(-rows // self.layout.rows))
        return min(filter(None, limits), default=None)

    def units(self) -> Units:
        rows = self._sampler.count_rows(1)
        return Units(
            rows / self.layout.rows,
            self._sampler.mean_per_epoch(self._data.targets.lengths) * self.layout.rows / rows,
        )

    def updates_from(self, cursor: Cursor) -> Generator[UpdateBatches]:
        """A thread packs, and this one starts each copy to the device `prefetch` updates early."""
        on_host = self._on_host(cursor)
        on_device: collections.deque[UpdateBatches] = collections.deque()
        with ThreadPoolExecutor(1, "batches") as packer:
            coming = packer.submit(next, on_host)
            while True:
                update = coming.result()
                coming = packer.submit(next, on_host)
                tensors = [
                    [to_device(array, early=self._prefetch > 0) for array in batch]
                    for batch in update.micro_batches
                ]
                on_device.append(update._replace(micro_batches=tensors))
                if len(on_device) > self._prefetch:
                    yield on_device.popleft()

    def _on_host(self, cursor: Cursor) -> Iterator[UpdateBatches]:
        data, shape = self._data, (self.layout.rows_per_batch, self.row_length)
        while True:
            rows, cursor = self._sampler.take(cursor, self.layout.rows, self._training.max_epochs)
            micro_batches = [
                build_batch(
                    share,
                    data.sources,
                    data.targets,
                    shape,
                    data.tokenizers.target.bos_id,
                    data.is_decoder_only,
                )
                for share in self.layout.share(rows, self._rank)
            ]
            tokens = data.targets.lengths[[pair for row in rows for pair in row]].sum()
            yield UpdateBatches(micro_batches, int(tokens), cursor)
