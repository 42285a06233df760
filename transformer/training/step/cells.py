"""The public training cells, which have the names and arguments of the ModelZoo Transformer.

Each cell takes the six inputs of `TransformerNetworkWithLoss`. It sums the gradients over the ranks
when MindSpore's parallel mode is data parallel or hybrid parallel, and skips an update that
overflowed on any rank. Each also trains a network that the `parallel` section of its config splits.

All three cells take these keywords:

- `clip` is "norm" (the norm of each tensor), "global_norm", "value" or "none".
- `clip_limit` is the largest norm or value. Its default is 1 for "global_norm", and otherwise 5.
- `bucket_megabytes` is the size of the gradients that one all-reduce sends.
"""

from __future__ import annotations

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from transformer.kernels.basic_ops import cast, total
from transformer.runtime.device import overwrite
from transformer.runtime.jit import jit
from transformer.training.step.loss_scale import LossScalingCell
from transformer.training.step.state_parameter import state_parameter
from transformer.training.step.update import UpdateCell


class TransformerTrainOneStepCell(UpdateCell):
    """Make one update for each call, with the fixed loss scale `sens`, and return the loss."""

    def __init__(
        self,
        network: nn.Cell,
        optimizer: nn.Optimizer,
        sens: float = 1.0,
        *,
        clip: str = "norm",
        clip_limit: float | None = None,
        bucket_megabytes: float = 64.0,
    ) -> None:
        super().__init__(network, optimizer, 1, clip, clip_limit, bucket_megabytes)
        self.sens = state_parameter("sens", 1.0)
        self.set_sens(sens)

    def set_sens(self, value: float) -> None:
        """Set the loss scale. This also works after the graph is compiled."""
        if not value > 0:
            raise ValueError(f"sens should be positive, not {value!r}")
        overwrite(self.sens, float(value))

    @jit
    def construct(
        self,
        source_eos_ids: Tensor,
        source_eos_mask: Tensor,
        target_sos_ids: Tensor,
        target_sos_mask: Tensor,
        target_eos_ids: Tensor,
        target_eos_mask: Tensor,
    ) -> Tensor:
        source = (source_eos_ids, source_eos_mask)
        target = (target_sos_ids, target_sos_mask, target_eos_ids, target_eos_mask)
        return self.single_step(source + target, self.sens * 1.0)[0]


