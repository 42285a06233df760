"""The tokenizer of M2M100. It returns the same ids as transformers."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Sequence

from transformer.text.tokenizers.huggingface import _PretrainedTokenizer
from transformer.text.tokenizers.sentence_piece import load_processor


class M2M100Tokenizer(_PretrainedTokenizer):
    """SentencePiece splits the text, and a separate vocabulary gives the ids.

    The text is first split at each *whole token*. These are the special tokens, including those of
    the languages, and the tokens that a user has added.
    """

    kind = "m2m100"

    @staticmethod
    def serialize(
        sentence_piece: bytes,
        vocabulary: dict[str, int],
        special_tokens: dict[str, int],
        added_tokens: dict[str, int],
    ) -> bytes:
        """Combine the SentencePiece model and the three maps to ids into the content of a file."""
        content = {
            "sentencepiece": base64.b64encode(sentence_piece).decode(),
            "ids": vocabulary,
            "special_tokens": special_tokens,
            "added_tokens": added_tokens,
        }
        return json.dumps(content, ensure_ascii=False, sort_keys=True).encode()

    def _load_backend(self) -> None:
        content = json.loads(self.serialized)
        self.sentence_piece = base64.b64decode(content["sentencepiece"])
        self.vocabulary: dict[str, int] = content["ids"]
        self.special_tokens: dict[str, int] = content["special_tokens"]
        self.added_tokens: dict[str, int] = content["added_tokens"]
        self._whole_tokens = {**self.special_tokens, **self.added_tokens}
        self._ids = {**self.vocabulary, **self._whole_tokens}
        self._check_fits_embeddings(self._ids)
        self._pieces = {
            token: piece for piece, token in self._ids.items() if piece not in self.special_tokens
        }
        longest_first = sorted(self._whole_tokens, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
        self._processor = load_processor(self.sentence_piece)

    def encode_many(self, texts: Sequence[str], threads: int = 1) -> list[list[int]]:
        # In each list of parts, ordinary text and whole tokens alternate.
        split_texts = [self._splitter.split(self.normalise(text)) for text in texts]
        ordinary = [part for parts in split_texts for part in parts[::2]]
        pieces = iter(self._processor.encode(ordinary, out_type=str, num_threads=threads))
        unk_id = self.unk_id or 0
        return [
            [
                self._ids.get(piece, unk_id)
                for index, part in enumerate(parts)
                for piece in ([part] if index % 2 else next(pieces))
            ]
            for parts in split_texts
        ]

    def _join_pieces(self, ids: Sequence[int]) -> str:
        pieces = [self._pieces[token] for token in ids if token in self._pieces]
        # SentencePiece leaves the space mark in a piece that only the vocabulary has.
        return str(self._processor.decode_pieces(pieces) or "").replace("\u2581", " ").strip()
