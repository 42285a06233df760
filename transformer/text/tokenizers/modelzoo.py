"""ModelZoo's vocabulary: a list of pieces, in which `@@` marks one that continues."""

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
    "No vocabulary is named, so this model knows only ids, and only its loss is reported. For text "
    "and BLEU, pass --set vocab_file=F (tokenizer.vocab in a config of ours) to a new run or to "
    "run_eval.sh, or add one to a trained model: mindseq import RUN --vocab F."
)

_CONTINUES = "@@"
_WORD_END = "</w>"
_SPECIAL = ("<unk>", "<s>", "</s>")  # ids 0, 1 and 2; 0 pads too


class ModelZooTokenizer(Tokenizer):
    """Takes text that is split into pieces already, and with BPE codes also whole words.

    With no pieces, the text is the ids themselves, in decimal.
    """

    kind, suffix = "piece_list", ".json"
    pad_id = unk_id = 0
    bos_id, eos_id, closing = 1, 2, (2,)

    def __init__(self, serialized: bytes, simplify_chinese: bool = False, prefix: str = "") -> None:
        super().__init__(serialized, simplify_chinese, prefix)
        content = json.loads(serialized)
        self.vocab_size, self.has_text = int(content["size"]), bool(content["pieces"])
        self.pieces: list[str] = content["pieces"] or list(map(str, range(self.vocab_size)))
        self._ids = {piece: at for at, piece in enumerate(self.pieces) if at > self.eos_id}
        self._ranks = {
            tuple(pair): rank for rank, pair in reversed(list(enumerate(content["merges"])))
        }
        self._ends_apart = content["word_end_is_apart"]
        self._split_word = functools.lru_cache(100_000)(self._apply_merges)

    @classmethod
    def read(cls, vocab: str | None, codes: str | None, size: int | None) -> ModelZooTokenizer:
        """`size` is that of the model's table, which may have more rows than there are pieces."""
        pieces = [line.strip() for line in iter_lines(Path(vocab), TextEncoding())] if vocab else []
        while pieces and not pieces[-1]:
            pieces.pop()
        if vocab and tuple(pieces[:3]) != _SPECIAL:
            raise UserError(
                f"{vocab} is not a ModelZoo vocabulary: that has one piece a line, and starts with "
                f"{', '.join(_SPECIAL)}."
            )
        if size and len(pieces) > size:
            raise UserError(
                f"{vocab} has {len(pieces)} pieces, but the model has {size}. Name the vocabulary "
                "that it was trained with."
            )
        if vocab and size and len(pieces) < 0.95 * size:
            message = (
                "%s has only %d pieces for the model's %d ids. Check that it is the right one."
            )
            logger.warning(message, vocab, len(pieces), size)
        merges, is_apart = _read_codes(Path(codes)) if codes else ([], False)
        content = {
            "size": size or len(pieces),
            "pieces": pieces,
            "merges": merges,
            "word_end_is_apart": is_apart,
        }
        return cls(json.dumps(content, ensure_ascii=False).encode())

    def encode_many(self, texts: Sequence[str], threads: int = 1) -> list[list[int]]:
        return [[self._ids.get(piece, 0) for piece in self._split(text)] for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return self.normalise_reference(
            self.spell([token for token in ids if token != self.eos_id])
        )

    def spell(self, ids: Sequence[int]) -> str:
        """The pieces as they are, with their marks."""
        count = len(self.pieces)
        return " ".join([self.pieces[token if token < count else 0] for token in ids])

    def normalise_reference(self, text: str) -> str:
        return re.sub(f"{_CONTINUES}( |$)", "", self.normalise(text))

    def _split(self, text: str) -> list[str]:
        text = self.normalise(text)
        if not text.isprintable():  # ModelZoo drops control characters
            text = "".join(
                one
                for one in text
                if one in "\t\n\r" or unicodedata.category(one) not in ("Cc", "Cf")
            )
        words = text.split()
        for word in () if self.has_text else words:
            if not (word.isascii() and word.isdecimal()):
                raise UserError(f"{word[:40]!r} is not an id. {NO_VOCABULARY}")
        if not self._ranks or any(word.endswith(_CONTINUES) for word in words):
            return words
        return [piece for word in words for piece in self._split_word(word)]

    def _apply_merges(self, word: str) -> list[str]:
        if word in _SPECIAL or len(word) > 1000:  # merging takes the square of the length
            return [word]
        parts = [*word, _WORD_END] if self._ends_apart else [*word[:-1], word[-1] + _WORD_END]
        while pairs := [pair for pair in zip(parts, parts[1:]) if pair in self._ranks]:
            first, merged = min(pairs, key=self._ranks.__getitem__), parts[:1]
            for part in parts[1:]:
                if (merged[-1], part) == first:
                    merged[-1] += part
                else:
                    merged.append(part)
            parts = merged
        *inner, last = filter(None, [*parts[:-1], parts[-1].removesuffix(_WORD_END)])
        return [*(part + _CONTINUES for part in inner), last]


def _read_codes(path: Path) -> tuple[list[list[str]], bool]:
    """Those of subword-nmt or fastBPE, and whether a word's end is a symbol of its own."""
    merges, is_apart = [], True
    for number, line in enumerate(iter_lines(path), start=1):
        cells = line.strip(" ").split(" ")
        if number == 1 and line.startswith("#version:"):
            is_apart = line.split()[-1] == "0.1"
        elif len(cells) == 2 or (len(cells) == 3 and cells[2].isdecimal()):
            is_apart = is_apart and len(cells) == 2
            merges.append(cells[:2])
        elif line.strip():
            raise UserError(f"{path}, line {number}: not BPE codes, which are two symbols a line.")
    return merges, is_apart
