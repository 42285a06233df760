"""The tokenizer for ModelZoo's vocabulary. A piece ends with `@@` if its word continues."""

from __future__ import annotations

import functools
import json
import logging
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from transformer.text.tokenizers.base import Tokenizer
from transformer.utils.errors import UserError
from transformer.utils.text_files import TextEncoding, iter_lines

logger = logging.getLogger(__name__)

NO_VOCABULARY = (
    "No vocabulary is named, so this model works only with ids, and only its loss is reported. To "
    "get text and BLEU, pass --set vocab_file=F to a new run or to run_eval.sh. In a mindseq "
    "config, the key is tokenizer.vocab. To add a vocabulary to a trained model, run: "
    "mindseq import RUN --vocab F."
)

_CONTINUATION_MARK = "@@"
_WORD_END = "</w>"
# These pieces have the ids 0, 1 and 2. The id 0 is also the padding.
_SPECIAL_PIECES = ("<unk>", "<s>", "</s>")


class ModelZooTokenizer(Tokenizer):
    """Encodes text that is already split into pieces. With BPE codes, it also splits words.

    If the list of pieces is empty, the "text" is the ids themselves, as decimal numbers.
    """

    kind = "piece_list"
    suffix = ".json"
    pad_id = unk_id = 0
    bos_id = 1
    eos_id = 2
    closing = (2,)

    def __init__(self, serialized: bytes, simplify_chinese: bool = False, prefix: str = "") -> None:
        super().__init__(serialized, simplify_chinese, prefix)
        content = json.loads(serialized)
        self.vocab_size = int(content["size"])
        self.has_text = bool(content["pieces"])
        self.pieces: list[str] = content["pieces"] or list(map(str, range(self.vocab_size)))
        self._ids = {piece: token for token, piece in enumerate(self.pieces) if token > self.eos_id}
        self._merge_ranks = {
            tuple(pair): rank for rank, pair in reversed(list(enumerate(content["merges"])))
        }
        self._word_end_is_separate = content["word_end_is_apart"]
        self._split_word = functools.lru_cache(100_000)(self._apply_merges)

    @classmethod
    def read(cls, vocab: str | None, codes: str | None, size: int | None) -> ModelZooTokenizer:
        """Build the tokenizer from a vocabulary file and a file of BPE codes. Both are optional.

        `size` is the number of the model's embeddings, which may exceed the number of pieces.
        """
        pieces = [line.strip() for line in iter_lines(Path(vocab), TextEncoding())] if vocab else []
        while pieces and not pieces[-1]:
            pieces.pop()
        if vocab and tuple(pieces[:3]) != _SPECIAL_PIECES:
            raise UserError(
                f"{vocab} is not a ModelZoo vocabulary. Such a file has one piece per line, and "
                f"it starts with {', '.join(_SPECIAL_PIECES)}."
            )
        if size and len(pieces) > size:
            raise UserError(
                f"{vocab} has {len(pieces)} pieces, but the model has {size} embeddings. Use the "
                "vocabulary that the model was trained with."
            )
        if vocab and size and len(pieces) < 0.95 * size:
            logger.warning(
                "%s has only %d pieces for the model's %d ids. Check that it is the right file.",
                vocab,
                len(pieces),
                size,
            )
        merges, word_end_is_separate = _read_codes(Path(codes)) if codes else ([], False)
        content = {
            "size": size or len(pieces),
            "pieces": pieces,
            "merges": merges,
            "word_end_is_apart": word_end_is_separate,
        }
        return cls(json.dumps(content, ensure_ascii=False).encode())

    def encode_many(self, texts: Sequence[str], threads: int = 1) -> list[list[int]]:
        return [[self._ids.get(piece, 0) for piece in self._split(text)] for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return self.normalise_reference(
            self.join_pieces([token for token in ids if token != self.eos_id])
        )

    def join_pieces(self, ids: Sequence[int]) -> str:
        """Return the pieces of `ids`, separated by spaces and with their `@@` marks."""
        count = len(self.pieces)
        return " ".join([self.pieces[token if token < count else 0] for token in ids])

    def normalise_reference(self, text: str) -> str:
        return re.sub(f"{_CONTINUATION_MARK}( |$)", "", self.normalise(text))

    def _split(self, text: str) -> list[str]:
        """Split `text` into pieces."""
        text = self.normalise(text)
        if not text.isprintable():  # ModelZoo drops control characters.
            text = "".join(
                character
                for character in text
                if character in "\t\n\r" or unicodedata.category(character) not in ("Cc", "Cf")
            )
        words = text.split()
        if not self.has_text:
            for word in words:
                if not (word.isascii() and word.isdecimal()):
                    raise UserError(f"{word[:40]!r} is not an id. {NO_VOCABULARY}")
        if not self._merge_ranks or any(word.endswith(_CONTINUATION_MARK) for word in words):
            return words
        return [piece for word in words for piece in self._split_word(word)]

    def _apply_merges(self, word: str) -> list[str]:
        """Split one word into pieces with the BPE merges."""
        # A very long word is not split, because the time grows with the square of its length.
        if word in _SPECIAL_PIECES or len(word) > 1000:
            return [word]
        parts = (
            [*word, _WORD_END] if self._word_end_is_separate else [*word[:-1], word[-1] + _WORD_END]
        )
        while pairs := [pair for pair in zip(parts, parts[1:]) if pair in self._merge_ranks]:
            best_pair = min(pairs, key=self._merge_ranks.__getitem__)
            merged = parts[:1]
            for part in parts[1:]:
                if (merged[-1], part) == best_pair:
                    merged[-1] += part
                else:
                    merged.append(part)
            parts = merged
        *inner, last = filter(None, [*parts[:-1], parts[-1].removesuffix(_WORD_END)])
        return [*(part + _CONTINUATION_MARK for part in inner), last]


def _read_codes(path: Path) -> tuple[list[list[str]], bool]:
    """Read a file of BPE codes from subword-nmt or fastBPE.

    Return the merges, and whether the end of a word is a separate symbol.
    """
    merges = []
    word_end_is_separate = True
    for line_number, line in enumerate(iter_lines(path), start=1):
        fields = line.strip(" ").split(" ")
        if line_number == 1 and line.startswith("#version:"):
            word_end_is_separate = line.split()[-1] == "0.1"
        elif len(fields) == 2 or (len(fields) == 3 and fields[2].isdecimal()):
            word_end_is_separate = word_end_is_separate and len(fields) == 2
            merges.append(fields[:2])
        elif line.strip():
            raise UserError(
                f"{path}, line {line_number}: this line is not a BPE merge. A file of BPE codes "
                "has two symbols per line."
            )
    return merges, word_end_is_separate
