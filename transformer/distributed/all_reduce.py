"""Sums over the ranks of a data parallel job, inside a graph."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops


def data_parallel_position() -> tuple[int, int]:
    """This rank and the number of ranks; (0, 1) unless MindSpore's mode is data parallel."""
    if ms.get_auto_parallel_context("parallel_mode") != ms.ParallelMode.DATA_PARALLEL:
        return 0, 1
    from mindspore.communication import get_group_size, get_rank

    return get_rank(), get_group_size()


@contextlib.contextmanager
def without_data_parallel() -> Iterator[None]:
    """Cells that are built and run in this block do not reduce, even in a data parallel job."""
    mode = ms.get_auto_parallel_context("parallel_mode")
    ms.set_auto_parallel_context(parallel_mode=ms.ParallelMode.STAND_ALONE)
    try:
        yield
    finally:
        ms.set_auto_parallel_context(parallel_mode=mode)


class AllReduceSum(nn.Cell):
    """Every collective of ours goes through this cell."""

    def __init__(self) -> None:
        super().__init__()
        self.all_reduce = ops.AllReduce()

    def construct(self, values: Tensor) -> Tensor:
        return self.all_reduce(values)


class GradientReducer(nn.Cell):
    """Sums gradients over the ranks, a few large buckets at a time.

    The buckets are joined here and not by MindSpore's fusion, which a CPU lacks, so that HCCL
    gets the very graph that the tests run. They go last layer first, the order in which the
    backward pass finishes them.
    """

    def __init__(self, weights: Sequence[Parameter], bucket_megabytes: float) -> None:
        super().__init__()
        self.sum_over_ranks = AllReduceSum()
        self.sizes = tuple(int(weight.size) for weight in weights)
        buckets, stop, size = [], len(weights), 0
        for index in reversed(range(len(weights))):
            size += 4 * self.sizes[index]
            if size >= bucket_megabytes * 2**20 or index == 0:
                buckets.append((index, stop))
                stop, size = index, 0
        self.buckets = tuple(buckets)

    def construct(self, gradients: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        reduced: tuple[Tensor, ...] = ()
        previous = None
        for start, stop in self.buckets:
            flat = ops.concat([ops.reshape(part, (-1,)) for part in gradients[start:stop]])
            if previous is not None:  # every rank must run the collectives in one order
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
