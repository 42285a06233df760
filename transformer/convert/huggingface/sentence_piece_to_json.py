"""Converts a SentencePiece model into a Hugging Face tokenizer.json."""

from __future__ import annotations

import json
from typing import Any

from transformer.text.tokenizers.sentence_piece import SPACE_MARK, SentencePiece
from transformer.utils.errors import UserError
from transformer.utils.extras import import_extra


def from_sentence_piece(tokenizer: SentencePiece, add_start_token: bool = True) -> bytes:
    """Return the content of a tokenizer.json that gives the same ids as `tokenizer`.

    mindseq adds a start id to a SentencePiece model that has none. `add_start_token` says whether
    the result includes that id.
    """
    from sentencepiece import sentencepiece_model_pb2 as schema

    library = import_extra("tokenizers", "hub", "a Hugging Face tokenizer")
    proto = schema.ModelProto.FromString(tokenizer.serialized)
    piece_types = schema.ModelProto.SentencePiece

    backend = library.Tokenizer(subword_model(library, proto))
    backend.normalizer = _normalizer(library, proto.normalizer_spec)
    backend.decoder = _decoder(library, proto.normalizer_spec)

    special_tokens = [
        entry.piece
        for entry in proto.pieces
        if entry.type in (piece_types.CONTROL, piece_types.UNKNOWN)
    ]
    added_tokens = {tokenizer.bos_id: "<start>"} if add_start_token else {}
    added_tokens[tokenizer.eos_id] = "<end>"
    special_tokens += [
        token for token_id, token in sorted(added_tokens.items()) if token_id >= len(proto.pieces)
    ]
    backend.add_special_tokens(special_tokens)
    end_token = backend.id_to_token(tokenizer.eos_id)
    backend.post_processor = library.processors.TemplateProcessing(
        single=["$A", end_token], special_tokens=[(end_token, tokenizer.eos_id)]
    )

    content = json.loads(backend.to_str())
    tags = [entry.piece for entry in proto.pieces if entry.type == piece_types.USER_DEFINED]
    splits = [({"String": tag}, "Isolated") for tag in tags]
    if proto.trainer_spec.model_type == proto.trainer_spec.UNIGRAM:
        # Without this split, a unigram model would match control and byte pieces in the text.
        splits.append(({"Regex": "<(?=(?:/?s|pad|unk|0x[0-9A-F]{2})>)"}, "MergedWithPrevious"))
    elif tags:
        # This makes BPE keep a tag whole, because the tag is in the vocabulary.
        content["model"]["ignore_merges"] = True
    content["pre_tokenizer"] = {
        "type": "Sequence",
        "pretokenizers": [
            {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": False}
            for pattern, behavior in splits
        ],
    }
    return json.dumps(content, ensure_ascii=False).encode()


def subword_model(library: Any, proto: Any) -> Any:
    """Return the BPE or unigram model of the `tokenizers` library for a SentencePiece model."""
    trainer = proto.trainer_spec
    if trainer.model_type == trainer.UNIGRAM:
        scored_pieces = [(entry.piece, entry.score) for entry in proto.pieces]
        return library.models.Unigram(scored_pieces, trainer.unk_id, trainer.byte_fallback)
    if trainer.model_type != trainer.BPE:
        raise UserError(
            "tokenizer.model is neither a BPE nor a unigram model, so it cannot be converted for "
            "transformers."
        )
    scores = {entry.piece: entry.score for entry in proto.pieces if entry.type == entry.NORMAL}
    # SentencePiece merges the two neighbours that give the piece with the highest score.
    merges = [
        (piece[:split], piece[split:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for split in range(1, len(piece))
        if piece[:split] in scores and piece[split:] in scores
    ]
    return library.models.BPE(
        {entry.piece: token_id for token_id, entry in enumerate(proto.pieces)},
        merges,
        unk_token=proto.pieces[trainer.unk_id].piece,
        fuse_unk=True,
        byte_fallback=trainer.byte_fallback,
    )


def _normalizer(library: Any, normalizer_spec: Any) -> Any:
    normalizers = library.normalizers
    steps = []
    if normalizer_spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(normalizer_spec.precompiled_charsmap))
    if normalizer_spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(library.Regex("^ +| +$"), ""))
        steps.append(normalizers.Replace(library.Regex(" +"), " "))
    if normalizer_spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(SPACE_MARK))
    steps.append(normalizers.Replace(" ", SPACE_MARK))
    return normalizers.Sequence(steps)


def _decoder(library: Any, normalizer_spec: Any) -> Any:
    decoders = library.decoders
    steps = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    if normalizer_spec.add_dummy_prefix:
        steps.append(decoders.Strip(" ", 1, 0))
    return decoders.Sequence(steps)
