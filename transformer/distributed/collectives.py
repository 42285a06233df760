"""The collectives of a group of ranks inside a graph, and the gradients that a split model needs.

MindSpore's own gradients do not suit a split model. That of `AllReduce` sums a second time, and
that of `AllGather` needs an operator that a CPU lacks. So each cell here has its own `bprop`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from mindspore import Tensor, communication, nn, ops

from transformer.runtime.device import current_chip
from transformer.runtime.rank_layout import RankGroup


class Collectives(nn.Cell):
    """Sums, gathers and reduce-scatters tensors in `group`. Do not differentiate these methods.

    On a CPU, MindSpore can gather only among all ranks, and has no reduce-scatter. The missing
    collectives are built from sums there, which give the same values and send more bytes.
    """

    def __init__(self, group: RankGroup) -> None:
        super().__init__()
        self.size = group.size
        self.position = group.position
        name = group_name(group)
        self.has_reduce_scatter = not current_chip().is_cpu
        self.has_all_gather = self.has_reduce_scatter or group.is_whole_job
        self.all_reduce_operator = ops.AllReduce(group=name)
        if self.has_all_gather:
            self.all_gather_operator = ops.AllGather(name)
        if self.has_reduce_scatter:
            self.reduce_scatter_operator = ops.ReduceScatter(group=name)

    def sum(self, values: Tensor) -> Tensor:
        return self.all_reduce_operator(values)

    def gather(self, part: Tensor) -> Tensor:
        """Join the parts of all members along the first axis."""
        if self.has_all_gather:
            return self.all_gather_operator(part)
        zeros = ops.zeros_like(part)
        parts = [part if index == self.position else zeros for index in range(self.size)]
        return self.sum(ops.concat(parts))

    def reduce_scatter(self, values: Tensor) -> Tensor:
        """Sum the matrices of all members, and return this member's share of the rows."""
        if self.has_reduce_scatter:
            return self.reduce_scatter_operator(values)
        rows = values.shape[0] // self.size
        return ops.slice(self.sum(values), (self.position * rows, 0), (rows, values.shape[1]))


class _SumValues(nn.Cell):
    def __init__(self, group: RankGroup) -> None:
        super().__init__()
        self.collectives = Collectives(group)

    def construct(self, values: Tensor) -> Tensor:
        return self.collectives.sum(values)

    def bprop(self, values: Tensor, out: Tensor, dout: Tensor) -> tuple[Tensor]:
        return (dout,)


class _SumGradients(nn.Cell):
    def __init__(self, group: RankGroup) -> None:
        super().__init__()
        self.collectives = Collectives(group)

    def construct(self, values: Tensor) -> Tensor:
        return values

    def bprop(self, values: Tensor, out: Tensor, dout: Tensor) -> tuple[Tensor]:
        return (self.collectives.sum(dout),)


def unchanged(values: Tensor) -> Tensor:
    """Take the place of a collective in a group of one rank."""
    return values


def sum_values(group: RankGroup) -> Callable[[Tensor], Tensor]:
    """Return the cell that adds up the ranks' partial results, and passes the gradient back."""
    return _SumValues(group) if group.size > 1 else unchanged


def sum_gradients(group: RankGroup) -> Callable[[Tensor], Tensor]:
    """Return the cell that passes on a tensor that all ranks have, and adds up its gradients."""
    return _SumGradients(group) if group.size > 1 else unchanged


@functools.cache  # MindSpore refuses to create a group twice.
def group_name(group: RankGroup) -> str:
    """Return MindSpore's name for `group`. The first call waits for the other members."""
    if group.is_whole_job:
        return str(communication.GlobalComm.WORLD_COMM_GROUP)
    name = "ranks_" + "_".join(map(str, group.members))
    communication.create_group(name, list(group.members))
    return name
