"""tiktoken's byte-pair encodings, stored whole, so that a model needs no download."""

from __future__ import annotations

import base64
import json
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformer.text.tokenizers.base import Tokenizer
from transformer.utils.extras import import_extra
from transformer.utils.text_files import iter_lines

_PROBE = "It's 12,345 words:\t你好  é!"


class Tiktoken(Tokenizer):
    kind, suffix = "tiktoken", ".tiktoken.json"

    def __init__(self, serialized: bytes, simplify_chinese: bool = False, prefix: str = "") -> None:
        super().__init__(serialized, simplify_chinese, prefix)
        content = json.loads(serialized)
        ranks = {base64.b64decode(piece): rank for piece, rank in content["ranks"].items()}
        self._pieces = {rank: piece for piece, rank in ranks.items()}
        if (
            len(self._pieces) < len(ranks)
            or not 0 <= min(self._pieces, default=0) <= max(self._pieces, default=0) < 2**24
        ):
            raise ValueError("its ranks are not distinct numbers below 16,777,216")
        if any(bytes([byte]) not in ranks for byte in range(256)):
            raise ValueError("it lacks some of the 256 single bytes")
        self._encoding = _import("tiktoken").Encoding(
            "own", pat_str=content["pattern"], mergeable_ranks=ranks, special_tokens={}
        )
        self.bos_id = max(self._pieces) + 1
        self.eos_id, self.vocab_size = self.bos_id + 1, self.bos_id + 2
        self.closing = [self.eos_id]

    @classmethod
    def open(cls, location: str, options: Any, simplify_chinese: bool) -> Tokenizer:
        known, path = _import("tiktoken_ext.openai_public").ENCODING_CONSTRUCTORS, Path(location)
        if location in known:
            encoding = known[location]()  # which downloads it into tiktoken's cache
            ranks = encoding["mergeable_ranks"]
        elif not path.is_absolute() and not path.exists():
            raise ValueError(f"it is no file, and none of {', '.join(known)}")
        else:
            ranks = _read_ranks(path)
        pattern = options.pattern or (path.stem if path.stem in known else "gpt2")
        content = {
            "pattern": _pattern_of(known[pattern]) if pattern in known else pattern,
            "ranks": {base64.b64encode(piece).decode(): rank for piece, rank in ranks.items()},
        }
        tokenizer = cls(json.dumps(content).encode(), simplify_chinese)
        if tokenizer.decode(tokenizer.encode(_PROBE)) != _PROBE:
            raise ValueError("tokenizer.pattern skips some characters")
        return tokenizer

    def encode_many(self, texts: Sequence[str], threads: int = 1) -> list[list[int]]:
        return [self._encoding.encode_ordinary(self.normalise(text)) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self._pieces.get(token, b"") for token in ids).decode(errors="replace")


def _import(module: str) -> Any:
    return import_extra(module, "tiktoken", "a tiktoken tokenizer")


def _read_ranks(path: Path) -> dict[bytes, int]:
    """Not by tiktoken's reader, whose cache would go on serving a file that has changed."""
    ranks = {}
    for number, line in enumerate(iter_lines(path), start=1):
        try:
            if line.strip():
                piece, rank = line.split()
                ranks[base64.b64decode(piece, validate=True)] = int(rank)
        except ValueError:
            raise ValueError(f"line {number} is not a piece in base64 and its rank") from None
    return ranks


def _pattern_of(constructor: Any) -> str:
    """tiktoken gives a pattern only together with the ranks, so their download is left out."""
    loaders = ("load_tiktoken_bpe", "data_gym_to_mergeable_bpe_ranks")
    names = {**constructor.__globals__, **dict.fromkeys(loaders, lambda *_, **__: {})}
    names["o200k_base"] = types.FunctionType(names["o200k_base"].__code__, names)
    return str(types.FunctionType(constructor.__code__, names)()["pat_str"])
