"""Converts between the generation settings of transformers and mindseq's decoding options."""

from __future__ import annotations

import logging
from typing import Any

from transformer.config.sections.decoding import DecodingConfig
from transformer.convert.huggingface.json_files import Settings
from transformer.model.saved_model import ModelCard
from transformer.model.spec import ModelSpec

logger = logging.getLogger(__name__)

# A decoder-only model may never generate an end token, so it gets this limit if it states none.
_DEFAULT_COMPLETION_LENGTH = 128
_DEFAULT_TOP_K = 50  # This is the default in transformers.
# mindseq does not have these settings. Each maps to the value at which it has no effect.
_UNSUPPORTED_SETTINGS = {
    "typical_p": 1,
    "min_p": 0,
    "encoder_no_repeat_ngram_size": 0,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "encoder_repetition_penalty": 1,
    "penalty_alpha": 0,
    "num_beam_groups": 1,
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "forced_decoder_ids": [],
}


def to_decoding_config(settings: Settings, spec: ModelSpec, origin: str) -> DecodingConfig:
    """Return the decoding options for a model's generation settings."""
    _warn_about_unsupported_settings(settings, origin)
    default_max_length = None if spec.has_encoder else _DEFAULT_COMPLETION_LENGTH
    banned_ids = [word[0] for word in settings.get("bad_words_ids") or [] if len(word) == 1]
    options = {
        "beam": settings.get("num_beams") or 1,
        "length_penalty": settings.get("length_penalty"),
        "length_measure": "plain",
        "early_stopping": settings.get("early_stopping") is True,
        "max_length": _output_length(settings, "max", spec) or default_max_length,
        "min_length": _output_length(settings, "min", spec),
        "no_repeat_ngram": settings.get("no_repeat_ngram_size"),
        "repetition_penalty": settings.get("repetition_penalty"),
        "forced_first_id": settings.get("forced_bos_token_id") if spec.has_encoder else None,
        "forced_end": settings.get("forced_eos_token_id") is not None,
        "banned_ids": [*banned_ids, *(settings.get("suppress_tokens") or [])],
    }
    if settings.get("do_sample"):
        options.update(
            sample=True,
            temperature=settings.get("temperature"),
            top_k=settings.get("top_k", _DEFAULT_TOP_K),
            top_p=settings.get("top_p"),
        )
    return DecodingConfig.model_validate(options)


def to_generation_settings(card: ModelCard) -> Settings:
    """Return the keys of generation_config.json for a model's decoding options."""
    decoding = card.decoding
    target = card.tokenizers.target
    banned_ids = {*decoding.banned_ids, *target.suppressed_ids()}
    repetition_penalty = decoding.repetition_penalty
    settings: Settings = {
        "num_beams": decoding.beam,
        "no_repeat_ngram_size": decoding.no_repeat_ngram,
        "repetition_penalty": None if repetition_penalty == 1 else repetition_penalty,
        "forced_bos_token_id": decoding.forced_first_id,
        "forced_eos_token_id": target.eos_id if decoding.forced_end else None,
        "suppress_tokens": sorted(token for token in banned_ids if token is not None) or None,
    }
    max_length = decoding.max_length or card.spec.max_positions
    if card.spec.has_encoder:  # In transformers, these lengths include the decoder's start token.
        settings["max_length"] = max_length + 1
        settings["min_length"] = decoding.min_length + 1 if decoding.min_length else 0
    else:
        settings["max_new_tokens"] = max_length
        settings["min_new_tokens"] = decoding.min_length or None
    if decoding.sample:
        settings.update(decoding.model_dump(include={"temperature", "top_k", "top_p"}))
        settings.update(do_sample=True, num_beams=1)
    elif decoding.beam > 1:
        settings["length_penalty"] = decoding.length_penalty
        settings["early_stopping"] = decoding.early_stopping
    return {key: value for key, value in settings.items() if value is not None}


def _output_length(settings: Settings, bound: str, spec: ModelSpec) -> Any:
    """Return the "min" or "max" number of output tokens that the settings state, if any."""
    if new_tokens := settings.get(f"{bound}_new_tokens"):
        return new_tokens
    length = settings.get(f"{bound}_length")
    start_tokens = 1 if spec.has_encoder else 0  # transformers counts the decoder's start token.
    return length - start_tokens if length else length


def _warn_about_unsupported_settings(settings: Settings, origin: str) -> None:
    unsupported = [
        key
        for key, neutral_value in _UNSUPPORTED_SETTINGS.items()
        if settings.get(key) not in (None, neutral_value)
    ]
    if any(len(word) > 1 for word in settings.get("bad_words_ids") or []):
        unsupported.append("bad_words_ids of several tokens")
    if unsupported:
        logger.warning(
            "%s has generation settings that mindseq does not apply: %s.",
            origin,
            ", ".join(unsupported),
        )
