"""Add tokens to a trained tokenizer. Every old token keeps its id.

Where it is possible, a new token becomes a piece of the subword model. The "added tokens" of the
`tokenizers` library are the second choice, because they start a new word after themselves, which
would decode "Straße" as "Straß e".
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import sentencepiece

from transformer.text.languages import NLLB_CODE
from transformer.text.tokenizers.base import Tokenizer
from transformer.text.tokenizers.coverage import find_lost_characters
from transformer.text.tokenizers.huggingface import (
    HubTokenizer,
    MarianTokenizer,
    open_tokenizer_json,
)
from transformer.text.tokenizers.m2m100 import M2M100Tokenizer
from transformer.text.tokenizers.sentence_piece import SPACE_MARK, SentencePiece
from transformer.utils.errors import UserError

# A byte-level tokenizer writes these bytes as themselves, and the others as U+0100 and onwards.
_VISIBLE_BYTES = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_BYTE_CHARACTERS = {
    byte: 0x100 + index for index, byte in enumerate(sorted({*range(256)} - _VISIBLE_BYTES))
}


def unknown_characters(tokenizer: Tokenizer, counts: Counter[str]) -> list[str]:
    """Return the characters that become the unknown token, in their normalised form."""
    lost = find_lost_characters(tokenizer, counts)
    normalised = "".join(
        _normalise(tokenizer, loss.character) for loss in lost if loss.becomes is None
    )
    return [
        character
        for character in dict.fromkeys(normalised)
        if character.strip() and tokenizer.unk_id in tokenizer.encode(character)
    ]


def with_new_tokens(
    tokenizer: Tokenizer, tokens: Sequence[str]
) -> tuple[Tokenizer, dict[str, int]]:
    """Return a tokenizer that also has `tokens`, and the id of each token that got a new id."""
    options = tokenizer.options()
    tokens = list(dict.fromkeys(map(tokenizer.normalise, tokens)))
    if isinstance(tokenizer, HubTokenizer):
        serialized, new_ids = _extend_tokenizer_json(tokenizer, tokens)
    elif isinstance(tokenizer, MarianTokenizer):
        serialized, new_ids = _extend_marian(tokenizer, tokens)
    elif isinstance(tokenizer, M2M100Tokenizer):
        serialized, new_ids = _extend_m2m100(tokenizer, tokens)
    elif isinstance(tokenizer, SentencePiece):
        serialized, new_ids = _extend_sentence_piece(tokenizer.serialized, tokens, tokenizer)
    else:
        raise UserError(
            "tokens can be added only to SentencePiece and Hugging Face tokenizers, but this "
            f"tokenizer is of the kind {tokenizer.kind}. Remove that key."
        )
    if "size" in options:  # The embedding may have spare rows, which new tokens take first.
        options["size"] = max(tokenizer.vocab_size, max(new_ids.values(), default=0) + 1)
    if any(map(NLLB_CODE.fullmatch, tokenizer.language_ids)):  # Such a token is a new language.
        codes = {token: new_ids[token] for token in new_ids if NLLB_CODE.fullmatch(token)}
        options["language_ids"] = {**tokenizer.language_ids, **codes}
        backend = open_tokenizer_json(serialized)
        backend.add_special_tokens(list(codes))  # A translation does not show special tokens.
        serialized = backend.to_str().encode()
    return type(tokenizer)(serialized, **options), new_ids


def _normalise(tokenizer: Tokenizer, text: str) -> str:
    """Return `text` as the tokenizer's subword model sees it, with plain spaces."""
    text = tokenizer.normalise(text)
    if isinstance(tokenizer, HubTokenizer) and tokenizer.backend.normalizer:
        text = tokenizer.backend.normalizer.normalize_str(text)
    elif isinstance(tokenizer, (MarianTokenizer, M2M100Tokenizer, SentencePiece)):
        processor: sentencepiece.SentencePieceProcessor = tokenizer._processor
        text = processor.normalize(text)
    return text.replace(SPACE_MARK, " ").strip()


