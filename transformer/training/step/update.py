"""The backward pass and the weight update, which the three training cells share."""

from __future__ import annotations

from typing import Any, NamedTuple

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops

from transformer.distributed.all_reduce import AllReduceSum
from transformer.kernels.basic_ops import cast, reshape
from transformer.kernels.segments import is_real
from transformer.runtime.device import job_position, overwrite
from transformer.runtime.graph_ops import graph_ops
from transformer.runtime.overflow import overflow_monitor
from transformer.training.step.capabilities import network_traits, optimizer_traits
from transformer.training.step.clipping import GradientClipper
from transformer.training.step.gradient_buffers import new_gradient_buffers
from transformer.training.step.loss import TransformerNetworkWithLoss
from transformer.training.step.recompute import RecomputedGradients
from transformer.training.step.split_update import SplitUpdate, checked_layout
from transformer.training.step.state_parameter import state_parameter


class UpdateReport(NamedTuple):
    """The results of the last update, which cover all ranks."""

    loss: float
    grad_norm: float  # The global norm before clipping.
    loss_scale: float  # The scale that this update used.
    tokens: int  # The number of target tokens, without padding.
    stop_requested: bool  # True if any rank has called `request_stop`.
    skipped: int  # The number of skipped updates since the run started.
    skips_in_a_row: int


