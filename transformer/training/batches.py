"""Build this rank's batches in advance, so that the training step does not wait for them."""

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
    """This rank's share of one update."""

    micro_batches: list[Any]  # Each holds the six inputs of a training cell.
    tokens: int  # The target tokens of all ranks, without padding.
    cursor: Cursor  # The position after this update. The sampler may be further ahead.


class BatchSource:
    """Takes rows from the sampler, and divides them among ranks and micro-batches."""

    def __init__(
        self, config: Config, data: PreparedData, rank: int, ranks: int, max_rows: int | None
    ) -> None:
        training = config.training
        self.row_length = data.row_length
        self.layout = UpdateLayout.for_training(training, self.row_length, ranks, max_rows)
        self._sampler = data.sampler(config.seed)
        self._data = data
        self._rank = rank
        self._training = training
        self._prefetch = config.runtime.prefetch

    def planned_updates(self) -> int | None:
        """Return the length of the run in updates, or None if only `max_minutes` limits it."""
        limits = [self._training.max_updates]
        if self._training.max_epochs:
            rows = self._sampler.count_rows(self._training.max_epochs)
            limits.append(-(-rows // self.layout.rows))
        return min(filter(None, limits), default=None)

    def units(self) -> Units:
        """Return the number of updates per epoch and the number of tokens per update."""
        rows = self._sampler.count_rows(1)
        return Units(
            rows / self.layout.rows,
            self._sampler.mean_per_epoch(self._data.label_counts) * self.layout.rows / rows,
        )

    def updates_from(self, cursor: Cursor) -> Generator[UpdateBatches]:
        """Yield the batches of each update, starting at the data position `cursor`.

        A background thread packs the batches. They are copied to the device `prefetch` updates
        before they are used.
        """
        on_host = self._on_host(cursor)
        on_device: collections.deque[UpdateBatches] = collections.deque()
        with ThreadPoolExecutor(1, "batches") as packer:
            pending = packer.submit(next, on_host)
            while True:
                update = pending.result()
                pending = packer.submit(next, on_host)
                tensors = [
                    [to_device(array, early=self._prefetch > 0) for array in batch]
                    for batch in update.micro_batches
                ]
                on_device.append(update._replace(micro_batches=tensors))
                if len(on_device) > self._prefetch:
                    yield on_device.popleft()

    def _on_host(self, cursor: Cursor) -> Iterator[UpdateBatches]:
        data = self._data
        shape = (self.layout.rows_per_batch, self.row_length)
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
            tokens = data.label_counts[[pair for row in rows for pair in row]].sum()
            yield UpdateBatches(micro_batches, int(tokens), cursor)
