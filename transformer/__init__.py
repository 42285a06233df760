"""Train, evaluate and export sequence-to-sequence Transformers with MindSpore."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformer.config.loading import load_config
    from transformer.config.plugins import Options, register
    from transformer.errors import RunError, UserError
    from transformer.text.tokenizer import Tokenizer
    from transformer.training.callbacks.base import Callback
    from transformer.training.cells import (
        TransformerTrainAccumulationAllReducePostWithLossScaleCell,
        TransformerTrainOneStepCell,
        TransformerTrainOneStepWithLossScaleCell,
    )
    from transformer.training.loggers.base import Logger, MemoryLogger
    from transformer.training.loss import TransformerNetworkWithLoss, TransformerTrainingLoss
    from transformer.training.optimizers.rule import UpdateRule
    from transformer.training.run import train
    from transformer.training.schedules import Schedule
    from transformer.translator import Translation, Translator

__version__ = "0.2.0"

# Imported on first use: MindSpore takes seconds to load, and most mistakes show without it.
_MODULE_OF = {
    "UserError": "errors",
    "RunError": "errors",
    "load_config": "config.loading",
    "Translator": "translator",
    "Translation": "translator",
    "train": "training.run",
    "register": "config.plugins",
    "Options": "config.plugins",
    "Callback": "training.callbacks.base",
    "Logger": "training.loggers.base",
    "MemoryLogger": "training.loggers.base",
    "Schedule": "training.schedules",
    "Tokenizer": "text.tokenizer",
    "UpdateRule": "training.optimizers.rule",
    "TransformerTrainingLoss": "training.loss",
    "TransformerNetworkWithLoss": "training.loss",
    "TransformerTrainOneStepCell": "training.cells",
    "TransformerTrainOneStepWithLossScaleCell": "training.cells",
    "TransformerTrainAccumulationAllReducePostWithLossScaleCell": "training.cells",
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
