"""Opens the model that fine-tuning starts from, and copies its settings into the config."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from transformer.config.loading import RUN_START
from transformer.config.schema import Config
from transformer.config.sections.data import DataConfig
from transformer.config.sections.model import FREE_MODEL_KEYS, ModelConfig
from transformer.convert.modelzoo import open_checkpoint, with_vocabulary
from transformer.convert.open_model import open_any_model
from transformer.convert.resizing import with_added_tokens, with_layers
from transformer.data.corpus_languages import common_language
from transformer.model.lora import plan_finetuning
from transformer.model.saved_model import ModelCard, StoredModel
from transformer.text.chat.chat_format import ChatOptions
from transformer.utils.errors import UserError

# These keys describe how to train or load a new tokenizer.
_NEW_TOKENIZER_KEYS = ("algorithm", "byte_fallback", "model", "source_model", "simplify_chinese")


def open_starting_model(config: Config, location: str | Path | None = None) -> StoredModel:
    """Open `finetune.model` with its new tokens and chosen layers, or else `location` as it is."""
    if location:
        return _open(config, location)
    stored = _open(config, config.finetune.model or "")
    if stored.folder.resolve() == Path(config.run_dir or "", RUN_START).resolve():
        return stored  # The run's own copy already has those tokens and layers.
    return with_added_tokens(with_layers(stored, config.finetune.layers), config)


def _open(config: Config, location: str | Path) -> StoredModel:
    try:
        if str(location).endswith(".ckpt"):
            stored = open_checkpoint(Path(location), config)
        else:
            stored = with_vocabulary(
                open_any_model(location), config.tokenizer.vocab, config.tokenizer.codes
            )
    except UserError as error:
        raise UserError(f"finetune.model: {error}") from error
    if stored.is_export:
        raise UserError(f"finetune.model: {location} is an export. Give a model or run folder.")
    return stored.with_prefix(config.data.source_prefix).with_chat(
        ChatOptions.read_from(config.data)
    )


def adopt_starting_model(config: Config, card: ModelCard) -> Config:
    """Return a copy of `config` with the starting model's shape, tokenizer and defaults.

    Raise a UserError if `config` asks for a different shape or tokenizer.
    """
    spec = card.spec
    config = config.model_copy(deep=True)
    model_values = spec.model_dump(include=set(ModelConfig.model_fields))
    stated = config.model.model_dump(include=config.model.model_fields_set)
    stated_shape = {key: stated[key] for key in stated.keys() - FREE_MODEL_KEYS}
    _refuse_changes("model", stated_shape, model_values)
    config.model = ModelConfig(**{**model_values, **stated})

    sizes = {
        "vocab_size": spec.vocab_size,
        "source_vocab_size": spec.source_vocab_size,
        "joint": spec.source_vocab_size is None,
    }
    _refuse_changes("tokenizer", config.tokenizer.model_dump(exclude_unset=True), sizes)
    stated = config.tokenizer.model_dump(exclude_defaults=True, include=set(_NEW_TOKENIZER_KEYS))
    for key in stated:
        raise UserError(
            f"tokenizer.{key} has no effect, because fine-tuning keeps the tokenizer of "
            "finetune.model. Remove that key."
        )
    config.tokenizer = config.tokenizer.model_copy(update=sizes)

    config.decoding = card.decoding.with_keys(config.decoding.model_dump(exclude_unset=True))
    if config.training.r_drop and not config.model.has_dropout:
        raise UserError(
            "training.r_drop needs model.dropout above 0. Without dropout, its two forward passes "
            "are the same."
        )
    config.data.max_length = min(config.data.max_length, spec.max_positions)
    _adopt_languages(config.data, card)
    config.data.bleu_tokenizer = config.data.bleu_tokenizer or card.bleu_tokenizer
    plan_finetuning(spec, config.finetune)  # This raises a UserError for a bad setting.
    return config


def _adopt_languages(data: DataConfig, card: ModelCard) -> None:
    """Fill in the languages that the config leaves out. They become the new model's defaults."""
    if card.takes_language("source"):
        common = common_language(data, "source")
        data.source_language = data.source_language or common or card.source_language
    common = common_language(data, "target") if card.takes_language("target") else None
    data.target_language = data.target_language or common or card.target_language


def _refuse_changes(section: str, stated: dict[str, Any], required: dict[str, Any]) -> None:
    """Raise a UserError if a key that the config states differs from the starting model's."""
    for key, value in stated.items():
        if required.get(key, value) != value:
            raise UserError(
                f"{section}.{key} is {value}, but finetune.model has {required[key]}. "
                "Remove that key."
            )
