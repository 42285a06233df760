"""Reads and writes the tokenizers of NLLB, mBART-50 and M2M100, which have language tokens.

Each sentence of these models, source or target, starts with the token of its language and ends
with </s>. transformers rebuilds the steps of these tokenizers whatever a tokenizer.json says, and
so does this module.
"""

from __future__ import annotations

import base64
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformer.convert.huggingface.json_files import CONFIG_FILE, Settings, read_json
from transformer.convert.huggingface.sentence_piece_to_json import subword_model
from transformer.convert.huggingface.tokenizer_files import TOKENIZER_JSON, TokenizerFolder
from transformer.model.saved_model import ModelCard
from transformer.text.languages import NLLB_CODE
from transformer.text.tokenizers.huggingface import HubTokenizer, open_tokenizer_json
from transformer.text.tokenizers.m2m100 import M2M100Tokenizer
from transformer.text.tokenizers.pair import Tokenizers
from transformer.text.tokenizers.sentence_piece import SentencePiece
from transformer.utils.extras import import_extra
from transformer.utils.files import write_bytes, write_json

SENTENCE_PIECE_FILE = "sentencepiece.bpe.model"
VOCABULARY_FILE = "vocab.json"

_FAIRSEQ_SPECIAL_TOKENS = ("<s>", "<pad>", "</s>", "<unk>")  # These have the ids 0 to 3.
_MASK = "<mask>"
# These patterns also find the languages that a user has added for fine-tuning.
_MBART_CODE = re.compile(r"[a-z]{2,3}_[A-Z]{2}")
_M2M100_TOKEN = re.compile(r"__([a-z]{2,3})__")
# The tokens of these languages follow the vocabulary in this order. The files do not list them.
_MBART_50_CODES = """
    ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX kk_KZ ko_KR lt_LT lv_LV
    my_MM ne_NP nl_XX ro_RO ru_RU si_LK tr_TR vi_VN zh_CN af_ZA az_AZ bn_IN fa_IR he_IL hr_HR id_ID
    ka_GE km_KH mk_MK ml_IN mn_MN mr_IN pl_PL ps_AF pt_XX sv_SE sw_KE ta_IN te_IN th_TH tl_XX uk_UA
    ur_PK xh_ZA gl_ES sl_SI
"""
_M2M100_CODES = {
    "m2m100": """
        af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl gu
        ha he hi hr ht hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn mr
        ms my ne nl no ns oc or pa pl ps pt ro ru sd si sk sl so sq sr ss su sv sw ta th tl tn tr uk
        ur uz vi wo xh yi yo zh zu
    """,
    "wmt21": "en ha is ja cs ru zh de",
}


def tokenizer_class(folder: TokenizerFolder) -> str:
    """Return the name of the tokenizer's class in transformers, or "" if no file states it."""
    name = folder.config.get("tokenizer_class")
    name = name or read_json(folder.path / CONFIG_FILE).get("tokenizer_class")
    return str(name or "").removesuffix("Fast")


def read_nllb(folder: TokenizerFolder) -> Tokenizers:
    if folder.config.get("legacy_behaviour"):
        raise ValueError(
            "legacy_behaviour is true, which puts the source language after the text. mindseq "
            "supports only the language before the text, as NLLB was trained"
        )
    listed_ids = _listed_token_ids(folder)
    # Files from before 2023 give no ids, but list the languages in the order of their ids.
    listed = sorted(listed_ids, key=listed_ids.__getitem__) or _listed_special_tokens(folder)
    if _MASK in listed:
        listed = listed[: listed.index(_MASK)]
    codes = [token for token in listed if NLLB_CODE.fullmatch(token)]
    return _read_fairseq_tokenizer(folder, NLLB_CODE, codes, strips_end=False)


def read_mbart_50(folder: TokenizerFolder) -> Tokenizers:
    return _read_fairseq_tokenizer(folder, _MBART_CODE, _MBART_50_CODES.split(), strips_end=True)


