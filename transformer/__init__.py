"""Train, evaluate and export sequence-to-sequence Transformers with MindSpore."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformer.config.loading import load_config
    from transformer.config.plugins import Options, register
    from transformer.text.tokenizers.base import Tokenizer
    from transformer.training.callbacks.base import Callback
    from transformer.training.logging.base_logger import Logger
    from transformer.training.logging.memory_logger import MemoryLogger
    from transformer.training.optimizers.lr_schedules import Schedule
    from transformer.training.optimizers.update_rule import UpdateRule
    from transformer.training.step.cells import (
        TransformerTrainAccumulationAllReducePostWithLossScaleCell,
        TransformerTrainOneStepCell,
        TransformerTrainOneStepWithLossScaleCell,
    )
    from transformer.training.step.loss import TransformerNetworkWithLoss, TransformerTrainingLoss
    from transformer.training.train import train
    from transformer.translation.translator import Translation, Translator
    from transformer.utils.errors import RunError, UserError

__version__ = "0.2.0"

# Imported on first use: MindSpore takes seconds to load, and most mistakes show without it.
_MODULE_OF = {
    "UserError": "utils.errors",
    "RunError": "utils.errors",
    "load_config": "config.loading",
    "Translator": "translation.translator",
    "Translation": "translation.translator",
    "train": "training.train",
    "register": "config.plugins",
    "Options": "config.plugins",
    "Callback": "training.callbacks.base",
    "Logger": "training.logging.base_logger",
    "MemoryLogger": "training.logging.memory_logger",
    "Schedule": "training.optimizers.lr_schedules",
    "Tokenizer": "text.tokenizers.base",
    "UpdateRule": "training.optimizers.update_rule",
    "TransformerTrainingLoss": "training.step.loss",
    "TransformerNetworkWithLoss": "training.step.loss",
    "TransformerTrainOneStepCell": "training.step.cells",
    "TransformerTrainOneStepWithLossScaleCell": "training.step.cells",
    "TransformerTrainAccumulationAllReducePostWithLossScaleCell": "training.step.cells",
}

# Type checkers understand only a literal list.
__all__ = [
    "Callback",
    "Logger",
    "MemoryLogger",
    "Options",
    "RunError",
    "Schedule",
    "Tokenizer",
    "TransformerNetworkWithLoss",
    "TransformerTrainAccumulationAllReducePostWithLossScaleCell",
    "TransformerTrainOneStepCell",
    "TransformerTrainOneStepWithLossScaleCell",
    "TransformerTrainingLoss",
    "Translation",
    "Translator",
    "UpdateRule",
    "UserError",
    "load_config",
    "register",
    "train",
]


if not TYPE_CHECKING:  # A type checker that saw this function would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
