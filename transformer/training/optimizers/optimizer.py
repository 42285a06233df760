"""The optimizer of a run: a schedule, an update rule for each weight, and their moving average."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import mindspore as ms
from mindspore import Parameter, ParameterTuple, Tensor, nn, ops

from transformer.config.registry import builder_of
from transformer.config.sections.optimizers import MuonConfig, OptimizerConfig
from transformer.kernels import cpu_operators
from transformer.kernels.basic_ops import cast, reshape
from transformer.model.layer_factory import Linear
from transformer.model.transformer import Transformer
from transformer.runtime.device import overwrite
from transformer.training.optimizers.adam import Adam
from transformer.training.optimizers.groups import groups_of
from transformer.training.optimizers.muon import Muon
from transformer.training.optimizers.update_rule import UpdateRule
from transformer.training.step.clipping import Gradients
from transformer.training.step.update import state_parameter


class MovingAverage(nn.Cell):
    def __init__(self, weights: dict[str, Parameter], decay: float, kernel: str) -> None:
        super().__init__(auto_prefix=False)
        self.weights, self.least_share = ParameterTuple(weights.values()), 1 - decay
        self.averages = ParameterTuple(
            state_parameter(f"average.{name}", weight.asnumpy().copy())
            for name, weight in weights.items()
        )
        self.age = state_parameter("average_age", 0.0)  # in updates
        self.is_fused = kernel == "fused"
        if self.is_fused:
            self.operator = cpu_operators.optimizer_step("MoveAverages")

    def construct(self) -> Tensor:
        age = self.age + 1
        ops.assign(self.age, age)
        share = ops.maximum(1.0 / age, self.least_share)
        if self.is_fused:
            return self.operator(share, *(self.weights + self.averages))
        for at in range(len(self.weights)):
            average = self.averages[at]
            ops.assign(average, average + (self.weights[at] - average) * share)
        return share


class Optimizer(nn.Optimizer):
    """`schedule` gives the share of the peak. Its weights are those of `rules`, in their order."""

    takes_factors = True

    def __init__(self, rules: list[UpdateRule], schedule: nn.Cell, config: OptimizerConfig) -> None:
        super().__init__(schedule, [weight for rule in rules for weight in rule.weights])
        self.rules = nn.CellList(rules, auto_prefix=False)
        self.names = [name for rule in rules for name in rule.names]
        self.has_average = False
        self.ones = Tensor([1.0] * len(self.names), ms.float32)
        self.last_rate = state_parameter("last_rate", 0.0)
        self.peak = state_parameter("peak_rate", 0.0)
        self.peaks, self.decays, self.rates = (
            state_parameter(name, [0.0] * len(self.names)) for name in ("peaks", "decays", "rates")
        )
        self._config, self._groups = config, groups_of(self.names, config)
        self.scale_rates(1.0, {})

    def keep_average(self, decay: float, kernel: str) -> None:
        self.average = MovingAverage(dict(zip(self.names, self.parameters)), decay, kernel)
        self.has_average = True

    def scale_rates(self, of_all: float, of_some: Mapping[str, float]) -> None:
        """Set the factors on the configured learning rates, also after the graph is compiled."""
        config, peaks, decays = self._config, [], []
        for name, weight in zip(self.names, self.parameters):
            group = self._groups.get(name)
            peak = ((group and group.learning_rate) or config.learning_rate) * of_all
            decay = group.weight_decay if group else None
            decay = config.weight_decay * (weight.ndim > 1) if decay is None else decay
            peaks.append(peak * of_some.get(name, 1.0))
            decays.append(decay / peak if config.decay_by == "schedule" else decay)
        overwrite(self.peak, config.learning_rate * of_all)
        overwrite(self.peaks, peaks)
        overwrite(self.decays, decays)

    def construct(self, gradients: Gradients, factors: Tensor | None = None) -> Tensor:
        share = self.get_lr()
        ops.assign(self.last_rate, share * self.peak)
        count = cast(reshape(self.global_step, ()), ms.float32) + 1
        vectors = (self.ones if factors is None else factors, self.peaks * share, self.decays * 1.0)
        ops.assign(self.rates, vectors[1])
        start = 0
        for rule in self.rules:
            size = len(rule.weights)
            own = [ops.slice(vector, (start,), (size,)) for vector in vectors]
            rule(gradients[start : start + size], *own, count)
            start += size
        if self.has_average:
            self.average()
        return ops.assign_add(self.global_step, self.global_step_increase_tensor)

    def last_rates(self) -> dict[str, float]:
        """Each weight's, in the last update that was applied."""
        return dict(zip(self.names, self.rates.asnumpy().tolist()))

    def named_state(self) -> dict[str, Parameter]:
        of_rules = {name: one for rule in self.rules for name, one in rule.named_state().items()}
        if self.has_average:
            of_rules["average_age"] = self.average.age
        return {"applied_updates": self.global_step, "last_rate": self.last_rate, **of_rules}

    def named_averages(self) -> dict[str, Parameter]:
        return dict(zip(self.names, self.average.averages)) if self.has_average else {}


def build_optimizer(
    model: Transformer, schedule: Any, config: OptimizerConfig, kernel: str
) -> Optimizer:
    weights, rule = model.trainable_weights(), builder_of(config)
    rules: list[UpdateRule] = []
    if isinstance(config, MuonConfig):
        rule, blocks = Adam, _layer_matrices(model)
        if matrices := {name: weights.pop(name) for name in blocks}:
            rules.append(Muon(matrices, config, kernel, list(blocks.values())))
    if weights:
        rules.append(rule(weights, config, *[kernel] * (rule is Adam)))
    return Optimizer(rules, schedule, config)


def _layer_matrices(model: Transformer) -> dict[str, tuple[int, ...]]:
    """The trainable ones, each with the rows of the matrices stacked in it."""
    trainable = model.trainable_weights()
    return {
        f"{name}.{matrix}": cell.blocks if matrix == "weight" else getattr(cell, matrix).shape[:1]
        for name, cell in model.cells_and_names()
        for matrix in ("weight", "lora_a", "lora_b")
        if isinstance(cell, Linear) and f"{name}.{matrix}" in trainable
    }
