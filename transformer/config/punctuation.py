"""Find characters that look like YAML punctuation, but that YAML reads as ordinary text.

Chinese and Japanese keyboards type these characters, and so do word processors. The characters are
correct inside names and prompts, so they are reported only where YAML expects punctuation.
"""

from __future__ import annotations

import re
import unicodedata
from typing import NamedTuple

_SPACES = "\u00a0\u2002\u2003\u2009\u200b\u202f\u3000\ufeff"
_ASCII_EQUIVALENTS = {
    **{chr(code + 0xFEE0): chr(code) for code in range(0x21, 0x7F)},  # the full-width forms
    **dict.fromkeys(_SPACES, " "),
    **dict(zip("“”‘’「」【】、。﹕–—−", '""\'\'""[],.:---')),
}
_LOOKALIKES = "".join(_ASCII_EQUIVALENTS)
_NOT_QUOTES = "".join(
    key for key, equivalent in _ASCII_EQUIVALENTS.items() if equivalent not in "\"'"
)
_LINE_START = r"^ *(?:- +)*"
_VALUE_START = r"(?:^ *|[:-] +|[\[{,] *)"
_VALUE_END = r" *(?:$|[,\]}])"

# This matches comments, quoted text and block scalars, which may contain any character.
_FREE_TEXT = re.compile(
    r"(?<![^ \t\n])#.*"
    r"""|(?<![^ \n\[{,])(?:"(?:[^"\\]|\\[\s\S])*"|'(?:[^']|'')*')(?=[ ]*(?:$|[,:\]}#]))"""
    r"|^(?P<key>(?P<indent> *)\S.*? )[|>][-+0-9]*(?: +#.*)?(?:\n(?:(?P=indent) .*| *$))+",
    re.MULTILINE,
)
# Each pattern is applied to a single line. Its group captures the character to report.
_MISTAKES = [
    re.compile(pattern)
    for pattern in (
        rf"{_LINE_START}([{_SPACES}＃－–—])",  # indentation, a comment or a list item
        r"^ *[\w.-]+ *([：﹕＝])",  # after a key
        # In a list, only a lower-case word counts as a key. Other words may start a sentence.
        rf"{_LINE_START}[a-z_]+ *([：﹕])",
        rf"[:,-] *([{_SPACES}])",
        rf"([{_SPACES}])(?:[#＃:]|{_VALUE_END})",
        r" (＃)",
        rf"{_VALUE_START}([“”‘’＂＇｛［])",
        rf"{_VALUE_START}([【「]).*[】」\]]{_VALUE_END}",
        rf"{_VALUE_START}[\"'].*([“”‘’＂＇])",  # closes an ASCII quote
        r"(?:^ *|[:-] +)[\[{].*?([，、｝］】])",
        r"[{,] *[\w.-]+ *([：﹕])",
    )
]
# This matches a lookalike in a line that is otherwise ASCII, as in `0。1` or `１０`.
_ONLY_ASCII_AROUND = re.compile(rf"[ -~]*([{_NOT_QUOTES}])[ -~{_LOOKALIKES}]*")
# Only the start of a long line is searched, because the patterns take quadratic time.
_MAX_SEARCHED_CHARACTERS = 1000


class Lookalike(NamedTuple):
    """A non-ASCII character that was probably meant as YAML punctuation."""

    line: int  # The first line has the number 1.
    character: str

    def describe(self, origin: str) -> str:
        """Return a message that starts with `origin` and says what to type instead."""
        equivalent = _ASCII_EQUIVALENTS[self.character]
        name = f"U+{ord(self.character):04X} {unicodedata.name(self.character).lower()}"
        replacement = "an ASCII space" if equivalent == " " else f"the ASCII {equivalent!r}"
        if equivalent == ":":
            replacement += " and a space"
        return (
            f"{origin}: '{self.character}' ({name}) is read as ordinary text. Type {replacement} "
            "instead. If the character is part of a value, put the value in ASCII quotes."
        )


def find_lookalikes(text: str) -> list[Lookalike]:
    """Return each line's first character that was probably meant as YAML punctuation."""
    if text.isascii():
        return []
    lookalikes = []
    masked_text = _FREE_TEXT.sub(_mask_free_text, text.replace("\r\n", "\n"))
    for number, whole_line in enumerate(masked_text.split("\n"), start=1):
        line = whole_line[:_MAX_SEARCHED_CHARACTERS]
        matches = [pattern.search(line) for pattern in _MISTAKES]
        matches.append(_ONLY_ASCII_AROUND.fullmatch(line))
        if positions := [match.start(1) for match in matches if match]:
            lookalikes.append(Lookalike(number, line[min(positions)]))
    return lookalikes


def first_lookalike(text: str) -> Lookalike | None:
    """Return the first non-ASCII character in `text` that looks like YAML punctuation, or None.

    Use this function for text that must not contain any such character, for example the key of an
    override.
    """
    for character in text:
        if character in _ASCII_EQUIVALENTS:
            return Lookalike(1, character)
    return None


def in_ascii(text: str, lookalikes: list[Lookalike]) -> str:
    """Return `text` with ASCII punctuation in each line that has one of `lookalikes`."""
    table = str.maketrans(
        {
            character: ": " if equivalent == ":" else equivalent
            for character, equivalent in _ASCII_EQUIVALENTS.items()
        }
    )
    numbers = {lookalike.line for lookalike in lookalikes}
    lines = enumerate(text.split("\n"), start=1)
    return "\n".join(line.translate(table) if number in numbers else line for number, line in lines)


def _mask_free_text(match: re.Match[str]) -> str:
    """Remove a comment, or replace a quoted or block text with "x". Keep the number of lines."""
    placeholder = "" if match[0].startswith("#") else "x"
    return (match["key"] or "") + placeholder + "\n" * match[0].count("\n")