def read_m2m100(folder: TokenizerFolder) -> Tokenizers:
    vocabulary = read_json(folder.path / VOCABULARY_FILE)
    codes = _M2M100_CODES[folder.config.get("language_codes", "m2m100")].split()
    special_tokens = {token: vocabulary[token] for token in _FAIRSEQ_SPECIAL_TOKENS}
    for token_id, code in enumerate(codes, start=len(vocabulary)):
        special_tokens[f"__{code}__"] = token_id
    listed_special = _listed_special_tokens(folder)
    added_tokens = {}
    for token, token_id in _listed_token_ids(folder).items():
        if token in listed_special or _M2M100_TOKEN.fullmatch(token):
            special_tokens.setdefault(token, token_id)
        elif token not in special_tokens:
            added_tokens[token] = token_id
    language_ids = {
        match[1]: token_id
        for token, token_id in special_tokens.items()
        if (match := _M2M100_TOKEN.fullmatch(token))
    }
    sentence_piece = (folder.path / SENTENCE_PIECE_FILE).read_bytes()
    serialized = M2M100Tokenizer.serialize(sentence_piece, vocabulary, special_tokens, added_tokens)
    return _open(folder, M2M100Tokenizer, serialized, language_ids, vocabulary["<unk>"])


def with_stored_languages(card: ModelCard) -> ModelCard:
    """Return the card with the default languages that its tokenizers and decoding options hold."""
    if not card.languages:
        return card
    source, target = card.tokenizers
    codes_by_id = {token_id: code for code, token_id in target.language_ids.items()}
    # In transformers, only the forced first token decides the language of a translation.
    target_language = codes_by_id.get(card.decoding.forced_first_id or -1, target.language)
    without_languages = replace(card, source_language=None, target_language=None)
    return without_languages.with_languages(source.language, target_language)


def write_language_tokenizer(folder: Path, tokenizers: Tokenizers, class_name: str) -> Settings:
    """Write the tokenizer's files, and return its keys for tokenizer_config.json.

    `class_name` is the class that transformers should use if there is a tokenizer.json.
    """
    source, target = tokenizers
    settings: Settings = {"src_lang": source.language, "tgt_lang": target.language}
    if not isinstance(source, M2M100Tokenizer):
        write_bytes(folder / TOKENIZER_JSON, source.serialized)
        settings["additional_special_tokens"] = list(source.language_ids)
        return {**settings, "tokenizer_class": class_name}
    write_bytes(folder / SENTENCE_PIECE_FILE, source.sentence_piece)
    write_json(folder / VOCABULARY_FILE, source.vocabulary)
    whole_tokens = {**source.special_tokens, **source.added_tokens}
    return {
        **settings,
        "tokenizer_class": "M2M100Tokenizer",
        "language_codes": "m2m100" if "af" in source.language_ids else "wmt21",
        # CTranslate2 needs the number of embeddings that have no token.
        "num_madeup_words": source.vocab_size - len({**source.vocabulary, **whole_tokens}),
        "additional_special_tokens": [f"__{code}__" for code in source.language_ids],
        "added_tokens_decoder": {
            token_id: {"content": token, "special": token in source.special_tokens}
            for token, token_id in sorted(whole_tokens.items(), key=lambda item: item[1])
        },
    }


def _read_fairseq_tokenizer(
    folder: TokenizerFolder, code_pattern: re.Pattern[str], codes: list[str], strips_end: bool
) -> Tokenizers:
    """Read tokenizer.json, or else convert the SentencePiece model and add the `codes` to it."""
    library = import_extra("tokenizers", "hub", "a Hugging Face tokenizer")
    if (folder.path / TOKENIZER_JSON).exists():
        backend = open_tokenizer_json(folder.read_tokenizer_json())
        character_map = precompiled_character_map(backend)
    else:
        backend, character_map = _convert_sentence_piece(library, folder, codes)
        folder.add_listed_tokens(backend)
    normalizers = library.normalizers
    steps = [normalizers.Precompiled(character_map)] if character_map else []
    if strips_end:
        steps.append(normalizers.Strip(left=False, right=True))
    if steps:
        steps.append(normalizers.Replace(library.Regex(" {2,}"), " "))
    backend.normalizer = normalizers.Sequence(steps)
    backend.pre_tokenizer = library.pre_tokenizers.Metaspace()
    backend.decoder = library.decoders.Metaspace()
    # The saved post-processor names one language. It would make equal tokenizers differ.
    backend.post_processor = library.processors.Sequence([])
    added_tokens = [token.content for token in backend.get_added_tokens_decoder().values()]
    found_ids = {
        token: backend.token_to_id(token)
        for token in (*added_tokens, *_listed_special_tokens(folder))
        if code_pattern.fullmatch(token) and backend.token_to_id(token) is not None
    }
    language_ids = dict(sorted(found_ids.items(), key=lambda item: item[1]))
    backend.add_special_tokens(list(language_ids))  # A translation does not show special tokens.
    serialized = str(backend.to_str()).encode()
    return _open(folder, HubTokenizer, serialized, language_ids, backend.token_to_id("<unk>"))


