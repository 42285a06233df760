"""The callbacks that a config asks for."""

from __future__ import annotations

from transformer.config.registry import builder_of
from transformer.config.schema import Config
from transformer.training.callbacks.base import Callback
from transformer.training.callbacks.samples_and_snapshots import SuiteRunner


def build_callbacks(config: Config) -> dict[str, Callback]:
    """By a key that holds their name, so that none gets the stored state of another kind."""
    # The suite is first, so that the others see its scores.
    callbacks: dict[str, Callback] = (
        {"suite": SuiteRunner(config.evaluation)} if config.evaluation.tasks else {}
    )
    for label, options in config.callbacks.items():
        callbacks[f"{options.name}:{label}"] = builder_of(options)(options)
    return callbacks
