"""Describe the weights that ranks divide, and join or sum their slices inside a graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import mindspore as ms
import numpy as np
from mindspore import Tensor, mint, nn, ops

from transformer.distributed.all_reduce import AllReduceSum
from transformer.distributed.collectives import Collectives
from transformer.kernels.basic_ops import reshape
from transformer.model.transformer import Transformer
from transformer.model.weight_slices import WeightSlice, is_sharded, kept_slice
from transformer.runtime.graph_ops import graph_ops
from transformer.runtime.rank_layout import RankGroup


class DividedWeight(NamedTuple):
    """A weight of which each rank of `group` keeps one slice. The slices have one shape."""

    group: RankGroup
    slices: tuple[WeightSlice, ...]  # the slice of each member of the group

    @property
    def local(self) -> WeightSlice:
        """The slice of this rank."""
        return self.slices[self.group.position]


def divided_weights(model: Transformer) -> dict[str, DividedWeight]:
    """Return the trainable weights of `model` of which this rank keeps only a slice."""
    layout = model.backend.layout
    divided = {}
    for name in model.trainable_weights():
        info = model.weight_table[name]
        if is_sharded(info, layout):
            group = layout.job_group
        elif layout.tensor > 1 and info.shard_axis is not None:
            group = layout.tensor_group
        else:
            continue
        slices = tuple(kept_slice(info, replace(layout, rank=rank)) for rank in group.members)
        divided[name] = DividedWeight(group, slices)
    return divided


def row_numbers(weight_slice: WeightSlice) -> np.ndarray:
    """Return the row of the whole weight for each row of a slice, and -1 for its padding."""
    runs = [np.arange(start, stop) for start, stop in weight_slice.row_ranges]
    return np.concatenate([*runs, np.full(weight_slice.padding, -1)])


class RowSelection(nn.Cell):
    """Returns the rows `numbers` of a matrix or a vector. The number -1 gives a row of zeros."""

    def __init__(self, numbers: np.ndarray) -> None:
        super().__init__()
        self.adds_zeros = bool((numbers < 0).any())
        self.indices = Tensor(numbers + int(self.adds_zeros), ms.int32)
        self.uses_aclnn = graph_ops().uses_aclnn

    def construct(self, values: Tensor) -> Tensor:
        if self.adds_zeros:
            values = ops.concat((ops.zeros((1,) + values.shape[1:], ms.float32), values))
        if self.uses_aclnn:
            return mint.index_select(values, 0, self.indices)
        return ops.gather(values, self.indices, 0)


class SliceExchange(nn.Cell):
    """Converts between the ranks' slices of a tensor that is shaped like `weight`, and the whole.

    Where the columns are cut, each row of the whole tensor is viewed as several shorter rows. Every
    slice is then a selection of rows.
    """

    def __init__(self, weight: DividedWeight) -> None:
        super().__init__()
        self.collectives = Collectives(weight.group)
        self.whole_shape = weight.local.whole_shape
        self.slice_shape = weight.local.shape
        self.width = int(np.prod(self.slice_shape[1:]))
        cuts = int(np.prod(self.whole_shape[1:])) // self.width
        numbers = []
        for member in weight.slices:
            rows = row_numbers(member)
            cut = member.columns[0] // self.width if member.columns else 0
            numbers.append(np.where(rows < 0, -1, rows * cuts + cut))
        in_rank_order = np.concatenate(numbers)
        padding = int((in_rank_order < 0).sum())  # Sorting puts the padding first.
        self.to_whole_order = RowSelection(np.argsort(in_rank_order)[padding:])
        self.to_rank_order = RowSelection(in_rank_order)
        self.to_local = RowSelection(numbers[weight.group.position])

    def gather(self, local: Tensor) -> Tensor:
        """Return the whole tensor. All ranks of the group must call this method."""
        gathered = self.collectives.gather(reshape(local, (-1, self.width)))
        return reshape(self.to_whole_order(gathered), self.whole_shape)

    def reduce_scatter(self, whole: Tensor) -> Tensor:
        """Sum the whole tensors of all ranks of the group, and return this rank's slice."""
        rows = self.to_rank_order(reshape(whole, (-1, self.width)))
        return reshape(self.collectives.reduce_scatter(rows), self.slice_shape)

    def take(self, whole: Tensor) -> Tensor:
        """Return this rank's slice of a whole tensor, without communication."""
        return reshape(self.to_local(reshape(whole, (-1, self.width))), self.slice_shape)


class SumOverSlices(nn.Cell):
    """Turns a vector with one sum for each of `slices` into the sums over the whole weights."""

    def __init__(self, slices: Sequence[WeightSlice]) -> None:
        super().__init__()
        self.is_counted = Tensor([float(entry.is_first_copy) for entry in slices], ms.float32)
        self.sum_over_job = AllReduceSum()

    def construct(self, sums: Tensor) -> Tensor:
        return self.sum_over_job(sums * self.is_counted)
