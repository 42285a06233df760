"""A model as a folder that transformers loads and CTranslate2 converts."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from transformer import __version__
from transformer.convert.huggingface.families import ACTIVATIONS, FAMILIES, Fields
from transformer.convert.huggingface.reading import CONFIG, OWN_KEY, open_folder
from transformer.convert.huggingface.tensors import write_their_tensors
from transformer.convert.huggingface.tokenizer_files import TOKENIZER_FILES, write_tokenizers
from transformer.model.saved_model import ModelCard
from transformer.model.spec import ModelSpec
from transformer.text.tokenizers.huggingface import HubTokenizer, MarianTokenizer
from transformer.text.tokenizers.modelzoo import ModelZooTokenizer
from transformer.text.tokenizers.sentence_piece import SentencePiece
from transformer.utils.errors import RunError, UserError
from transformer.utils.files import staged_folder, write_json

logger = logging.getLogger(__name__)

_ZEROS_WILL_DO = ("attention_bias", "ffn_bias")
_PROBES = ["Two men, 3 dogs and a café.", "  It's 你好，世界 🙂\t(x)  "]


def export_huggingface(card: ModelCard, weights: Mapping[str, np.ndarray], folder: Path) -> str:
    """Returns the architecture. Nothing in `folder` changes unless it reads back as the model."""
    kind = choose_family(card)
    family, target = FAMILIES[kind], card.tokenizers.target
    spec = card.spec.model_copy(update={key: family.preset[key] for key in _ZEROS_WILL_DO})
    # In T5 that key also says whether the output is scaled.
    is_tied = spec.scale_output if kind == "t5" else spec.tie_output
    # CTranslate2 starts Pegasus's decoder with the padding token.
    pad_id = target.bos_id if kind == "pegasus" else target.pad_id
    ids = {"eos_token_id": target.eos_id, "pad_token_id": pad_id}
    ids["bos_token_id"] = [*target.opening, target.bos_id][0]
    if spec.has_encoder:
        ids["decoder_start_token_id"] = target.bos_id
    own = {"version": __version__, "prefix": card.tokenizers.source.prefix, "tags": card.tags}
    config = {
        "model_type": kind,
        "architectures": [family.architecture],
        **_config_keys(kind, spec),
        **ids,
        "is_encoder_decoder": spec.has_encoder,
        "tie_word_embeddings": is_tied,
        OWN_KEY: {
            **own,
            "target_language": card.target_language,
            "bleu_tokenizer": card.bleu_tokenizer,
            "strips_text": card.strips_text,
        },
    }
    with staged_folder(folder, CONFIG) as staging:
        write_their_tensors(staging, family, spec, weights, is_tied)
        write_tokenizers(staging, card.tokenizers, spec.max_positions, pad_id)
        write_json(staging / "generation_config.json", {**ids, **_generation_keys(card)})
        write_json(staging / CONFIG, config)
        _check(staging, card, weights, folder)
        stale = [name for name in TOKENIZER_FILES if not (staging / name).exists()]
    for name in stale:  # of an earlier export of another family, which would be read in their place
        (folder / name).unlink(missing_ok=True)
    if kind == "marian" and weights["target_embedding"][target.bos_id].any():
        logger.warning(
            "CTranslate2 starts Marian from a zero embedding, and this model's is not zero, so it "
            "will differ a little there. finetune.freeze: ['*embedding'] keeps it as it was."
        )
    if own["prefix"]:
        logger.warning("transformers adds no prefix: put %r before each source.", own["prefix"])
    return family.architecture


def choose_family(card: ModelCard, way_out: str = "Export it with --format mindir") -> str:
    obstacles = {kind: _obstacles(kind, card) for kind in FAMILIES}
    if isinstance(card.tokenizers.source, MarianTokenizer):
        obstacles = {"marian": obstacles["marian"]}
    else:  # whose converters count on its own kind of vocabulary
        del obstacles["marian"]
    nearest = min(obstacles, key=lambda kind: len(obstacles[kind]))
    if obstacles[nearest]:
        raise UserError(
            f"no stock architecture of transformers fits this model. The nearest is "
            f"{FAMILIES[nearest].architecture}, but {'; '.join(obstacles[nearest])}. "
            f"{way_out}."
        )
    return nearest


def _obstacles(kind: str, card: ModelCard) -> list[str]:
    spec, source = card.spec, card.tokenizers.source
    found = [
        f"model.{key} is {getattr(spec, key)} where that needs {needed}"
        for key, needed in FAMILIES[kind].preset.items()
        if getattr(spec, key) != needed and not (key in _ZEROS_WILL_DO and needed)
    ]
    rules = {
        "model.encoder_layers is 0": kind != "gpt2" and not spec.has_encoder,
        "model.tie_output is false with model.scale_output": spec.scale_output
        and not spec.tie_output,
        "model.kv_heads groups the heads": spec.attention_heads.group > 1,
        "model.logit_scale or logit_soft_cap is set": spec.logit_shape != (1, 0),
        "tokenizer.joint is false": kind != "marian" and not card.tokenizers.is_joint,
        "model.share_embeddings is false": kind not in ("marian", "t5")
        and not spec.share_embeddings,
        "tokenizer.simplify_chinese folds the source": source.simplify_chinese,
        "tokenizer.vocab is a list of pieces": isinstance(source, ModelZooTokenizer),
        f"tokenizer.name is {source.kind}": not isinstance(
            source, (ModelZooTokenizer, SentencePiece, HubTokenizer, MarianTokenizer)
        ),
    }
    return found + [rule for rule, is_broken in rules.items() if is_broken]


def _config_keys(kind: str, spec: ModelSpec) -> Fields:
    family = FAMILIES[kind]
    activation = next(theirs for theirs, ours in ACTIVATIONS.items() if ours == spec.activation)
    values = {**spec.model_dump(), "activation": activation}
    keys = {theirs: values[ours] for ours, (theirs, _) in family.keys.items()}
    keys.update({key: keys[twin] for key, twin in family.twins.items()})
    if kind == "t5":
        name = "gelu" if spec.gated_ffn and activation == "gelu_new" else activation
        keys["feed_forward_proj"] = "gated-" * spec.gated_ffn + name
        keys.update(
            d_kv=spec.head_size, num_decoder_layers=spec.decoder_layers, dense_act_fn=activation
        )
    elif kind == "marian":
        keys["vocab_size"] = spec.source_vocab_size or spec.vocab_size
        keys["decoder_vocab_size"] = spec.vocab_size
        keys["share_encoder_decoder_embeddings"] = spec.share_embeddings
    if (
        family.twins
    ):  # CTranslate2 reads the first two; the last has a default that is no id of ours
        keys["normalize_before"] = spec.norm_position == "pre"
        keys["normalize_embedding"] = spec.embedding_norm
        keys["forced_eos_token_id"] = None
    return keys


def _generation_keys(card: ModelCard) -> Fields:
    decoding, spec, target = card.decoding, card.spec, card.tokenizers.target
    banned = [one for one in {*decoding.banned_ids, *target.suppressed_ids()} if one is not None]
    longest = decoding.max_length or spec.max_positions
    keys: Fields = {
        "num_beams": decoding.beam,
        "no_repeat_ngram_size": decoding.no_repeat_ngram,
        "repetition_penalty": None
        if decoding.repetition_penalty == 1
        else decoding.repetition_penalty,
        "forced_bos_token_id": decoding.forced_first_id,
        "forced_eos_token_id": target.eos_id if decoding.forced_end else None,
        "suppress_tokens": sorted(banned) or None,
    }
    if spec.has_encoder:  # their lengths count the start token
        keys.update(
            max_length=longest + 1, min_length=decoding.min_length and decoding.min_length + 1
        )
    else:
        keys.update(max_new_tokens=longest, min_new_tokens=decoding.min_length or None)
    if decoding.sample:
        keys.update(
            decoding.model_dump(include={"temperature", "top_k", "top_p"}),
            do_sample=True,
            num_beams=1,
        )
    elif decoding.beam > 1:
        keys.update(length_penalty=decoding.length_penalty, early_stopping=decoding.early_stopping)
    return {key: value for key, value in keys.items() if value is not None}


def _check(staging: Path, card: ModelCard, weights: Mapping[str, np.ndarray], folder: Path) -> None:
    again = open_folder(staging, str(folder))
    theirs = again.read_weights()
    differing = [
        name
        for name in weights
        if name in theirs and not np.array_equal(weights[name], theirs[name])
    ]
    if again.card.tokenizers.source.sentences(_PROBES) != card.tokenizers.source.sentences(_PROBES):
        differing.append("the tokenizer")
    if differing:
        raise RunError(f"{differing[0]} does not read back the same, so {folder} was not written.")
