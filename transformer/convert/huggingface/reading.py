"""A Hugging Face folder or name as a stored model."""

from __future__ import annotations

import logging
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from transformer.config.sections.decoding import DecodingConfig
from transformer.convert.huggingface.families import ACTIVATIONS, FAMILIES, Family, Fields
from transformer.convert.huggingface.tensors import Tensors
from transformer.convert.huggingface.tokenizer_files import read_json, read_tokenizers
from transformer.model.saved_model import ModelCard, StoredModel
from transformer.model.spec import ModelSpec
from transformer.utils import hub
from transformer.utils.errors import UserError

logger = logging.getLogger(__name__)

CONFIG = "config.json"
OWN_KEY = "mindseq"  # in a config that we wrote: what transformers has no key for

_GENERATING = "(Model|ForConditionalGeneration)$"
_SPECIAL_ID = "(bos|eos|pad|decoder_start)_token_id"
_COMPLETION_LENGTH = 128  # for a model that names none, and may never end by itself
_THEIR_TOP_K = 50
_NEUTRAL = {  # generation settings that we lack, with the value at which they do nothing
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


def open_hub_model(name: str) -> StoredModel:
    _family(read_json(hub.download(name, hub.SETTINGS) / CONFIG), name)  # before the long download
    return open_folder(hub.download(name, hub.SETTINGS + hub.WEIGHTS_AND_TOKENIZER), name)


def open_folder(folder: Path, origin: str) -> StoredModel:
    config = read_json(folder / CONFIG)
    family = _family(config, origin)
    generation = read_json(folder / "generation_config.json", required=False)
    # Older models keep these settings in their config, which otherwise gives only special ids.
    ids = {key: value for key, value in config.items() if re.fullmatch(_SPECIAL_ID, key)}
    stated = {key: value for key, value in generation.items() if value is not None}
    settings = {**ids, **stated} if generation else config
    tensors = Tensors(folder, family, origin)
    try:
        fields = _fields(config, family, origin)
        spec = ModelSpec(**{**tensors.sharing(config), **family.preset, **fields})
        decoding = _decoding(settings, spec, origin)
    except ValidationError as error:
        finding = error.errors()[0]
        ours = str(finding["loc"][0]) if finding["loc"] else "its shape"
        raise UserError(
            f"{origin}: {family.keys.get(ours, [ours])[0]} cannot be used: {finding['msg']}."
        ) from None
    except TypeError as error:
        raise UserError(
            f"{origin}: a setting in its JSON files has the wrong type ({error})."
        ) from None
    weights = tensors.as_weights(spec)
    own = config.get(OWN_KEY) or {}
    tokenizers = read_tokenizers(folder, spec, settings, origin).with_prefix(own.get("prefix"))
    card = ModelCard(
        spec,
        tokenizers,
        decoding,
        own.get("target_language"),
        tuple(own.get("tags", ())),
        own.get("bleu_tokenizer"),
        own.get("strips_text") is True,
    )
    return StoredModel(folder, card, {}, False, lambda: weights)


def _family(config: Fields, origin: str) -> Family:
    kind, named = config.get("model_type"), config.get("architectures") or []
    family = FAMILIES.get(str(kind))
    # A model with no head, such as BartModel, gives its tied table as the output.
    if family is None or (named and not any(re.search(_GENERATING, str(one)) for one in named)):
        known = ", ".join(one.architecture for one in FAMILIES.values())
        raise UserError(
            f"{origin} has the architecture {', '.join(map(str, named)) or kind} (model_type "
            f"{kind}), which mindseq does not read. It reads {known}, and runs no code from a "
            "model's repository."
        )
    return family


def _fields(config: Fields, family: Family, origin: str) -> Fields:
    values = {theirs: config.get(theirs, default) for theirs, default in family.keys.values()}
    needed = {**family.required, **{key: values[twin] for key, twin in family.twins.items()}}
    for key, value in needed.items():
        if config.get(key, value) != value:
            raise UserError(f"{origin}: {key} is {config[key]}, and mindseq can only have {value}.")
    fields = {ours: values[theirs] for ours, (theirs, _) in family.keys.items()}
    if family is FAMILIES["t5"]:
        fields.update(_t5_fields(config, fields))
    if family is FAMILIES["gpt2"]:
        fields["ffn_size"] = fields["ffn_size"] or 4 * fields["hidden_size"]
    if family is FAMILIES["marian"] and config.get("share_encoder_decoder_embeddings") is False:
        fields.update(share_embeddings=False, source_vocab_size=fields["vocab_size"])
        fields["vocab_size"] = config.get("decoder_vocab_size") or fields["vocab_size"]
    if fields["activation"] not in ACTIVATIONS:
        raise UserError(f"{origin} has the activation {fields['activation']}, which mindseq lacks.")
    return {**fields, "activation": ACTIVATIONS[fields["activation"]]}


def _t5_fields(config: Fields, fields: Fields) -> Fields:
    kind = str(config.get("feed_forward_proj", "relu"))
    activation = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    attention_size = config.get("d_kv", 64) * fields["heads"]
    return {
        "decoder_layers": config.get("num_decoder_layers") or fields["encoder_layers"],
        "attention_size": None if attention_size == fields["hidden_size"] else attention_size,
        "activation": config.get("dense_act_fn", activation),
        "gated_ffn": kind.startswith("gated-"),
        "scale_output": config.get(
            "scale_decoder_outputs", config.get("tie_word_embeddings", True)
        ),
        "attention_dropout": fields["dropout"],
        "ffn_dropout": fields["dropout"],
        "wide_outputs": True,
    }


def _decoding(settings: Fields, spec: ModelSpec, origin: str) -> DecodingConfig:
    def length(kind: str) -> Any:  # theirs counts the decoder's start token
        whole = settings.get(f"{kind}_length")
        return settings.get(f"{kind}_new_tokens") or (whole and whole - spec.has_encoder)

    words = settings.get("bad_words_ids") or []
    lacking = [key for key, value in _NEUTRAL.items() if settings.get(key) not in (None, value)]
    lacking += ["bad_words_ids of several tokens"] * any(len(word) > 1 for word in words)
    ends = settings.get("eos_token_id")
    lacking += ["several eos_token_id"] * (isinstance(ends, list) and len(ends) > 1)
    if lacking:
        logger.warning("%s asks for %s, which mindseq does not apply.", origin, ", ".join(lacking))
    sampling = {key: settings.get(key) for key in ("temperature", "top_p")}
    sampling.update(sample=True, top_k=settings.get("top_k", _THEIR_TOP_K))
    return DecodingConfig.model_validate(
        {
            "beam": settings.get("num_beams") or 1,
            "length_penalty": settings.get("length_penalty"),
            "length_measure": "plain",
            "early_stopping": settings.get("early_stopping") is True,
            "max_length": length("max") or (None if spec.has_encoder else _COMPLETION_LENGTH),
            "min_length": length("min"),
            "no_repeat_ngram": settings.get("no_repeat_ngram_size"),
            "repetition_penalty": settings.get("repetition_penalty"),
            **(sampling if settings.get("do_sample") else {}),
            "forced_first_id": settings.get("forced_bos_token_id") if spec.has_encoder else None,
            "forced_end": settings.get("forced_eos_token_id") is not None,
            "banned_ids": [
                *(word[0] for word in words if len(word) == 1),
                *(settings.get("suppress_tokens") or []),
            ],
        }
    )
