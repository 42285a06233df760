"""Tokenize a rendered chat so that only its template can produce special tokens.

A message may contain the text of a special token, such as `<|im_end|>`. If that text became the
token, the message could end its own turn and begin one with another role.
"""

from __future__ import annotations

import functools
import re
import secrets
from typing import Any

from transformer.text.tokenizers.huggingface import HubTokenizer, open_tokenizer_json

# Valid Unicode has no lone surrogates, so no input contains these marks.
_ESCAPE = "\ud800"
SPAN_MARK = "\ud801"


class SpecialTokenGuard:
    """Escapes the special tokens in messages, and tokenizes the text that a template makes."""

    def __init__(self, tokenizer: HubTokenizer) -> None:
        self._tokenizer = tokenizer
        added_tokens = tokenizer.backend.get_added_tokens_decoder().items()
        self._ids = {token.content: id_ for id_, token in added_tokens if token.special}
        self.special_ids = set(self._ids.values())
        longest_first = sorted(self._ids, key=len, reverse=True)
        pattern = "|".join(map(re.escape, longest_first)) or "(?!)"
        self._special_token = re.compile(pattern)
        self._first_character = re.compile(f"(?={pattern}).", re.DOTALL)
        self._placeholder = f"<{secrets.token_hex(16)}>"

    def escape(self, text: str) -> str:
        """Mark the special tokens in a message, so that `encode` treats them as ordinary text."""
        return self._first_character.sub(lambda match: match[0] + _ESCAPE, text)

    def encode(self, text: str) -> tuple[list[int], list[range]]:
        """Return the ids of `text`, and the indices of the ids between each two `SPAN_MARK`s."""
        backend = self._tokenizer.backend
        template_ids: list[int] = []
        if _ESCAPE in text:
            # Placeholders split the text as the template's special tokens would.
            backend = self._text_backend
            template_ids = [self._ids[token] for token in self._special_token.findall(text)]
            text = self._special_token.sub(self._placeholder, text).replace(_ESCAPE, "")
        parts = text.split(SPAN_MARK)
        encoding = backend.encode("".join(parts), add_special_tokens=False)
        ids: list[int] = encoding.ids
        if template_ids:
            placeholder_id, replacements = (
                backend.token_to_id(self._placeholder),
                iter(template_ids),
            )
            ids = [next(replacements) if token == placeholder_id else token for token in ids]
        size, unk_id = self._tokenizer.vocab_size, self._tokenizer.unk_id or 0
        ids = [token if token < size else unk_id for token in ids]
        return ids, _token_ranges(parts, encoding.offsets) if len(parts) > 1 else []

    @functools.cached_property
    def _text_backend(self) -> Any:
        """A copy of the tokenizer that finds the placeholder in a text, but no special token."""
        from tokenizers import AddedToken

        backend = open_tokenizer_json(self._tokenizer.serialized)
        backend.encode_special_tokens = True
        backend.add_tokens([AddedToken(self._placeholder, normalized=False)])
        return backend


def _token_ranges(parts: list[str], offsets: list[tuple[int, int]]) -> list[range]:
    """Return the indices of the tokens that overlap the second part, the fourth, and so on."""
    ranges = []
    position = index = 0
    for before, inside in zip(parts[::2], parts[1::2]):
        position += len(before)
        while index < len(offsets) and offsets[index][1] <= position:
            index += 1
        first = index
        position += len(inside)
        while index < len(offsets) and offsets[index][0] < position:
            index += 1
        ranges.append(range(first, index))
    return ranges
