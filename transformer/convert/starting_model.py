"""The model that a fine-tuning run starts from, and the keys of the config that it decides."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from transformer.config.schema import Config
from transformer.config.sections.model import FREE_MODEL_KEYS, ModelConfig
from transformer.convert.modelzoo import open_checkpoint, with_vocabulary
from transformer.convert.open_model import open_any_model
from transformer.model.lora import plan_finetuning
from transformer.model.saved_model import ModelCard, StoredModel
from transformer.utils.errors import UserError

_TOKENIZER_TRAINING = ("algorithm", "byte_fallback", "model", "source_model", "simplify_chinese")


def open_starting_model(config: Config, location: str | Path | None = None) -> StoredModel:
    """`finetune.model`, or the copy of it at `location`."""
    location = location or config.finetune.model or ""
    try:
        if str(location).endswith(".ckpt"):
            start = open_checkpoint(Path(location), config)
        else:
            start = with_vocabulary(
                open_any_model(location), config.tokenizer.vocab, config.tokenizer.codes
            )
    except UserError as error:
        raise UserError(f"finetune.model: {error}") from error
    if start.is_export:
        raise UserError(f"finetune.model: {location} is an export. Name a model or run folder.")
    return start.with_prefix(config.data.source_prefix)


def adopt_starting_model(config: Config, card: ModelCard) -> Config:
    """`config` with the starting model's shape, tokenizer and defaults. It may only repeat them."""
    spec, config = card.spec, config.model_copy(deep=True)
    own = spec.model_dump(include=set(ModelConfig.model_fields))
    stated = config.model.model_dump(exclude_unset=True)
    _refuse_changes("model", {key: stated[key] for key in stated.keys() - FREE_MODEL_KEYS}, own)
    config.model = ModelConfig(**{**own, **stated})

    sizes = {
        "vocab_size": spec.vocab_size,
        "source_vocab_size": spec.source_vocab_size,
        "joint": spec.source_vocab_size is None,
    }
    _refuse_changes("tokenizer", config.tokenizer.model_dump(exclude_unset=True), sizes)
    stated = config.tokenizer.model_dump(exclude_defaults=True, include=set(_TOKENIZER_TRAINING))
    for key in stated:
        raise UserError(
            f"tokenizer.{key} has no use: finetune.model brings its tokenizer. Remove it."
        )
    config.tokenizer = config.tokenizer.model_copy(update=sizes)

    config.decoding = card.decoding.with_keys(config.decoding.model_dump(exclude_unset=True))
    if config.training.r_drop and not config.model.has_dropout:
        raise UserError("training.r_drop needs model.dropout, or both passes are the same.")
    config.data.max_length = min(config.data.max_length, spec.max_positions)
    config.data.target_language = config.data.target_language or card.target_language
    config.data.bleu_tokenizer = config.data.bleu_tokenizer or card.bleu_tokenizer
    plan_finetuning(spec, config.finetune)  # only to check
    return config


def _refuse_changes(section: str, stated: dict[str, Any], own: dict[str, Any]) -> None:
    for key, value in stated.items():
        if own.get(key, value) != value:
            raise UserError(
                f"{section}.{key} is {value}, but finetune.model has {own[key]}. Remove that key."
            )
