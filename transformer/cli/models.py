"""Opens the models that the flags or the config name."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformer.cli.flags import chat_options, decoding_options
from transformer.config.loading import DEFAULT_CONFIG, stated_keys
from transformer.config.schema import Config
from transformer.config.sections.decoding import DecodingConfig
from transformer.convert.open_model import open_any_model
from transformer.decoding.options import search_options
from transformer.model.saved_model import ModelCard, StoredModel
from transformer.text.chat.chat_format import ChatOptions
from transformer.training.run_folder import RunFolder
from transformer.translation.translator import Translator
from transformer.utils.errors import RunError


def open_chosen_models(
    options: argparse.Namespace, config: Config | None = None, sets_languages: bool = True
) -> list[StoredModel]:
    """Open each model that `--model` names, or else the model of the config's run."""
    locations = options.model or [RunFolder(config.run_dir if config else None).path]
    models = [open_with_overrides(location, options, config) for location in locations]
    if not sets_languages:
        return models
    languages = options.source_language, options.target_language
    return [stored.with_languages(*languages) for stored in models]


def open_with_overrides(
    location: str | Path, options: argparse.Namespace, config: Config | None
) -> StoredModel:
    """Open a model, and apply the config's decoding keys and prompt keys, and then the flags."""
    stored = open_any_model(location)
    stored = with_decoding(stored, stored.card.decoding.with_keys(stated_decoding(options, config)))
    stored = stored.with_prefix(config.data.source_prefix if config else None)
    if config:
        stored = stored.with_chat(ChatOptions.read_from(config.data))
    return stored.with_prefix(options.source_prefix).with_chat(chat_options(options))


def stated_decoding(options: argparse.Namespace, config: Config | None) -> dict[str, Any]:
    """Return the decoding keys that the user's config or `--set` states.

    Only these keys override the defaults that a model stores.
    """
    if config is None:
        return {}
    keys = stated_keys(options.config or DEFAULT_CONFIG, options.set, "decoding")
    return config.decoding.model_dump(include=keys)


def with_decoding(stored: StoredModel, decoding: DecodingConfig) -> StoredModel:
    """Return a copy of the model with other default decoding options."""
    return dataclasses.replace(stored, card=dataclasses.replace(stored.card, decoding=decoding))


def with_decoding_flags(card: ModelCard, options: argparse.Namespace) -> ModelCard:
    """Return a copy of the `ModelCard` whose decoding defaults are set from the flags."""
    overrides = decoding_options(options)
    search_options(card, **overrides)  # This raises a UserError for a bad option.
    return dataclasses.replace(card, decoding=card.decoding.with_options(overrides))


def load_translator(
    options: argparse.Namespace, models: list[StoredModel], config: Config | None = None
) -> Translator:
    """Load the models with `--device` and `--precision`. The device defaults to the config's."""
    device = options.device or (config.device if config else "auto")
    cache_megabytes = getattr(options, "cache_megabytes", None)  # `score` keeps no cache.
    return Translator.load(
        models,
        device,
        options.precision or "auto",
        cache_megabytes=cache_megabytes,
        tensor_parallel=options.tensor_parallel,
    )


@contextlib.contextmanager
def interrupt_on_failure(translator: Translator) -> Iterator[None]:
    """Raise the error of a rank that fails, also while this block only waits for its input."""
    failures: list[RunError] = []
    is_in_block = True

    def raise_failure(*_: object) -> None:
        if failures and is_in_block:
            raise failures[0]

    def interrupt(error: RunError) -> None:
        failures.append(error)
        if is_in_block and len(failures) == 1:
            signal.pthread_kill(main_thread, signal.SIGUSR1)

    main_thread = threading.get_ident()
    previous_handler = signal.signal(signal.SIGUSR1, raise_failure)
    try:
        translator.searcher.on_failure(interrupt)
        yield
    finally:
        is_in_block = False
        signal.signal(signal.SIGUSR1, previous_handler)
