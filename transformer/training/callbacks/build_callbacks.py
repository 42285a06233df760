"""Create the callbacks that a config lists."""

from __future__ import annotations

from transformer.config.registry import builder_of
from transformer.config.schema import Config
from transformer.training.callbacks.base import Callback
from transformer.training.callbacks.evaluation_suite import SuiteRunner


def build_callbacks(config: Config) -> dict[str, Callback]:
    """Return a dict of the callbacks. Checkpoints store their state under the same keys.

    A key includes the callback's name, so that a callback never gets the stored state of another
    kind of callback that had the same label.
    """
    callbacks: dict[str, Callback] = {}
    if config.evaluation.tasks:
        # The evaluation suite runs first, so that the other callbacks see its scores.
        callbacks["suite"] = SuiteRunner(config.evaluation)
    for label, options in config.callbacks.items():
        callbacks[f"{options.name}:{label}"] = builder_of(options)(options)
    return callbacks
