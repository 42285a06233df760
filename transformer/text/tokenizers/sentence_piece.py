"""SentencePiece, set up to give back exactly the text that it was given."""

from __future__ import annotations

import io
import logging
import re
from collections.abc import Sequence

import sentencepiece

from transformer.text.tokenizers.base import Tokenizer
from transformer.utils.errors import UserError

logger = logging.getLogger(__name__)

_SPACE_MARK = "\u2581"  # SentencePiece's own sign for a space
_SPECIAL_IDS = {"pad_id": 0, "unk_id": 1, "bos_id": 2, "eos_id": 3}
_LONGEST_TRAINING_LINE = 16384  # bytes
# Rare characters are left to byte fallback when there are too many for the vocabulary.
_COVERAGES = (1.0, 0.9995, 0.98)


class SentencePiece(Tokenizer):
    """A model of ours or of the user's. One that lacks a start or end id gets it at the end."""

    kind, suffix = "sentencepiece", ".model"

    def __init__(self, serialized: bytes, simplify_chinese: bool = False, prefix: str = "") -> None:
        super().__init__(serialized, simplify_chinese, prefix)
        try:
            self._processor = processor = sentencepiece.SentencePieceProcessor()
            processor.load_from_serialized_proto(serialized)
        except RuntimeError as error:
            raise ValueError("not a SentencePiece model") from error
        self._pieces = self.vocab_size = processor.get_piece_size()
        self.pad_id = processor.pad_id() if processor.pad_id() >= 0 else None
        self.unk_id = processor.unk_id()
        self.bos_id, self.eos_id = map(self._own_or_new, (processor.bos_id(), processor.eos_id()))
        self.closing = [self.eos_id]
        in_bytes = [processor.piece_to_id(f"<0x{byte:02X}>") for byte in _SPACE_MARK.encode()]
        self._space_mark_ids = [] if self.unk_id in in_bytes else in_bytes

    def encode_many(self, texts: Sequence[str], threads: int = 1) -> list[list[int]]:
        texts = list(map(self.normalise, texts))
        encode = self._processor.encode  # which starts a thread for any list, however short
        encoded = encode(texts, num_threads=threads) if threads > 1 else list(map(encode, texts))
        for index, text in enumerate(texts):
            if _SPACE_MARK in text and self._space_mark_ids:
                encoded[index] = self._encode_with_space_marks(text)
        return encoded

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._processor.decode([int(token) for token in ids if token < self._pieces]))

    def _encode_with_space_marks(self, text: str) -> list[int]:
        """A typed U+2581 would come back as a space, so it is spelt in bytes."""
        first, *others = text.split(_SPACE_MARK)
        ids: list[int] = self._processor.encode(first)
        # Each call puts a space first. No piece spans a line break, so one sheds that space.
        line_break = len(self._processor.encode("\n"))
        for part in others:
            ids += self._space_mark_ids + self._processor.encode("\n" + part)[line_break:]
        return ids

    def _own_or_new(self, token: int) -> int:
        if token >= 0:
            return token
        self.vocab_size += 1
        return self.vocab_size - 1


def train_sentence_piece(
    lines: Sequence[str],
    vocab_size: int,
    algorithm: str = "bpe",
    byte_fallback: bool = True,
    tags: Sequence[str] = (),
    size_key: str = "tokenizer.vocab_size",
) -> SentencePiece:
    """Learn at most `vocab_size` pieces. The same lines always give the same tokenizer."""
    usable = [line for line in lines if len(line.encode()) <= _LONGEST_TRAINING_LINE]
    if not usable:
        raise UserError(
            f"every line of the corpus is over {_LONGEST_TRAINING_LINE} bytes. "
            "Split it into sentences, one a line."
        )
    needed = None
    # A reserved piece matches anywhere, so a plain word would split every word that holds it.
    tags = [tag for tag in tags if not (tag[0].isalnum() or tag[-1].isalnum())]
    for coverage in _COVERAGES:
        model = io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(usable),
                model_writer=model,
                model_type=algorithm,
                vocab_size=vocab_size,
                hard_vocab_limit=False,
                character_coverage=coverage,
                byte_fallback=byte_fallback,
                normalization_rule_name="identity",
                remove_extra_whitespaces=False,
                max_sentence_length=_LONGEST_TRAINING_LINE,
                minloglevel=2,
                **({"user_defined_symbols": list(tags)} if tags else {}),
                **_SPECIAL_IDS,
            )
        except (RuntimeError, ValueError) as error:
            needed = re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error))
            if not needed:
                raise UserError(f"no tokenizer can be learnt from this corpus: {error}") from error
            continue
        tokenizer = SentencePiece(model.getvalue())
        if tokenizer.vocab_size < vocab_size:
            logger.info(
                "The corpus fills only %d pieces, so %s is lowered from %d.",
                tokenizer.vocab_size,
                size_key,
                vocab_size,
            )
        return tokenizer
    assert needed is not None
    bytes_note = ", 256 of them for tokenizer.byte_fallback" if byte_fallback else ""
    raise UserError(
        f"{size_key} is {vocab_size}, but this corpus needs at least {needed[1]} "
        f"pieces{bytes_note}. Raise it."
    )