class _ScaledLoss(nn.Cell):
    """Return the loss times `factor` for the backward pass, and the plain loss for the report."""

    def __init__(self, network: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.network = network

    def construct(self, factor: Tensor, *batch: Tensor) -> tuple[Tensor, Tensor]:
        loss = reshape(cast(self.network(*batch), ms.float32), ())
        return loss * factor, ops.stop_gradient(loss)


class UpdateCell(nn.Cell):
    """The base class of the training cells.

    `network` must return the mean loss over the target tokens of a batch, without padding.

    In the methods, `step_stats` is an fp32 vector of three numbers: the count of target tokens,
    the sum of their losses, and the count of overflows. Like the gradients, it is summed over
    micro-batches and ranks.
    """

    def __init__(
        self,
        network: nn.Cell,
        optimizer: nn.Optimizer,
        micro_batches: int,
        clip: str,
        clip_limit: float | None,
        bucket_megabytes: float,
    ) -> None:
        super().__init__(auto_prefix=False)
        self.network = network
        self.optimizer = optimizer
        self.weights = optimizer.parameters
        traits = network_traits(network)
        differentiated, self.optimizer_accepts_factors, stacks = optimizer_traits(optimizer)
        self.graph_ops = graph_ops()
        layout = checked_layout(traits.layout, *job_position())
        self.is_split = traits.split_model is not None
        if traits.split_model is not None:
            self.split = SplitUpdate(traits.split_model, optimizer, bucket_megabytes)
            differentiated = self.split.in_place_of(differentiated)

        if not traits.recomputes:
            self.loss_and_gradients = ms.value_and_grad(
                _ScaledLoss(network), None, differentiated, has_aux=True
            )
        elif isinstance(network, TransformerNetworkWithLoss):
            self.loss_and_gradients = RecomputedGradients(network, differentiated)
        else:
            raise ValueError(
                "training.recompute does not work when another cell wraps "
                "TransformerNetworkWithLoss. Pass the network with no wrapper, or set "
                "training.recompute to false."
            )
        default_limit = 1.0 if clip == "global_norm" else 5.0
        self.clipper = GradientClipper(clip, default_limit if clip_limit is None else clip_limit)
        self.monitor = overflow_monitor()
        self.optimizer_takes_stacks = stacks is not None
        if stacks is not None:
            self.gradient_buffers = stacks
        else:
            self.gradient_buffers = new_gradient_buffers(
                self.weights, bucket_megabytes, traits.uses_cpu_operators
            )
        # These are the shapes of the gradients that `backward` returns.
        self.gradient_shapes = self.gradient_buffers.shapes
        if self.is_split:
            self.gradient_shapes = tuple(weight.shape for weight in differentiated)

        self.ranks = layout.ranks
        self.data_rank = layout.data_rank
        self.data_ranks = layout.data_ranks
        if self.ranks > 1:
            self.sum_over_ranks = AllReduceSum()

        self.nominal_tokens = float(traits.tokens_per_update)
        self.dropout_states = ms.ParameterTuple(traits.dropout_states)
        self.global_micro_batches = Tensor(micro_batches * self.data_ranks, ms.int32)

        self.updates = state_parameter("updates", 0, ms.int32)
        # `skips` counts all skipped updates, and then the latest consecutive ones.
        self.skips = state_parameter("skips", [0, 0], ms.int32)
        self.stop_request = state_parameter("stop_request", [0.0])
        # `last_update` holds the first five fields of `UpdateReport`.
        self.last_update = state_parameter("last_update", [0.0] * 5)
        self.last_norms = state_parameter("last_norms", [0.0] * len(self.weights))
        self.zero = Tensor(0, ms.int32)

    def backward(
        self, batch: tuple[Tensor, ...], scale: Tensor, micro_step: Tensor
    ) -> tuple[tuple[Tensor, ...], Tensor, Tensor]:
        """Run one micro-batch, and return its gradient buffers, its mean loss and its token count.

        The gradients are those of `summed loss * scale / nominal_tokens`. The true token count of
        the update is known only after its last micro-batch. The nominal count is close enough to
        keep the gradients within the range of fp16. It is also the same for all micro-batches, so
        their gradients can simply be added.
        """
        for dropout_state in self.dropout_states:
            # The index counts the micro-batches of all data parallel ranks.
            micro_batch_index = micro_step * self.data_ranks + self.data_rank
            position = self.graph_ops.stack(
                [self.updates * 1, micro_batch_index, self.global_micro_batches]
            )
            self.graph_ops.assign(dropout_state, position)
        batch = self.monitor.begin(batch)
        tokens = self.graph_ops.sum(
            cast(is_real(batch[5]), ms.float32)
        )  # batch[5] is target_eos_mask.
        factor = scale * (tokens / self.nominal_tokens)
        (_, loss), gradients = self.loss_and_gradients(factor, *batch)
        if self.is_split:  # The buffers have the shapes of the shards, so `update` packs them.
            return gradients, loss, tokens
        return self.gradient_buffers.pack(gradients), loss, tokens

    def update(
        self, gradients: tuple[Tensor, ...], step_stats: Tensor, divisor: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Update the weights from the gradient buffers, unless an overflow occurred on any rank.

        The gradients are summed over the ranks, checked for overflow, and divided by `divisor`.
        They are then multiplied by `nominal_tokens` / (the actual number of tokens), clipped, and
        passed to the optimizer. `scale` is only recorded for the report. Return the mean loss and
        the overflow flag, which are the same on every rank.
        """
        if self.is_split:
            gradients = self.gradient_buffers.pack(self.split.reduce(gradients))
        elif self.ranks > 1:
            gradients = self.gradient_buffers.all_reduce(gradients)
        squares = self.gradient_buffers.squared_norms(gradients)
        total_square = self.graph_ops.sum(squares)
        # This check comes after the all-reduce, because the sum over the ranks can overflow too.
        late_overflow = self.monitor.overflowed(total_square, (step_stats,))
        stats = ops.concat((step_stats, reshape(late_overflow, (1,)), self.stop_request))
        if self.is_split:
            stats, squares = self.split.sum_over_ranks(stats, squares)
            total_square = self.graph_ops.sum(squares)
        elif self.ranks > 1:
            stats = self.sum_over_ranks(stats)
        stats = self.monitor.end(stats)
        tokens, loss_sum, early_overflows, late_overflows, stop_requests = self.graph_ops.unstack(
            stats
        )
        overflow = ops.logical_or(
            early_overflows + late_overflows > 0, ops.logical_not(ops.isfinite(loss_sum))
        )
        if self.is_split:  # The sum of the slices' finite norms can overflow too.
            overflow = ops.logical_or(overflow, ops.logical_not(ops.isfinite(total_square)))

        nonzero_tokens = ops.maximum(tokens, 1.0)
        factor = self.nominal_tokens / nonzero_tokens / divisor
        loss = loss_sum / nonzero_tokens
        grad_norm = ops.sqrt(total_square) * factor
        self.graph_ops.assign(
            self.last_update, self.graph_ops.stack([loss, grad_norm, scale, tokens, stop_requests])
        )
        self.graph_ops.assign(self.last_norms, ops.sqrt(squares) * factor)
        # A skip adds 1 to both counters. An update with no overflow sets the second counter to 0.
        skip = cast(overflow, ms.int32)
        self.graph_ops.assign(
            self.skips, (self.skips + skip) * self.graph_ops.stack([self.zero + 1, skip])
        )
        self.graph_ops.assign(self.updates, self.updates + 1)

        gradients, factors = self.clipper(gradients, squares, factor)
        if ops.logical_and(ops.logical_not(overflow), tokens > 0):
            loss = ops.depend(loss, self._optimizer_step(gradients, factors))
            if self.is_split:
                loss = self.split.gather_copies(loss)
        return loss, overflow

    def _optimizer_step(self, buffers: tuple[Tensor, ...], factors: Tensor) -> Any:
        if self.optimizer_takes_stacks:
            return self.optimizer(buffers, factors)
        if self.optimizer_accepts_factors:
            return self.optimizer(self.gradient_buffers.unpack(buffers), factors)
        return self.optimizer(
            self.gradient_buffers.unpack(self.gradient_buffers.scale(buffers, factors))
        )

    def single_step(self, batch: tuple[Tensor, ...], scale: Tensor) -> tuple[Tensor, Tensor]:
        """Make a whole update from one batch, and return the mean loss and the overflow flag."""
        gradients, loss, tokens = self.backward(batch, scale, self.zero)
        # The overflow count is 0, because the check in `update` also covers this backward pass.
        step_stats = self.graph_ops.stack([tokens, loss * tokens, ops.zeros_like(tokens)])
        return self.update(gradients, step_stats, scale, scale)

    def request_stop(self) -> None:
        """Make `stop_requested` true in the report of the next update, on every rank."""
        overwrite(self.stop_request, 1.0)

    def report(self) -> UpdateReport:
        """Wait until the device has finished the last update, and return its results."""
        loss, grad_norm, scale, tokens, stop_requests = self.last_update.asnumpy().tolist()
        skipped, skips_in_a_row = self.skips.asnumpy().tolist()
        return UpdateReport(
            loss, grad_norm, scale, int(tokens), stop_requests > 0, skipped, skips_in_a_row
        )

    def counters(self) -> dict[str, Parameter]:
        """Return the state of this cell that a checkpoint must store between two updates.

        The weights and the optimizer's state are not included.
        """
        return {"updates": self.updates, "skips": self.skips}
