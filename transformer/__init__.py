"""Train, evaluate and export sequence-to-sequence Transformers with MindSpore."""

from __future__ import annotations

import importlib
from typing import Any

__version__ = "0.1.0"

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

__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
