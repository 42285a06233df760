"""A SentencePiece model in the form of Hugging Face's tokenizer.json."""

from __future__ import annotations

import json
from typing import Any

from transformer.text.tokenizers.sentence_piece import SentencePiece
from transformer.utils.errors import UserError
from transformer.utils.extras import import_extra

_SPACE = "\u2581"


def from_sentence_piece(tokenizer: SentencePiece, adds_start: bool = True) -> bytes:
    """`adds_start` includes the start id that we give a model which has none."""
    from sentencepiece import sentencepiece_model_pb2 as schema

    library = import_extra("tokenizers", "hub", "a Hugging Face tokenizer")
    model = schema.ModelProto.FromString(tokenizer.serialized)
    kinds, trainer, rules = (
        schema.ModelProto.SentencePiece,
        model.trainer_spec,
        model.normalizer_spec,
    )
    pieces = [one.piece for one in model.pieces]
    ids = {piece: at for at, piece in enumerate(pieces)}
    if trainer.model_type == trainer.BPE:
        usual = {one.piece: one.score for one in model.pieces if one.type == kinds.NORMAL}
        # SentencePiece joins whichever two neighbours give the best piece.
        merges = [
            (piece[:cut], piece[cut:])
            for piece in sorted(usual, key=lambda piece: -usual[piece])
            for cut in range(1, len(piece))
            if piece[:cut] in usual and piece[cut:] in usual
        ]
        core = library.models.BPE(
            ids,
            merges,
            unk_token=pieces[trainer.unk_id],
            fuse_unk=True,
            byte_fallback=trainer.byte_fallback,
        )
    elif trainer.model_type == trainer.UNIGRAM:
        scored = [(one.piece, one.score) for one in model.pieces]
        core = library.models.Unigram(scored, trainer.unk_id, trainer.byte_fallback)
    else:
        raise UserError(
            "tokenizer.model is neither BPE nor unigram, so transformers cannot take it."
        )
    result = library.Tokenizer(core)
    result.normalizer, result.decoder = _normalizer(library, rules), _decoder(library, rules)
    control = [one.piece for one in model.pieces if one.type in (kinds.CONTROL, kinds.UNKNOWN)]
    added = {tokenizer.bos_id: "<start>"} if adds_start else {}
    added = {**added, tokenizer.eos_id: "<end>"}
    result.add_special_tokens(control + [added[at] for at in sorted(added) if at >= len(pieces)])
    end = result.id_to_token(tokenizer.eos_id)
    result.post_processor = library.processors.TemplateProcessing(
        single=["$A", end], special_tokens=[(end, tokenizer.eos_id)]
    )
    content = json.loads(result.to_str())
    tags = [one.piece for one in model.pieces if one.type == kinds.USER_DEFINED]
    splits = [({"String": tag}, "Isolated") for tag in tags]
    if trainer.model_type == trainer.UNIGRAM:  # which would find control and byte pieces in text
        splits.append(({"Regex": "<(?=(?:/?s|pad|unk|0x[0-9A-F]{2})>)"}, "MergedWithPrevious"))
    elif tags:  # a part that is a piece is then taken whole
        content["model"]["ignore_merges"] = True
    content["pre_tokenizer"] = {
        "type": "Sequence",
        "pretokenizers": [
            {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": False}
            for pattern, behavior in splits
        ],
    }
    return json.dumps(content, ensure_ascii=False).encode()


def _normalizer(library: Any, rules: Any) -> Any:
    kinds = library.normalizers
    steps = [kinds.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    if rules.remove_extra_whitespaces:
        steps += [
            kinds.Replace(library.Regex("^ +| +$"), ""),
            kinds.Replace(library.Regex(" +"), " "),
        ]
    steps += [kinds.Prepend(_SPACE)] * rules.add_dummy_prefix
    return kinds.Sequence([*steps, kinds.Replace(" ", _SPACE)])


def _decoder(library: Any, rules: Any) -> Any:
    kinds = library.decoders
    steps = [kinds.Replace(_SPACE, " "), kinds.ByteFallback(), kinds.Fuse()]
    return kinds.Sequence(steps + [kinds.Strip(" ", 1, 0)] * rules.add_dummy_prefix)
