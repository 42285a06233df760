"""The optimizer of a run: a schedule, and an update rule for each weight."""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops

from transformer.config.schema import MuonConfig, OptimizerConfig
from transformer.kernels.basic import cast, reshape
from transformer.model.parts import Linear
from transformer.model.transformer import Transformer
from transformer.training.clipping import Gradients
from transformer.training.optimizers.adam import Adam
from transformer.training.optimizers.muon import Muon
from transformer.training.optimizers.rule import UpdateRule
from transformer.training.update import state_parameter


class Optimizer(nn.Optimizer):
    takes_factors = True

    def __init__(self, rules: list[UpdateRule], schedule: nn.Cell, decays: list[float]) -> None:
        super().__init__(schedule, [weight for rule in rules for weight in rule.weights])
        self.rules = nn.CellList(rules, auto_prefix=False)
        self.decays, self.ones = Tensor(decays, ms.float32), Tensor([1.0] * len(decays), ms.float32)
        self.last_rate = state_parameter("last_rate", 0.0)

    def construct(self, gradients: Gradients, factors: Tensor | None = None) -> Tensor:
        rate = self.get_lr()
        ops.assign(self.last_rate, rate)
        count = cast(reshape(self.global_step, ()), ms.float32) + 1
        vectors = (self.ones if factors is None else factors, self.ones * rate, self.decays)
        start = 0
        for rule in self.rules:
            size = len(rule.weights)
            own = [ops.slice(vector, (start,), (size,)) for vector in vectors]
            rule(gradients[start : start + size], *own, count)
            start += size
        return ops.assign_add(self.global_step, self.global_step_increase_tensor)

    def named_state(self) -> dict[str, Parameter]:
        of_rules = {name: one for rule in self.rules for name, one in rule.named_state().items()}
        return {"applied_updates": self.global_step, "last_rate": self.last_rate, **of_rules}


def build_optimizer(
    model: Transformer, schedule: Any, config: OptimizerConfig, kernel: str
) -> Optimizer:
    weights = model.trainable_weights()
    rules: list[UpdateRule] = []
    if isinstance(config, MuonConfig) and (blocks := _layer_matrices(model)):
        matrices = {name: weights.pop(name) for name in blocks}
        rules.append(Muon(matrices, config, kernel, list(blocks.values())))
    if weights:
        rules.append(Adam(weights, config, kernel))
    decay = getattr(config, "weight_decay", 0.0)
    return Optimizer(
        rules, schedule, [decay * (one.ndim > 1) for rule in rules for one in rule.weights]
    )


def _layer_matrices(model: Transformer) -> dict[str, int]:
    """The trainable ones, each with the number of matrices stacked in it."""
    trainable = model.trainable_weights()
    return {
        f"{name}.{matrix}": cell.blocks if matrix == "weight" else 1
        for name, cell in model.cells_and_names()
        for matrix in ("weight", "lora_a", "lora_b")
        if isinstance(cell, Linear) and f"{name}.{matrix}" in trainable
    }
