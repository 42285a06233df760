"""The all-reduce, which sums tensors over the ranks of a data parallel job inside a graph."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import mindspore as ms
from mindspore import Tensor, nn, ops

from transformer.distributed.collectives import group_name
from transformer.runtime.rank_layout import RankGroup


@contextlib.contextmanager
def without_data_parallel() -> Iterator[None]:
    """Turn off data parallel mode, so that cells built and run in this block do not all-reduce."""
    mode = ms.get_auto_parallel_context("parallel_mode")
    ms.set_auto_parallel_context(parallel_mode=ms.ParallelMode.STAND_ALONE)
    try:
        yield
    finally:
        ms.set_auto_parallel_context(parallel_mode=mode)


class AllReduceSum(nn.Cell):
    """Sum a tensor over the ranks of `group`, or over all ranks if it is None."""

    def __init__(self, group: RankGroup | None = None) -> None:
        super().__init__()
        self.all_reduce = ops.AllReduce(group=group_name(group)) if group else ops.AllReduce()

    def construct(self, values: Tensor) -> Tensor:
        return self.all_reduce(values)


class GradientReducer(nn.Cell):
    """Sum the gradients over `group`, with one all-reduce for each large bucket of gradients.

    This cell builds the buckets itself, because MindSpore's all-reduce fusion does not exist on a
    CPU. So NPUs run the same graph that the tests run on a CPU. The bucket of the last layer is
    sent first, because the backward pass computes those gradients first.
    """

    def __init__(
        self, weights: Sequence[Tensor], bucket_megabytes: float, group: RankGroup | None
    ) -> None:
        super().__init__()
        self.sum_over_ranks = AllReduceSum(group)
        self.sizes = tuple(int(weight.size) for weight in weights)
        buckets = []  # Each bucket is a range (start, stop) of weight indices.
        stop = len(weights)
        bucket_bytes = 0
        for index in reversed(range(len(weights))):
            bucket_bytes += 4 * self.sizes[index]
            if bucket_bytes >= bucket_megabytes * 2**20 or index == 0:
                buckets.append((index, stop))
                stop = index
                bucket_bytes = 0
        self.buckets = tuple(buckets)

    def construct(self, gradients: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        reduced: tuple[Tensor, ...] = ()
        previous = None
        for start, stop in self.buckets:
            flat = ops.concat([ops.reshape(part, (-1,)) for part in gradients[start:stop]])
            if previous is not None:  # All ranks must run the collectives in the same order.
                flat = ops.depend(flat, previous)
            previous = self.sum_over_ranks(flat)
            parts: tuple[Tensor, ...] = ()
            offset = 0
            for index in range(start, stop):
                part = ops.slice(previous, (offset,), (self.sizes[index],))
                parts += (ops.reshape(part, gradients[index].shape),)
                offset += self.sizes[index]
            reduced = parts + reduced
        return reduced
