"""What the three training cells share: the backward pass and the update."""

from __future__ import annotations

from typing import Any, NamedTuple

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from transformer.distributed.all_reduce import AllReduceSum, GradientReducer, data_parallel_position
from transformer.kernels import cpu_operators
from transformer.kernels.basic_ops import cast, reshape, total
from transformer.kernels.dropout import DropoutSeedGenerator
from transformer.kernels.segments import is_real
from transformer.runtime.device import overwrite
from transformer.runtime.overflow import overflow_monitor
from transformer.training.step.clipping import GradientClipper, scaled, squared_norms
from transformer.training.step.loss import TransformerNetworkWithLoss
from transformer.training.step.recompute import RecomputedGradients

_NOMINAL_TOKENS = 4096  # for a network that does not say how large an update is


class UpdateReport(NamedTuple):
    """The last update, over all ranks."""

    loss: float
    grad_norm: float  # before clipping
    loss_scale: float  # the one that it used
    tokens: int
    stop_requested: bool
    skipped: int  # since the start
    skips_in_a_row: int


class _ScaledLoss(nn.Cell):
    def __init__(self, network: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.network = network

    def construct(self, factor: Tensor, *batch: Tensor) -> tuple[Tensor, Tensor]:
        loss = reshape(cast(self.network(*batch), ms.float32), ())
        return loss * factor, ops.stop_gradient(loss)


class UpdateCell(nn.Cell):
    """The base of the training cells. `network` gives the mean loss of a batch's real tokens.

    A *tally* is fp32 [3]: real tokens, their summed loss, and a count of overflows. Tallies add
    up over micro-batches and ranks, as gradients do.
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
        self.network, self.optimizer = network, optimizer
        self.weights = optimizer.parameters
        inner = [cell for _, cell in network.cells_and_names()]
        if not any(getattr(cell, "recomputes", False) for cell in inner):
            self.loss_and_gradients = ms.value_and_grad(
                _ScaledLoss(network), None, self.weights, has_aux=True
            )
        elif isinstance(network, TransformerNetworkWithLoss):
            self.loss_and_gradients = RecomputedGradients(network, self.weights)
        else:
            raise ValueError("training.recompute needs TransformerNetworkWithLoss, with no wrapper")
        default_limit = 1.0 if clip == "global_norm" else 5.0
        self.clipper = GradientClipper(clip, default_limit if clip_limit is None else clip_limit)
        self.monitor = overflow_monitor()
        is_fused = any(getattr(cell, "is_fused", False) for cell in inner)
        is_fused &= all(weight.dtype == ms.float32 for weight in self.weights)
        self.squared_norms = cpu_operators.squared_norms() if is_fused else squared_norms
        self.optimizer_scales = getattr(optimizer, "takes_factors", False)

        self.rank, self.ranks = data_parallel_position()
        if self.ranks > 1:
            self.reduce_gradients = GradientReducer(self.weights, bucket_megabytes)
            self.sum_over_ranks = AllReduceSum()

        sizes = [cell.tokens_per_update for cell in inner if hasattr(cell, "tokens_per_update")]
        self.nominal_tokens = float(sizes[0] if sizes else _NOMINAL_TOKENS)
        clocks = [cell.state for cell in inner if isinstance(cell, DropoutSeedGenerator)]
        self.clocks = ms.ParameterTuple(clocks)
        self.hands = Tensor(micro_batches * self.ranks, ms.int32)

        self.updates = state_parameter("updates", 0, ms.int32)
        self.skips = state_parameter("skips", [0, 0], ms.int32)  # in all, and in a row
        self.stop_request = state_parameter("stop_request", [0.0])
        self.last_update = state_parameter("last_update", [0.0] * 5)
        self.last_norms = state_parameter("last_norms", [0.0] * len(self.weights))
        self.zero = Tensor(0, ms.int32)

    def backward(
        self, batch: tuple[Tensor, ...], scale: Tensor, micro_step: Tensor
    ) -> tuple[tuple[Tensor, ...], Tensor, Tensor]:
        """The gradients of the summed loss times scale / nominal tokens; mean loss; tokens.

        The true count is known only at the update. The nominal one is near enough to give fp16
        its room, and it is the same for all micro-batches, so their gradients simply add up.
        """
        for clock in self.clocks:
            hand = micro_step * self.ranks + self.rank
            ops.assign(clock, ops.stack([self.updates * 1, hand, self.hands]))
        batch = self.monitor.begin(batch)
        tokens = total(cast(is_real(batch[5]), ms.float32))
        factor = scale * (tokens / self.nominal_tokens)
        (_, loss), gradients = self.loss_and_gradients(factor, *batch)
        return gradients, loss, tokens

    def update(
        self, gradients: tuple[Tensor, ...], step_stats: Tensor, divisor: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Reduce, unscale by `divisor`, correct for the token count, test, clip and optimize.

        Returns the mean loss and whether the update was skipped, the same on every rank.
        """
        if self.ranks > 1:
            gradients = self.reduce_gradients(gradients)
        squares = self.squared_norms(*gradients)
        # After the reduction, which can overflow too.
        late_overflow = self.monitor.overflowed(total(squares), (step_stats,))
        shared = ops.concat((step_stats, reshape(late_overflow, (1,)), self.stop_request))
        if self.ranks > 1:
            shared = self.sum_over_ranks(shared)
        tokens, loss_sum, early, late, stop_requested = ops.unstack(self.monitor.end(shared))
        overflow = ops.logical_or(early + late > 0, ops.logical_not(ops.isfinite(loss_sum)))

        counted = ops.maximum(tokens, 1.0)
        factor = self.nominal_tokens / counted / divisor
        loss, grad_norm = loss_sum / counted, ops.sqrt(total(squares)) * factor
        ops.assign(self.last_update, ops.stack([loss, grad_norm, scale, tokens, stop_requested]))
        ops.assign(self.last_norms, ops.sqrt(squares) * factor)
        skip = cast(overflow, ms.int32)
        ops.assign(self.skips, (self.skips + skip) * ops.stack([self.zero + 1, skip]))
        ops.assign(self.updates, self.updates + 1)

        gradients, factors = self.clipper(gradients, squares, factor)
        if ops.logical_and(ops.logical_not(overflow), tokens > 0):
            if self.optimizer_scales:
                loss = ops.depend(loss, self.optimizer(gradients, factors))
            else:
                loss = ops.depend(loss, self.optimizer(scaled(gradients, factors)))
        return loss, overflow

    def single_step(self, batch: tuple[Tensor, ...], scale: Tensor) -> tuple[Tensor, Tensor]:
        """An update from one batch. The update's own overflow test covers all of it."""
        gradients, loss, tokens = self.backward(batch, scale, self.zero)
        step_stats = ops.stack([tokens, loss * tokens, ops.zeros_like(tokens)])
        return self.update(gradients, step_stats, scale, scale)

    def request_stop(self) -> None:
        """Have the report of the next update, on every rank, say that someone wants to stop."""
        overwrite(self.stop_request, 1.0)

    def report(self) -> UpdateReport:
        """Read the last update from the device, which waits for it to finish."""
        loss, grad_norm, scale, tokens, stop = self.last_update.asnumpy().tolist()
        return UpdateReport(
            loss, grad_norm, scale, int(tokens), stop > 0, *self.skips.asnumpy().tolist()
        )

    def counters(self) -> dict[str, Parameter]:
        """The state that a resume needs between two updates, beside weights and optimizer."""
        return {"updates": self.updates, "skips": self.skips}


def state_parameter(name: str, value: Any, dtype: Any = ms.float32) -> Parameter:
    return Parameter(Tensor(np.asarray(value), dtype), name=name, requires_grad=False)