def _extend_sentence_piece(
    serialized: bytes, tokens: Sequence[str], tokenizer: SentencePiece | None = None
) -> tuple[bytes, dict[str, int]]:
    """Append pieces to a SentencePiece model. `tokenizer` keeps the special ids that it added."""
    from sentencepiece import sentencepiece_model_pb2 as schema

    proto = schema.ModelProto.FromString(serialized)
    types = schema.ModelProto.SentencePiece
    trainer = proto.trainer_spec
    if tokenizer and tokenizer.bos_id == len(proto.pieces):
        trainer.bos_piece = proto.pieces.add(piece="<start>", type=types.CONTROL).piece
    if tokenizer and tokenizer.eos_id == len(proto.pieces):
        trainer.eos_piece = proto.pieces.add(piece="<end>", type=types.CONTROL).piece
    known = {entry.piece for entry in proto.pieces}
    lowest_score = min(entry.score for entry in proto.pieces)
    new_ids = {}
    for token in tokens:
        piece = token.replace(" ", SPACE_MARK)
        if piece in known:
            continue
        known.add(piece)
        new_ids[token] = len(proto.pieces)
        if len(piece) == 1:
            proto.pieces.add(piece=piece, score=lowest_score, type=types.NORMAL)
        else:  # A user-defined piece is never split.
            proto.pieces.add(piece=piece, score=0.0, type=types.USER_DEFINED)
    return proto.SerializeToString(), new_ids


def _extend_marian(
    tokenizer: MarianTokenizer, tokens: Sequence[str]
) -> tuple[bytes, dict[str, int]]:
    vocabulary = dict(tokenizer.vocabulary)
    new_ids: dict[str, int] = {}
    for token in tokens:
        piece = token.replace(" ", SPACE_MARK)
        if piece not in vocabulary:
            vocabulary[piece] = new_ids[token] = tokenizer.vocab_size + len(new_ids)
    model, _ = _extend_sentence_piece(tokenizer.sentence_piece, tokens)
    return MarianTokenizer.serialize(model, vocabulary, tokenizer.added_tokens), new_ids


def _extend_m2m100(
    tokenizer: M2M100Tokenizer, tokens: Sequence[str]
) -> tuple[bytes, dict[str, int]]:
    """Use added tokens, because transformers numbers the languages after the last piece."""
    known = {**tokenizer.vocabulary, **tokenizer.special_tokens, **tokenizer.added_tokens}
    new_tokens = [token for token in tokens if token not in known]
    new_ids = {
        token: token_id for token_id, token in enumerate(new_tokens, max(known.values()) + 1)
    }
    serialized = M2M100Tokenizer.serialize(
        tokenizer.sentence_piece,
        tokenizer.vocabulary,
        tokenizer.special_tokens,
        {**tokenizer.added_tokens, **new_ids},
    )
    return serialized, new_ids


def _extend_tokenizer_json(
    tokenizer: HubTokenizer, tokens: Sequence[str]
) -> tuple[bytes, dict[str, int]]:
    content = json.loads(tokenizer.backend.to_str())
    model = content["model"]
    is_byte_level = '"ByteLevel"' in json.dumps(content["decoder"])
    new_tokens = [token for token in tokens if tokenizer.backend.token_to_id(token) is None]

    def fits_subword_model(token: str) -> bool:
        if is_byte_level or token.split() != [_normalise(tokenizer, token)]:
            return False
        return model["type"] == "Unigram" or (model["type"] == "BPE" and len(token) == 1)

    if pieces := list(filter(fits_subword_model, new_tokens)):
        # The library numbers the added tokens after the pieces. They keep their ids as pieces.
        added = sorted((entry["id"], entry["content"]) for entry in content["added_tokens"])
        added = [(token_id, text) for token_id, text in added if token_id >= len(model["vocab"])]
        first_id = max(tokenizer.backend.get_vocab().values()) + 1
        for token_id, text in (*added, *enumerate(pieces, first_id)):
            if model["type"] == "Unigram":
                model["vocab"].append([text, 0.0])  # No split into other pieces scores higher.
            else:
                model["vocab"][text] = token_id
    if is_byte_level:
        repairs = [_decode_as_bytes(token) for token in new_tokens if not token.isascii()]
        if repairs:
            content["decoder"] = {"type": "Sequence", "decoders": [*repairs, content["decoder"]]}
    backend = open_tokenizer_json(json.dumps(content).encode())
    backend.add_tokens([token for token in new_tokens if not fits_subword_model(token)])
    return backend.to_str().encode(), {token: backend.token_to_id(token) for token in new_tokens}


def _decode_as_bytes(token: str) -> dict[str, Any]:
    """Return a decoder step that spells an added token in bytes.

    Without it, a byte-level decoder takes a letter such as "ü" for one byte, and writes U+FFFD.
    """
    pattern = "".join(f"\\x{{{ord(character):X}}}" for character in token)
    return {
        "type": "Replace",
        "pattern": {"Regex": f"\\A{pattern}\\z"},
        "content": token.encode().decode("latin-1").translate(_BYTE_CHARACTERS),
    }
