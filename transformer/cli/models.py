"""Opening the models that the flags or the config name."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from transformer.cli.flags import decoding_options
from transformer.config.loading import DEFAULT_CONFIG, stated_keys
from transformer.config.schema import Config
from transformer.convert.open_model import open_any_model
from transformer.decoding.options import search_options
from transformer.model.saved_model import ModelCard, StoredModel
from transformer.training.run_folder import RunFolder
from transformer.translation.translator import Translator


def with_decoding_flags(card: ModelCard, options: argparse.Namespace) -> ModelCard:
    """They become its defaults."""
    given = decoding_options(options)
    search_options(card, **given)  # only to check
    return dataclasses.replace(card, decoding=card.decoding.with_options(given))


def stated_decoding(options: argparse.Namespace, config: Config | None) -> dict[str, Any]:
    """The config's own decoding keys, which go before the defaults that a model carries."""
    if config is None:
        return {}
    keys = stated_keys(options.config or DEFAULT_CONFIG, options.set, "decoding")
    return config.decoding.model_dump(include=keys)


def load_translator(
    options: argparse.Namespace, stored: list[StoredModel], config: Config | None = None
) -> Translator:
    device = options.device or (config.device if config else "auto")
    return Translator.load(stored, device, options.precision or "auto")


def open_chosen_models(
    options: argparse.Namespace, config: Config | None = None
) -> list[StoredModel]:
    """`--model` or the config's run, with the prefix and the decoding keys that are asked for."""
    locations = options.model or [RunFolder(config.run_dir if config else None).path]
    return [open_as_asked(location, options, config) for location in locations]


def open_as_asked(
    location: str | Path, options: argparse.Namespace, config: Config | None
) -> StoredModel:
    stored = open_any_model(location)
    decoding = stored.card.decoding.with_keys(stated_decoding(options, config))
    stored = dataclasses.replace(stored, card=dataclasses.replace(stored.card, decoding=decoding))
    return stored.with_prefix(config.data.source_prefix if config else None).with_prefix(
        options.source_prefix
    )
