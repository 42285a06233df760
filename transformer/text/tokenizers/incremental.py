"""Turn a growing list of ids into pieces of text that join to the text of the whole list."""

from __future__ import annotations

from collections.abc import Sequence

from transformer.text.tokenizers.base import Tokenizer
from transformer.utils.errors import RunError

_CONTEXT_TOKENS = 16  # A new window starts with this many ids whose text is already known.
# The start of a window may be decoded differently, for example without its space. That cannot
# affect later text if the window has this many settled characters.
_CONTEXT_CHARACTERS = 3


class IncrementalDecoder:
    """Decodes one output while it grows.

    The text of an id depends on its neighbours, so ids cannot be decoded one by one. Only a window
    of the last ids is decoded, so the time for each id does not grow with the length of the output.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._pieces: list[str] = []
        self._window_start = 0
        self._window_length = 0  # the number of characters of the window that have been returned

    def advance(self, ids: Sequence[int]) -> str:
        """Return the new text that is certain. `ids` must extend the ids of the previous call."""
        window = ids[self._window_start :]
        piece = self._tokenizer.decode_settled(window)[self._window_length :]
        if piece:
            self._pieces.append(piece)
            self._window_length += len(piece)
            if len(window) > 2 * _CONTEXT_TOKENS:
                self._shorten_window(window)
        return piece

    def finish(self, text: str) -> str:
        """Return the part of the final `text` that `advance` has not returned."""
        returned = "".join(self._pieces)
        if not text.startswith(returned):
            raise RunError(
                "the final translation does not begin with the text that was streamed. This "
                "happens if a tokenizer rewrites earlier text. Translate without streaming."
            )
        return text[len(returned) :]

    def _shorten_window(self, window: Sequence[int]) -> None:
        """Keep only the last ids of the window, if they give the same text without the others."""
        decode = self._tokenizer.decode
        context = window[-_CONTEXT_TOKENS:]
        length = len(self._tokenizer.decode_settled(context))
        if length >= _CONTEXT_CHARACTERS and decode(window).endswith(decode(context)):
            self._window_start += len(window) - len(context)
            self._window_length = length
