"""The network, optimizer and training cell that a configuration asks for, and their state."""

from __future__ import annotations

from typing import Any

import numpy as np
from mindspore import Parameter, Tensor, nn

from transformer.config.schema import Config
from transformer.runtime.backend import optimizer_kernel
from transformer.runtime.device import release_compiler_memory
from transformer.training.cells import (
    TransformerTrainAccumulationAllReducePostWithLossScaleCell,
    TransformerTrainOneStepCell,
    TransformerTrainOneStepWithLossScaleCell,
)
from transformer.training.checkpoints import Arrays
from transformer.training.loss import TransformerNetworkWithLoss
from transformer.training.optimizers.assembly import build_optimizer
from transformer.training.schedules import build_schedule
from transformer.training.update import UpdateCell


class Trainer:
    def __init__(self, config: Config, micro_batches: int, planned_updates: int) -> None:
        training = config.training
        self.network = TransformerNetworkWithLoss(config)
        self.model = self.network.transformer
        peak = training.optimizer.learning_rate
        self.schedule = build_schedule(training.schedule, peak, planned_updates)
        self.optimizer = build_optimizer(
            self.model, self.schedule, training.optimizer, optimizer_kernel(config)
        )
        self.cell = self._build_cell(config, micro_batches)
        self._is_compiled = False

    def update(self, micro_batches: list[Any]) -> None:
        """Start one update. On an NPU this returns before it is done."""
        if not self._is_compiled:
            self.cell.compile(*micro_batches[0])
            release_compiler_memory()  # before the first step takes its own
            self._is_compiled = True
        for batch in micro_batches:
            self.cell(*batch)

    def learning_rate(self) -> float:
        """That of the last update that was applied."""
        return float(self.optimizer.last_rate.asnumpy())

    def state_dict(self) -> dict[str, Arrays]:
        return {
            part: {name: np.array(parameter.asnumpy()) for name, parameter in named.items()}
            for part, named in self._parameters().items()
        }

    def load_state_dict(self, state: dict[str, Arrays]) -> None:
        for part, named in self._parameters().items():
            for name, parameter in named.items():
                # A loss scale that the checkpoint lacks starts afresh.
                if not name.startswith("loss_scale") or name in state[part]:
                    parameter.set_data(Tensor(state[part][name], parameter.dtype))

    def _parameters(self) -> dict[str, dict[str, Parameter]]:
        return {
            "model": self.model.trainable_weights(),
            "optimizer": self.optimizer.named_state(),
            "cell": self.cell.counters(),
        }

    def _build_cell(self, config: Config, micro_batches: int) -> UpdateCell:
        clip, scale = config.training.clip, config.training.loss_scale
        options: dict[str, Any] = {
            "clip": clip.name,
            "clip_limit": clip.limit,
            "bucket_megabytes": config.runtime.bucket_megabytes,
        }
        scaler = None
        if self.model.backend.precision == "fp16":
            scaler = nn.DynamicLossScaleUpdateCell(scale.initial, scale.factor, scale.window)
        if micro_batches > 1:
            return TransformerTrainAccumulationAllReducePostWithLossScaleCell(
                self.network, self.optimizer, scaler, micro_batches, **options
            )
        if scaler is not None:
            return TransformerTrainOneStepWithLossScaleCell(
                self.network, self.optimizer, scaler, **options
            )
        return TransformerTrainOneStepCell(self.network, self.optimizer, **options)
