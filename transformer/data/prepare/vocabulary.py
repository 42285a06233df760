"""The tokenizers that a configuration asks for: learnt from a sample, or the user's own."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path

from transformer.config.registry import builder_of
from transformer.config.schema import Config
from transformer.config.sections.tokenizers import SentencePieceConfig, TokenizerConfig
from transformer.text.tokenizers.base import Tokenizer, normaliser
from transformer.text.tokenizers.modelzoo import ModelZooTokenizer
from transformer.text.tokenizers.pair import SIDES, Tokenizers
from transformer.text.tokenizers.sentence_piece import SentencePiece, train_sentence_piece
from transformer.utils.errors import UserError

logger = logging.getLogger(__name__)

_LARGEST_MODEL = 256 << 20


def named_tokenizers(config: Config) -> Tokenizers | None:
    """Those that are known before any text is read: all but SentencePiece."""
    options = config.tokenizer
    if not isinstance(options, SentencePieceConfig):
        keys = ("model" if options.joint else "source_model", "model")
        return Tokenizers(*(_open_named(options, key, side) for key, side in zip(keys, SIDES)))
    if not (options.vocab or any(corpus.mindrecord for corpus in config.data.train.values())):
        return None
    pieces = ModelZooTokenizer.read(
        options.vocab, options.codes, None if options.vocab else options.vocab_size
    )
    return Tokenizers(
        *(ModelZooTokenizer(pieces.serialized, options.simplifies(side)) for side in SIDES)
    )


def make_tokenizers(config: Config, sample: Sequence[tuple[str, str]]) -> Tokenizers:
    options = config.tokenizer
    assert isinstance(options, SentencePieceConfig)
    sources, targets = (
        list(map(normaliser(options.simplifies(side)), [pair[at] for pair in sample]))
        for at, side in enumerate(SIDES)
    )

    def model(prefix: str, lines: list[str], tags: list[str]) -> bytes:
        if own := read_own_model(config, f"{prefix}model"):
            logger.info("tokenizer.%smodel is used as it is, with its own size.", prefix)
            return own
        size = getattr(options, f"{prefix}vocab_size") or options.vocab_size
        return train_sentence_piece(
            lines,
            size,
            options.algorithm,
            options.byte_fallback,
            tags,
            size_key=f"tokenizer.{prefix}vocab_size",
        ).serialized

    if options.joint:
        both = [text for pair in zip(sources, targets) for text in pair]
        models = [model("", both, config.data.tags)] * 2
    else:
        models = [model("source_", sources, config.data.tags), model("", targets, [])]
    return Tokenizers(*map(SentencePiece, models, map(options.simplifies, SIDES)))


def read_own_model(config: Config, key: str) -> bytes | None:
    """The file that `tokenizer.<key>` names, checked."""
    if not (location := getattr(config.tokenizer, key)) or config.tokenizer.name != "sentencepiece":
        return None
    try:
        with Path(location).open("rb") as stream:
            return SentencePiece(stream.read(_LARGEST_MODEL)).serialized
    except (OSError, ValueError) as error:
        raise UserError(
            f"tokenizer.{key}: {location}: {getattr(error, 'strerror', error)}. Name the .model "
            "file of a SentencePiece tokenizer."
        ) from error


def _open_named(options: TokenizerConfig, key: str, side: str) -> Tokenizer:
    location, kind = getattr(options, key), builder_of(options)
    try:
        tokenizer: Tokenizer = kind.open(location, options, options.simplifies(side))
    except (OSError, ValueError) as error:
        cause = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise UserError(
            f"tokenizer.{key}: {location} is no {options.name} tokenizer: {cause}."
        ) from error
    return tokenizer
