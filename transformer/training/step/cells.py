"""The training cells, with the names and arguments that ModelZoo's users know.

Each takes the six inputs of `TransformerNetworkWithLoss`, sums gradients over the ranks when
MindSpore's parallel mode is data parallel, and skips an update that overflowed on any rank.

Their keywords: `clip` is "norm" (of each tensor), "global_norm", "value" or "none"; `clip_limit`
is 1 for the global norm and otherwise 5; `bucket_megabytes` is the size of one all-reduce.
"""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops

from transformer.kernels.basic_ops import cast, reshape, total
from transformer.runtime.device import overwrite
from transformer.training.step.update import UpdateCell, state_parameter


class TransformerTrainOneStepCell(UpdateCell):
    """One update a call, with the fixed loss scale `sens`. Returns the loss."""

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
        """Change the scale, also after the graph is compiled."""
        if not value > 0:
            raise ValueError(f"sens should be positive, not {value!r}")
        overwrite(self.sens, float(value))

    @ms.jit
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


class _LossScaleCell(UpdateCell):
    """Adds a loss scale that `scale_update_cell` moves, or that the input `sens` replaces."""

    def use_scale_update_cell(self, scale_update_cell: nn.Cell | None) -> None:
        self.scale_update_cell: Any = scale_update_cell
        self.is_scale_managed = scale_update_cell is not None
        start = 1.0 if scale_update_cell is None else scale_update_cell.get_loss_scale()
        self.loss_scale = state_parameter("loss_scale", float(start))

    def current_scale(self, sens: Tensor | None) -> Tensor:
        if sens is None:
            return self.loss_scale * 1.0  # a copy, as the parameter may change before we return
        return reshape(cast(sens, ms.float32), ())

    def adapt_scale(self, overflow: Tensor, sens: Tensor | None) -> Tensor:
        if sens is None and self.is_scale_managed:
            return ops.depend(overflow, self.scale_update_cell(self.loss_scale, overflow))
        return overflow

    def counters(self) -> dict[str, Parameter]:
        counters = super().counters()
        if self.is_scale_managed:
            counters["loss_scale"] = self.loss_scale
            for name, counter in self.scale_update_cell.parameters_and_names():
                counters[f"loss_scale.{name}"] = counter
        return counters


class TransformerTrainOneStepWithLossScaleCell(_LossScaleCell):
    """One update a call. Returns the loss, whether it overflowed, and the scale that it used."""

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
        self.use_scale_update_cell(scale_update_cell)

    @ms.jit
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
        return loss, self.adapt_scale(overflow, sens), scale


class TransformerTrainAccumulationAllReducePostWithLossScaleCell(_LossScaleCell):
    """One update every `accumulation_steps` calls; only that call talks to other ranks.

    Returns the mean loss and the overflow of this update's micro-batches so far, and the scale.
    On the last of them, loss and overflow cover all ranks.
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
            raise ValueError(f"enable_global_norm contradicts clip={clip!r}")
        clip = clip or ("global_norm" if enable_global_norm else "norm")
        super().__init__(network, optimizer, accumulation_steps, clip, clip_limit, bucket_megabytes)
        self.use_scale_update_cell(scale_update_cell)
        self.accumulation_steps = accumulation_steps
        self.accumulators = self.weights.clone(prefix="accumulator", init="zeros")
        for accumulator in self.accumulators:
            accumulator.requires_grad = False
        self.step_stats = state_parameter("tally", [0.0] * 3)
        self.micro_step = state_parameter("micro_step", 0, ms.int32)
        self.one = Tensor(1.0, ms.float32)

    @ms.jit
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
        step = self.micro_step * 1
        gradients, loss, tokens = self.backward(source + target, scale, step)
        # Unscaled as they are added, since `sens` may differ between micro-batches.
        unscale = 1.0 / scale
        sums = tuple(
            [self.accumulators[at] + gradients[at] * unscale for at in range(len(gradients))]
        )
        overflowed = self.monitor.overflowed(loss + total(self.squared_norms(*sums)), sums)
        step_stats = self.step_stats + ops.stack([tokens, loss * tokens, overflowed])

        if step + 1 >= self.accumulation_steps:
            loss, overflow = self.update(sums, step_stats, self.one, scale)
            overflow = self.adapt_scale(overflow, sens)
            # Cleared by assignment, since inf times 0 is NaN.
            self._keep(
                tuple([ops.zeros_like(one) for one in sums]), ops.zeros_like(step_stats), self.zero
            )
        else:
            self._keep(sums, step_stats, step + 1)
            tokens, loss_sum, overflows = ops.unstack(step_stats)
            loss, overflow = loss_sum / ops.maximum(tokens, 1.0), overflows > 0
        return loss, overflow, scale

    def _keep(self, sums: tuple[Tensor, ...], step_stats: Tensor, next_step: Tensor) -> Tensor:
        for index in range(len(sums)):
            ops.assign(self.accumulators[index], sums[index])
        ops.assign(self.step_stats, step_stats)
        return ops.assign(self.micro_step, next_step)
