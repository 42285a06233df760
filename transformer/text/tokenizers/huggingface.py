"""The tokenizers of Hugging Face models. They give the ids that transformers gives."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sentencepiece

from transformer.text.tokenizers.base import Tokenizer
from transformer.utils import hub
from transformer.utils.extras import import_extra

_SPACED = re.compile(r" ([.?!,]|n't|'m|'s|'ve|'re)| (') ")


class _Pretrained(Tokenizer):
    """Special ids and size are the model's, and not always in the tokenizer's file."""

    suffix = ".json"

    def __init__(
        self,
        serialized: bytes,
        simplify_chinese: bool = False,
        prefix: str = "",
        *,
        size: int,
        special_ids: dict[str, Any],
        opening: Sequence[int],
        closing: Sequence[int],
        tidies_spaces: bool,
    ) -> None:
        super().__init__(serialized, simplify_chinese, prefix)
        self.vocab_size, self.opening, self.closing = size, list(opening), list(closing)
        self.pad_id, self.unk_id = special_ids["pad_id"], special_ids["unk_id"]
        self.bos_id, self.eos_id = special_ids["bos_id"], special_ids["eos_id"]
        self.tidies_spaces, self._special_ids = tidies_spaces, special_ids
        self._open()

    def _open(self) -> None:
        raise NotImplementedError

    def suppressed_ids(self) -> set[int | None]:
        return set()

    def options(self) -> dict[str, Any]:
        return {
            **super().options(),
            "size": self.vocab_size,
            "special_ids": self._special_ids,
            "opening": self.opening,
            "closing": self.closing,
            "tidies_spaces": self.tidies_spaces,
        }

    def _tidied(self, text: str) -> str:
        return _SPACED.sub(r"\1\2", text) if self.tidies_spaces else text


class HubTokenizer(_Pretrained):
    """A `tokenizer.json`. As in transformers, a special token that is typed is that token."""

    kind = "huggingface"

    def _open(self) -> None:
        self.backend = open_tokenizer_json(self.serialized)

    def encode_many(self, texts: Sequence[str], threads: int = 1) -> list[list[int]]:
        texts = list(map(self.normalise, texts))
        if threads > 1:
            encoded = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        else:
            encoded = [self.backend.encode(text, add_special_tokens=False) for text in texts]
        # The table may lack the last ids, as that of bart-large-cnn lacks <mask>.
        size, unknown = self.vocab_size, self.unk_id or 0
        return [[token if token < size else unknown for token in one.ids] for one in encoded]

    def decode(self, ids: Sequence[int]) -> str:
        words = [int(token) for token in ids if token != self.eos_id]
        return self._tidied(self.backend.decode(words, skip_special_tokens=True))


class ChosenHubTokenizer(HubTokenizer):
    """One that a new model is trained with. It is given our special tokens, and text stays text."""

    kind = "huggingface_chosen"

    @classmethod
    def open(cls, location: str, options: Any, simplify_chinese: bool) -> Tokenizer:
        path = Path(location)
        path = (
            path
            if path.is_absolute() or path.exists()
            else hub.download(location, ("tokenizer.json",))
        )
        backend = open_tokenizer_json(
            (path / "tokenizer.json" if path.is_dir() else path).read_bytes()
        )
        backend.add_special_tokens(["<s>", "</s>"])
        bos_id, eos_id = map(backend.token_to_id, ("<s>", "</s>"))
        processors = import_extra("tokenizers", "hub", "a Hugging Face tokenizer").processors
        backend.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", eos_id)])
        model = json.loads(backend.to_str())["model"]
        unk_id = model.get("unk_id", backend.token_to_id(model.get("unk_token") or ""))
        return cls(
            backend.to_str().encode(),
            simplify_chinese,
            size=max(backend.get_vocab().values()) + 1,
            special_ids={"pad_id": None, "unk_id": unk_id, "bos_id": bos_id, "eos_id": eos_id},
            opening=[],
            closing=[eos_id],
            tidies_spaces=False,
        )

    def _open(self) -> None:
        super()._open()
        self.backend.encode_special_tokens = True

    def suppressed_ids(self) -> set[int | None]:
        return Tokenizer.suppressed_ids(self)

    def encode_many(self, texts: Sequence[str], threads: int = 1) -> list[list[int]]:
        encoded = super().encode_many(texts, threads)
        for at, ids in enumerate(encoded):  # a unigram model has them among its own pieces too
            if self.eos_id in ids or self.bos_id in ids:
                parts = super().encode_many(re.split("(?<=<)(?=/?s>)", texts[at]))
                encoded[at] = [token for part in parts for token in part]
        return encoded


class MarianTokenizer(_Pretrained):
    """SentencePiece makes the pieces, and a table of its own gives their ids."""

    kind = "marian"

    @staticmethod
    def serialize(sentence_piece: bytes, vocabulary: dict[str, int]) -> bytes:
        content = {"sentencepiece": base64.b64encode(sentence_piece).decode(), "ids": vocabulary}
        return json.dumps(content, ensure_ascii=False).encode()

    def _open(self) -> None:
        content = json.loads(self.serialized)
        self.sentence_piece = base64.b64decode(content["sentencepiece"])
        self.vocabulary: dict[str, int] = content["ids"]
        if max(self.vocabulary.values()) >= self.vocab_size:
            raise ValueError(f"it has more pieces than the {self.vocab_size} of the model's table")
        silent = (self.pad_id, self.unk_id, self.eos_id)
        self._pieces = {at: piece for piece, at in self.vocabulary.items() if at not in silent}
        try:
            self._processor = sentencepiece.SentencePieceProcessor()
            self._processor.load_from_serialized_proto(self.sentence_piece)
        except RuntimeError as error:
            raise ValueError("not a SentencePiece model") from error

    def encode_many(self, texts: Sequence[str], threads: int = 1) -> list[list[int]]:
        # A multilingual model is told the target language by a first token such as >>deu<<.
        matches = [re.match(r"(>>.*?<<)?(.*)", self.normalise(text), re.DOTALL) for text in texts]
        codes, rests = ([match[at] for match in matches if match] for at in (1, 2))
        encoded = self._processor.encode(rests, out_type=str, num_threads=threads)
        return [
            [
                self.vocabulary.get(piece, self.unk_id or 0)
                for piece in [*filter(None, [code]), *own]
            ]
            for code, own in zip(codes, encoded)
        ]

    def decode(self, ids: Sequence[int]) -> str:
        text = self._processor.decode_pieces([self._pieces[at] for at in ids if at in self._pieces])
        return self._tidied(str(text or "").replace("\u2581", " ").strip())


def open_tokenizer_json(serialized: bytes) -> Any:
    library = import_extra("tokenizers", "hub", "a Hugging Face tokenizer")
    try:
        backend = library.Tokenizer.from_buffer(serialized)
    except Exception as error:  # the library raises no class of its own
        raise ValueError(str(error)) from error
    backend.no_truncation()
    backend.no_padding()
    return backend
