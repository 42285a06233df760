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
_APPLIED_SETTINGS = {
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens"),
    *("num_beams", "length_penalty", "early_stopping", "renormalize_logits"),
    *("do_sample", "temperature", "top_k", "top_p"),
    *("repetition_penalty", "no_repeat_ngram_size", "bad_words_ids", "suppress_tokens"),
    *("forced_bos_token_id", "forced_eos_token_id"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"),
    "cache_implementation",  # Only a quantized cache changes the output.
}
# These settings describe the file, or they change only the speed or the form of the results.
SETTINGS_WITHOUT_EFFECT = {
    *("transformers_version", "_from_model_config", "_commit_hash"),
    *("use_cache", "cache_config", "max_cache_len", "low_memory", "prefill_chunk_size"),
    *("compile_config", "disable_compile", "continuous_batching_config"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    "return_dict_in_generate",
}
# A warning names every other setting, unless it is turned off or has the default that is here.
_UNSUPPORTED_DEFAULTS = {
    "typical_p": 1,
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "num_assistant_tokens": 20,
    "num_assistant_tokens_schedule": "constant",
    "assistant_confidence_threshold": 0.4,
    "assistant_lookbehind": 10,
    "target_lookbehind": 10,
}
# Before generation_config.json existed, config.json could hold these and the applied settings.
_OLDER_UNSUPPORTED_SETTINGS = {
    *("typical_p", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "max_time", "sequence_bias"),
    *("encoder_repetition_penalty", "encoder_no_repeat_ngram_size", "num_return_sequences"),
    *("num_beam_groups", "diversity_penalty", "exponential_decay_length_penalty"),
    *("begin_suppress_tokens", "forced_decoder_ids", "force_words_ids", "remove_invalid_values"),
}


def settings_in_model_config(config: Settings) -> Settings:
    """Return the generation settings in the config.json of an older model."""
    keys = _APPLIED_SETTINGS | _OLDER_UNSUPPORTED_SETTINGS
    return {key: value for key, value in config.items() if key in keys}


def to_decoding_config(settings: Settings, spec: ModelSpec, origin: str) -> DecodingConfig:
    """Return the decoding options for a model's generation settings."""
    _warn_about_unsupported_settings(settings, spec, origin)
    default_max_length = None if spec.has_encoder else _DEFAULT_COMPLETION_LENGTH
    # transformers never counts an end token as a bad word.
    banned_ids = [
        word[0]
        for word in settings.get("bad_words_ids") or []
        if len(word) == 1 and word[0] not in _ids(settings, "eos_token_id")
    ]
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
        "renormalize": bool(settings.get("renormalize_logits")),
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
        "renormalize_logits": decoding.renormalize or None,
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


def _ids(settings: Settings, key: str) -> list[Any]:
    """Return a setting that may be one id or a list of ids, as a list."""
    value = settings.get(key)
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _warn_about_unsupported_settings(settings: Settings, spec: ModelSpec, origin: str) -> None:
    unsupported = [
        key
        for key, value in settings.items()
        if key not in _APPLIED_SETTINGS | SETTINGS_WITHOUT_EFFECT
        and value
        and value != _UNSUPPORTED_DEFAULTS.get(key)
    ]
    # Some values of the applied settings are not supported.
    if settings.get("early_stopping") == "never":
        unsupported.append('early_stopping "never"')
    if settings.get("cache_implementation") == "quantized":
        unsupported.append('cache_implementation "quantized"')
    if settings.get("do_sample") and (settings.get("num_beams") or 1) > 1:
        unsupported.append("num_beams together with do_sample")
    if _ids(settings, "forced_eos_token_id") not in ([], _ids(settings, "eos_token_id")[:1]):
        unsupported.append("a forced_eos_token_id other than the end token")
    if not spec.has_encoder:
        if settings.get("forced_bos_token_id") is not None:
            unsupported.append("forced_bos_token_id without an encoder")
        for bound in ("min", "max"):
            length = settings.get(f"{bound}_length") or 0
            if 0 < length < spec.max_positions and not settings.get(f"{bound}_new_tokens"):
                unsupported.append(f"counting the prompt in {bound}_length")
    if any(len(word) > 1 for word in settings.get("bad_words_ids") or []):
        unsupported.append("bad_words_ids of several tokens")
    if unsupported:
        logger.warning(
            "%s has generation settings that mindseq does not apply: %s.",
            origin,
            ", ".join(unsupported),
        )
