"""The parts of an update that differ when the ranks keep different slices of the weights."""

from __future__ import annotations

import mindspore as ms
from mindspore import ParameterTuple, Tensor, nn, ops

from transformer.distributed.all_reduce import AllReduceSum
from transformer.kernels.basic_ops import cast
from transformer.model.split_transformer import CopyGatherer, SplitTransformer
from transformer.runtime.graph_ops import graph_ops
from transformer.runtime.rank_layout import RankLayout
from transformer.training.step.capabilities import check_optimizer_fits_slices
from transformer.training.step.clipping import Gradients
from transformer.training.step.gradient_buffers import new_gradient_buffers
from transformer.utils.errors import UserError


def checked_layout(declared: RankLayout | None, rank: int, ranks: int) -> RankLayout:
    """Return the layout of a training cell. `declared` is the layout of its network, if any."""
    if declared is None:
        return RankLayout(rank, ranks)
    if declared.ranks != ranks:
        raise UserError(
            f"the network was split for {declared.ranks} rank(s), but the job now has {ranks}. Set "
            "MindSpore's parallel mode before you build the network."
        )
    if declared.is_split and ms.get_auto_parallel_context("parameter_broadcast"):
        raise UserError(
            "MindSpore's parameter_broadcast would copy rank 0's slices of the weights over those "
            "of the other ranks. Turn that option off. The ranks already start from one model."
        )
    return declared


class SplitUpdate(nn.Cell):
    """Reduces the gradients of a `SplitTransformer`, and completes their norms over all slices.

    The gradient of a weight that all data parallel ranks keep is all-reduced. That of a gathered
    copy is reduce-scattered. With full sharding, the backward pass has already reduce-scattered it.
    """

    def __init__(
        self, model: SplitTransformer, optimizer: nn.Optimizer, bucket_megabytes: float
    ) -> None:
        super().__init__(auto_prefix=False)
        check_optimizer_fits_slices(optimizer, model)
        layout, weights = model.backend.layout, optimizer.parameters
        name_by_id = {id(weight): name for name, weight in model.named_weights().items()}
        names = [name_by_id.get(id(weight)) for weight in weights]  # A wrapper may add weights.
        self.graph_ops = graph_ops()
        self.tensor_ranks = float(layout.tensor)
        self.sum_over_job = AllReduceSum()
        # Where several ranks hold the same slice, only the first adds its norm.
        is_counted = [
            model.weight_slice(name).is_first_copy if name else layout.rank == 0 for name in names
        ]
        self.is_counted = Tensor([float(counted) for counted in is_counted], ms.float32)

        index_by_id = {id(weight): index for index, weight in enumerate(weights)}
        self._copies = [entry for entry in model.shard_copies if id(entry.shard) in index_by_id]
        self.copied = tuple(index_by_id[id(entry.shard)] for entry in self._copies)
        self.has_copies = bool(self.copied)
        if self.has_copies:
            self.gatherer = CopyGatherer(self._copies)

        self.replicated = tuple(
            index
            for index, name in enumerate(names)
            if layout.data_ranks > 1 and not (name and model.is_sharded(name))
        )
        self.has_replicas = bool(self.replicated)
        if self.has_replicas:
            replicas = [weights[index] for index in self.replicated]
            self.replica_buffers = new_gradient_buffers(
                replicas, bucket_megabytes, False, layout.data_group
            )
        # `reduce` appends its results to the gradients. This says where each weight's result is.
        appended = {index: place for place, index in enumerate(self.copied + self.replicated)}
        self.result_places = tuple(
            len(weights) + appended[index] if index in appended else index
            for index in range(len(weights))
        )

    def in_place_of(self, weights: ParameterTuple) -> ParameterTuple:
        """Return the parameters to differentiate: `weights`, with copies in place of shards."""
        copies = {id(entry.shard): entry.copy for entry in self._copies}
        return ParameterTuple(copies.get(id(weight), weight) for weight in weights)

    def reduce(self, gradients: Gradients) -> Gradients:
        """Sum the gradients over the data parallel ranks, and return this rank's slices."""
        results = gradients
        for place, index in enumerate(self.copied):
            # One at a time, each needs its fp32 copy only briefly.
            gradient = ops.depend(gradients[index], results[-1]) if place else gradients[index]
            results += (self.gatherer.row_shards[place].reduce_scatter(gradient),)
        if self.has_replicas:
            buffers = self.replica_buffers
            packed = buffers.pack(tuple([gradients[index] for index in self.replicated]))
            results += buffers.unpack(buffers.all_reduce(packed))
        return tuple([results[place] for place in self.result_places])

    def sum_over_ranks(self, stats: Tensor, squares: Tensor) -> tuple[Tensor, Tensor]:
        """Return the statistics of the whole update, and the squared norms of whole gradients.

        The tensor parallel ranks of a group have the same batches, which must count only once.
        """
        count = stats.shape[0]
        summed = self.sum_over_job(ops.concat((stats, cast(squares, ms.float32) * self.is_counted)))
        stats = self.graph_ops.narrow(summed, 0, count) / self.tensor_ranks
        return stats, self.graph_ops.narrow(summed, count, squares.shape[0])

    def gather_copies(self, previous: Tensor) -> Tensor:
        """Refresh the gathered copies once `previous` has been computed, and return `previous`."""
        return self.gatherer(previous) if self.has_copies else previous
