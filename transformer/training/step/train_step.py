"""The network, optimizer and training cell that a configuration asks for, and their state."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from mindspore import Parameter, nn

from transformer.config.lengths import Units
from transformer.config.schema import Config
from transformer.model.lora import merge_trained
from transformer.runtime.backend import optimizer_kernel
from transformer.runtime.device import overwrite, release_compiler_memory
from transformer.training.checkpoint.folder import Arrays
from transformer.training.optimizers.lr_schedules import build_schedule
from transformer.training.optimizers.optimizer import build_optimizer
from transformer.training.step.cells import (
    TransformerTrainAccumulationAllReducePostWithLossScaleCell,
    TransformerTrainOneStepCell,
    TransformerTrainOneStepWithLossScaleCell,
)
from transformer.training.step.loss import TransformerNetworkWithLoss
from transformer.training.step.update import UpdateCell
from transformer.utils.errors import UserError
from transformer.utils.tensor_files import LazyTensors


class TrainStep:
    def __init__(
        self, config: Config, micro_batches: int, planned_updates: int, units: Units | None = None
    ) -> None:
        training = config.training
        self.network = TransformerNetworkWithLoss(config)
        self.model = self.network.transformer
        self.units = units = units or Units(planned_updates, training.tokens_per_update)
        self.schedule, kernel = (
            build_schedule(training, units, planned_updates),
            optimizer_kernel(config),
        )
        self.optimizer = build_optimizer(self.model, self.schedule, training.optimizer, kernel)
        if training.moving_average:
            self.optimizer.keep_average(training.moving_average, kernel)
        self.cell = self._build_cell(config, micro_batches)
        self._is_compiled, self._adapter_scale = False, config.finetune.lora.scale
        self._holds_average = False  # While true, the weights and their averages are swapped.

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
        """Each tensor is fetched when it is asked for, so read them before the next update."""
        return {part: _as_arrays(named) for part, named in self._parameters().items()}

    def load_state_dict(self, state: Mapping[str, Arrays]) -> None:
        state = {"average": state["model"], **state}  # one that is new starts at the weights
        for part, named in self._parameters().items():
            for name, parameter in named.items():
                if name.startswith(("loss_scale", "average_age")) and name not in state[part]:
                    continue  # it starts afresh
                array = state[part].get(name)
                if array is None or array.size != parameter.size:
                    raise UserError(
                        f"cannot resume: the checkpoint has no {name} of the shape that the {part} "
                        "now needs. Undo the change, or start a new run with --run-dir."
                    )
                overwrite(parameter, array)

    def evaluation_weights(self) -> Mapping[str, np.ndarray]:
        """The whole model, with the moving average if there is one. Arrays may be no copies."""
        averages = {} if self._holds_average else self.optimizer.named_averages()
        current = _as_arrays({**self.model.named_weights(), **averages})
        plain = LazyTensors(self.model.spec.weight_shapes(), current.__getitem__)
        return merge_trained(plain, current, self._adapter_scale)

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Within it the model holds the moving average, if there is one."""
        if self._holds_average:
            yield
            return
        weights, averages = self.model.trainable_weights(), self.optimizer.named_averages()

        def swap(name: str) -> None:  # One tensor at a time, so that the model is never copied.
            weight = np.array(weights[name].asnumpy())
            overwrite(weights[name], averages[name].asnumpy())
            overwrite(averages[name], weight)

        with contextlib.ExitStack() as undo:
            for name in averages:
                swap(name)
                undo.callback(swap, name)
            self._holds_average = True
            undo.callback(setattr, self, "_holds_average", False)
            yield

    def _parameters(self) -> dict[str, dict[str, Parameter]]:
        parts = {
            "model": self.model.trainable_weights(),
            "average": self.optimizer.named_averages(),
            "optimizer": self.optimizer.named_state(),
            "cell": self.cell.counters(),
        }
        return {name: part for name, part in parts.items() if part}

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


def _as_arrays(parameters: Mapping[str, Parameter]) -> Arrays:
    """On a CPU, the arrays share the parameters' memory."""
    return LazyTensors(parameters, lambda name: parameters[name].asnumpy())
