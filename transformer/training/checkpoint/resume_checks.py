"""Decide whether a run can be resumed after its config, its data or its model has changed."""

from __future__ import annotations

import logging
from typing import Any

import numpy as np

from transformer.config.fields import flatten
from transformer.config.schema import Config
from transformer.config.sections.model import FREE_MODEL_KEYS
from transformer.config.sections.optimizers import STATE_KEYS
from transformer.convert.starting_model import open_starting_model
from transformer.data.prepare.preparation import GIVEN_TOKENIZER_KEY, MIX_KEY, with_defaults
from transformer.data.prepared import PreparedData
from transformer.model.saved_model import StoredModel
from transformer.utils.errors import UserError

logger = logging.getLogger(__name__)

_FREE_MODEL_KEYS = tuple(f"model.{key}" for key in FREE_MODEL_KEYS)
_ADVICE = "Undo the change, or start a new run with --run-dir."


def run_identity(config: Config, data: PreparedData) -> dict[str, Any]:
    """Return the facts about a run that a checkpoint stores, to detect changes on resuming."""
    return {
        "config": flatten(config.model_dump(mode="json")),
        "recipe": data.recipe,
        "fingerprint": data.fingerprint,
        "derived": {
            "tokenizer.vocab_size": data.tokenizers.target.vocab_size,
            "tokenizer.source_vocab_size": data.tokenizers.source.vocab_size,
            "data.row_length": data.row_length,
        },
    }


def undo_derived_values(config: Config, identity: dict[str, Any]) -> Config:
    """Return `config` with the user's original values in place of those that the run derived.

    A run's own config.yaml holds the derived values, and resuming with it must count as no change.
    """
    config = config.model_copy(deep=True)
    for key, derived in identity["derived"].items():
        section, name = key.split(".")
        if getattr(getattr(config, section), name) == derived:
            setattr(getattr(config, section), name, identity["recipe"].get(key))
    return config


def check_resumable(config: Config, recipe: dict[str, Any], identity: dict[str, Any]) -> None:
    """Raise a UserError for a change to the model, the optimizer's state or the data order."""
    new, old = flatten(config.model_dump(mode="json")), identity["config"]
    old_recipe = with_defaults(identity["recipe"])
    # These two keys also change the digest of the text. If they differ, the message names them.
    is_read_alike = all(recipe[key] == old_recipe[key] for key in (MIX_KEY, GIVEN_TOKENIZER_KEY))
    if recipe["data.train"] != old_recipe["data.train"] and is_read_alike:
        raise UserError(
            f"cannot resume {config.run_dir}: the text of data.train has changed. {_ADVICE}"
        )
    if old.get("finetune.model") and not config.finetune.model:
        raise UserError(
            f"cannot resume {config.run_dir}: finetune.model was set when the run started, but "
            f"is not set now. {_ADVICE}"
        )
    old = {**flatten(Config().model_dump(mode="json")), **old}  # Later releases added keys.
    fixed = [(key, old.get(key), value) for key, value in new.items() if _is_fixed(key)] + [
        (key, old_recipe.get(key), value) for key, value in recipe.items()
    ]
    for key, before, now in fixed:
        if before != now:
            raise UserError(
                f"cannot resume {config.run_dir}: {key} was {before} and is now {now}. {_ADVICE}"
            )


def check_same_start(config: Config, run_copy: StoredModel) -> None:
    """Raise a UserError unless `finetune.model` has the same weights as `run_copy`.

    The path of the model may have changed.
    """
    before, now = run_copy.read_weights(), open_starting_model(config).read_weights()
    if before.keys() != now.keys() or not all(
        np.array_equal(before[name], now[name]) for name in now
    ):
        raise UserError(
            f"cannot resume {config.run_dir}: finetune.model, {config.finetune.model}, is not the "
            f"model that the run started from. {_ADVICE}"
        )


def check_same_tokens(data: PreparedData, identity: dict[str, Any]) -> None:
    """Raise a UserError if the prepared data is not the data that the run was trained on."""
    if data.fingerprint != identity["fingerprint"]:
        raise UserError(
            "cannot resume: the run's data folder was prepared again, and its content has changed. "
            "Restore it from a copy, or start a new run with --run-dir."
        )


def log_changes(config: Config, identity: dict[str, Any]) -> None:
    """Log each config key whose value differs from the one in the checkpoint."""
    new, old = flatten(config.model_dump(mode="json")), identity["config"]
    # A key that a later release added, and that still has its default, is not a change.
    stated = flatten(config.model_dump(mode="json", exclude_defaults=True))
    for key in sorted((stated.keys() | old.keys()) - {"run_dir"}):
        if new.get(key) != old.get(key):
            logger.info("%s changes from %s to %s.", key, old.get(key), new.get(key))


def has_same_callbacks(config: Config, identity: dict[str, Any]) -> bool:
    def callback_keys(flat_config: dict[str, Any]) -> dict[str, Any]:
        # A key that a later release added is None, and that is no change.
        return {
            key: value
            for key, value in flat_config.items()
            if key.startswith("callbacks.") and value is not None
        }

    return callback_keys(flatten(config.model_dump(mode="json"))) == callback_keys(
        identity["config"]
    )


def _is_fixed(key: str) -> bool:
    """Return whether a config key must keep its value for the whole run."""
    if key == "finetune.model":
        return False  # `check_same_start` compares the weights instead.
    is_model_shape = key.startswith(("model.", "finetune.")) and key not in _FREE_MODEL_KEYS
    return is_model_shape or key in ("seed", *(f"training.optimizer.{name}" for name in STATE_KEYS))
