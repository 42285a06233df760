"""Which changes to a configuration a run can go on with."""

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
_WAY_OUT = "Undo the change, or start a new run with --run-dir."


def run_identity(config: Config, data: PreparedData) -> dict[str, Any]:
    """What a checkpoint records, so that a later start can be compared with it."""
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


def restore_requests(config: Config, identity: dict[str, Any]) -> Config:
    """Naming the value that the run derived, as its config.yaml does, is no change."""
    config = config.model_copy(deep=True)
    for key, derived in identity["derived"].items():
        section, name = key.split(".")
        if getattr(getattr(config, section), name) == derived:
            setattr(getattr(config, section), name, identity["recipe"].get(key))
    return config


def check_resumable(config: Config, recipe: dict[str, Any], identity: dict[str, Any]) -> None:
    """Refuse a change to the weights, the optimizer's state or the order of the data."""
    new, old = flatten(config.model_dump(mode="json")), identity["config"]
    old_recipe = with_defaults(identity["recipe"])
    # These two change the digest of the text too, and are then the better thing to name.
    is_read_alike = all(recipe[key] == old_recipe[key] for key in (MIX_KEY, GIVEN_TOKENIZER_KEY))
    if recipe["data.train"] != old_recipe["data.train"] and is_read_alike:
        raise UserError(
            f"cannot resume {config.run_dir}: the text of data.train has changed. {_WAY_OUT}"
        )
    if old.get("finetune.model") and not config.finetune.model:
        raise UserError(f"cannot resume {config.run_dir}: finetune.model was set. {_WAY_OUT}")
    old = {**flatten(Config().model_dump(mode="json")), **old}  # for keys that came later
    fixed = [(key, old.get(key), value) for key, value in new.items() if _is_fixed(key)] + [
        (key, old_recipe.get(key), value) for key, value in recipe.items()
    ]
    for key, before, now in fixed:
        if before != now:
            raise UserError(
                f"cannot resume {config.run_dir}: {key} was {before} and is now {now}. {_WAY_OUT}"
            )


def check_same_start(config: Config, own_copy: StoredModel) -> None:
    """`finetune.model` may have moved, but must be the same model."""
    before, now = own_copy.read_weights(), open_starting_model(config).read_weights()
    if before.keys() != now.keys() or not all(np.array_equal(before[one], now[one]) for one in now):
        raise UserError(
            f"cannot resume {config.run_dir}: finetune.model, {config.finetune.model}, is not the "
            f"model that it started from. {_WAY_OUT}"
        )


def check_same_tokens(data: PreparedData, identity: dict[str, Any]) -> None:
    if data.fingerprint != identity["fingerprint"]:
        raise UserError(
            "cannot resume: the run's data folder was prepared again and came out differently. "
            "Restore it from a copy, or start a new run with --run-dir."
        )


def log_changes(config: Config, identity: dict[str, Any]) -> None:
    new, old = flatten(config.model_dump(mode="json")), identity["config"]
    # A key that came with a later release, and was left alone, is no change.
    stated = flatten(config.model_dump(mode="json", exclude_defaults=True))
    for key in sorted((stated.keys() | old.keys()) - {"run_dir"}):
        if new.get(key) != old.get(key):
            logger.info("%s changes from %s to %s.", key, old.get(key), new.get(key))


def has_same_callbacks(config: Config, identity: dict[str, Any]) -> bool:
    both = (flatten(config.model_dump(mode="json")), identity["config"])
    now, before = ({key: one[key] for key in one if key.startswith("callbacks.")} for one in both)
    return now == before


def _is_fixed(key: str) -> bool:
    if key == "finetune.model":
        return False  # `check_same_start` compares the weights
    is_model_shape = key.startswith(("model.", "finetune.")) and key not in _FREE_MODEL_KEYS
    return is_model_shape or key in ("seed", *(f"training.optimizer.{one}" for one in STATE_KEYS))