class TransformerTrainOneStepWithLossScaleCell(LossScalingCell):
    """Make one update for each call, with a loss scale that `scale_update_cell` adjusts.

    A call returns the loss, the overflow flag, and the loss scale that the update used.
    """

    def __init__(
        self,
        network: nn.Cell,
        optimizer: nn.Optimizer,
        scale_update_cell: nn.Cell | None = None,
        *,
        clip: str = "norm",
        clip_limit: float | None = None,
        bucket_megabytes: float = 64.0,
    ) -> None:
        super().__init__(network, optimizer, 1, clip, clip_limit, bucket_megabytes)
        self.init_loss_scale(scale_update_cell)

    @jit
    def construct(
        self,
        source_eos_ids: Tensor,
        source_eos_mask: Tensor,
        target_sos_ids: Tensor,
        target_sos_mask: Tensor,
        target_eos_ids: Tensor,
        target_eos_mask: Tensor,
        sens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        source = (source_eos_ids, source_eos_mask)
        target = (target_sos_ids, target_sos_mask, target_eos_ids, target_eos_mask)
        scale = self.current_scale(sens)
        loss, overflow = self.single_step(source + target, scale)
        return loss, self.adjust_scale(overflow, sens), scale


class TransformerTrainAccumulationAllReducePostWithLossScaleCell(LossScalingCell):
    """Accumulate the gradients of `accumulation_steps` calls, and then make one update.

    A call returns the mean loss, the overflow flag and the loss scale. The loss and the flag cover
    the micro-batches of the current update so far. Only the last call of an update communicates
    with the other data parallel ranks, so only then do the loss and the flag cover all ranks. Full
    sharding also exchanges weights and gradients in the earlier calls. On an NPU that does not
    saturate, the earlier calls report only an overflow of the loss.
    """

    def __init__(
        self,
        network: nn.Cell,
        optimizer: nn.Optimizer,
        scale_update_cell: nn.Cell | None = None,
        accumulation_steps: int = 8,
        enable_global_norm: bool = False,
        *,
        clip: str | None = None,
        clip_limit: float | None = None,
        bucket_megabytes: float = 64.0,
    ) -> None:
        if not isinstance(accumulation_steps, int) or accumulation_steps < 1:
            raise ValueError(f"accumulation_steps should be 1 or more, not {accumulation_steps!r}")
        if enable_global_norm and clip not in (None, "global_norm"):
            raise ValueError(
                f"enable_global_norm=True contradicts clip={clip!r}. Pass only one of the two."
            )
        clip = clip or ("global_norm" if enable_global_norm else "norm")
        super().__init__(network, optimizer, accumulation_steps, clip, clip_limit, bucket_megabytes)
        self.init_loss_scale(scale_update_cell)
        self.accumulation_steps = accumulation_steps
        self.accumulators = ms.ParameterTuple(
            state_parameter(f"accumulator.{index}", np.zeros(shape, np.float32))
            for index, shape in enumerate(self.gradient_shapes)
        )
        self.step_stats = state_parameter("tally", [0.0] * 3)
        self.micro_step = state_parameter("micro_step", 0, ms.int32)
        self.unit_divisor = Tensor(1.0, ms.float32)

    @jit
    def construct(
        self,
        source_eos_ids: Tensor,
        source_eos_mask: Tensor,
        target_sos_ids: Tensor,
        target_sos_mask: Tensor,
        target_eos_ids: Tensor,
        target_eos_mask: Tensor,
        sens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        source = (source_eos_ids, source_eos_mask)
        target = (target_sos_ids, target_sos_mask, target_eos_ids, target_eos_mask)
        scale = self.current_scale(sens)
        micro_step = self.micro_step * 1  # The product is a copy of the parameter.
        gradients, loss, tokens = self.backward(source + target, scale, micro_step)
        # The gradients are unscaled before they are added, because `sens` may differ between calls.
        unscale = 1.0 / scale
        sums = tuple(
            [
                self.accumulators[index] + cast(gradients[index], ms.float32) * unscale
                for index in range(len(gradients))
            ]
        )
        # An NPU takes no norms here. An inf stays in the sums until the update finds it, and a chip
        # that saturates has its float status.
        checked_value = loss
        if not self.graph_ops.uses_aclnn:
            checked_value = loss + total(self.gradient_buffers.squared_norms(sums))
        overflowed = self.monitor.overflowed(checked_value, sums)
        step_stats = self.step_stats + self.graph_ops.stack([tokens, loss * tokens, overflowed])

        if micro_step + 1 >= self.accumulation_steps:
            loss, overflow = self.update(sums, step_stats, self.unit_divisor, scale)
            overflow = self.adjust_scale(overflow, sens)
            # Multiplying by 0 would not clear the sums, because inf times 0 is NaN.
            zeros = tuple([ops.zeros_like(gradient_sum) for gradient_sum in sums])
            self._store(zeros, ops.zeros_like(step_stats), self.zero)
        else:
            self._store(sums, step_stats, micro_step + 1)
            tokens, loss_sum, overflows = self.graph_ops.unstack(step_stats)
            loss = loss_sum / ops.maximum(tokens, 1.0)
            overflow = overflows > 0
        return loss, overflow, scale

    def _store(self, sums: tuple[Tensor, ...], step_stats: Tensor, next_step: Tensor) -> Tensor:
        """Store the gradient sums, the statistics and the micro-step for the next call."""
        for index in range(len(sums)):
            self.graph_ops.assign(self.accumulators[index], sums[index])
        self.graph_ops.assign(self.step_stats, step_stats)
        return self.graph_ops.assign(self.micro_step, next_step)