def precompiled_character_map(backend: Any) -> bytes:
    """Return the SentencePiece normalization table of a `tokenizers.Tokenizer`, if it has one."""
    normalizer = json.loads(backend.normalizer.__getstate__()) if backend.normalizer else {}
    for step in normalizer.get("normalizers", [normalizer]):
        if step.get("type") == "Precompiled":
            return base64.b64decode(step["precompiled_charsmap"])
    return b""


def _convert_sentence_piece(
    library: Any, folder: TokenizerFolder, codes: list[str]
) -> tuple[Any, bytes]:
    """Return a `tokenizers.Tokenizer` with fairseq's ids, and the normalization table."""
    from sentencepiece import sentencepiece_model_pb2 as schema

    # `SentencePiece` raises a ValueError if the file is damaged.
    sentence_piece = SentencePiece((folder.path / SENTENCE_PIECE_FILE).read_bytes())
    proto = schema.ModelProto.FromString(sentence_piece.serialized)
    # SentencePiece starts with <unk>, <s> and </s>. fairseq has four special tokens instead.
    pieces = list(proto.pieces)[3:]
    converted = schema.ModelProto(trainer_spec=proto.trainer_spec)
    converted.trainer_spec.unk_id = _FAIRSEQ_SPECIAL_TOKENS.index("<unk>")
    control = schema.ModelProto.SentencePiece.CONTROL
    for token in _FAIRSEQ_SPECIAL_TOKENS:
        converted.pieces.add(piece=token, type=control)
    converted.pieces.extend(pieces)
    for token in (*codes, _MASK):
        converted.pieces.add(piece=token, type=control)
    backend = library.Tokenizer(subword_model(library, converted))
    mask = library.AddedToken(_MASK, lstrip=True, normalized=True, special=True)
    backend.add_special_tokens([*_FAIRSEQ_SPECIAL_TOKENS, *codes, mask])
    return backend, proto.normalizer_spec.precompiled_charsmap


def _listed_token_ids(folder: TokenizerFolder) -> dict[str, int]:
    """Return the id of each token in added_tokens.json and tokenizer_config.json."""
    listed = folder.config.get("added_tokens_decoder", {})
    return {
        **read_json(folder.path / "added_tokens.json", required=False),
        **{token["content"]: int(token_id) for token_id, token in listed.items()},
    }


def _listed_special_tokens(folder: TokenizerFolder) -> list[str]:
    special_tokens_map = read_json(folder.path / "special_tokens_map.json", required=False)
    tokens = [
        token["content"] if isinstance(token, dict) else token
        for settings in (folder.config, special_tokens_map)
        for key in ("additional_special_tokens", "extra_special_tokens")
        for token in settings.get(key) or ()
    ]
    listed = folder.config.get("added_tokens_decoder", {}).values()
    tokens += [token["content"] for token in listed if token.get("special")]
    return list(dict.fromkeys(tokens))


def _open(
    folder: TokenizerFolder,
    tokenizer_type: type[HubTokenizer | M2M100Tokenizer],
    serialized: bytes,
    language_ids: dict[str, int],
    unk_id: int,
) -> Tokenizers:
    """Return the tokenizers, with the languages that tokenizer_config.json gives as defaults."""
    size, eos_id = folder.spec.vocab_size, folder.special_ids["eos_id"]
    if not language_ids:
        raise ValueError("its files list no language tokens")
    for code, token_id in language_ids.items():
        if token_id >= size:
            raise ValueError(
                f"the language {code} has the id {token_id}, but the model has {size} embeddings"
            )
    special_ids = {**folder.special_ids, "unk_id": unk_id}
    if special_ids["bos_id"] == special_ids["pad_id"]:  # The config names no first decoder input.
        special_ids["bos_id"] = eos_id
    tokenizer = tokenizer_type(
        serialized,
        size=size,
        special_ids=special_ids,
        opening=[],
        closing=[eos_id],
        tidies_spaces=folder.tidies_spaces,
        language_ids=language_ids,
    )
    source, target = (
        tokenizer.with_language(code) if code in language_ids else tokenizer
        for code in (folder.config.get("src_lang"), folder.config.get("tgt_lang"))
    )
    return Tokenizers(source, target)
