"""Finding characters that look like YAML's punctuation, but which YAML reads as text.

A Chinese or Japanese keyboard types them, and so does a word processor. They are also right inside
names and prompts, so only those in the place of punctuation are reported.
"""

from __future__ import annotations

import re
import unicodedata
from typing import NamedTuple

_SPACES = "\u00a0\u2002\u2003\u2009\u200b\u202f\u3000\ufeff"
_MEANINGS = {
    **{chr(code + 0xFEE0): chr(code) for code in range(0x21, 0x7F)},  # the full-width forms
    **dict.fromkeys(_SPACES, " "),
    **dict(zip("“”‘’「」【】、。﹕–—−", '""\'\'""[],.:---')),
}
_ANY = "".join(_MEANINGS)
_NOT_QUOTES = "".join(key for key, meaning in _MEANINGS.items() if meaning not in "\"'")
_LINE_START = r"^ *(?:- +)*"
_VALUE_START = r"(?:^ *|[:-] +|[\[{,] *)"
_VALUE_END = r" *(?:$|[,\]}])"

# Comments, quoted text and block scalars, in which any character is right.
_FREE_TEXT = re.compile(
    r"(?<![^ \t\n])#.*"
    r"""|(?<![^ \n\[{,])(?:"(?:[^"\\]|\\[\s\S])*"|'(?:[^']|'')*')(?=[ ]*(?:$|[,:\]}#]))"""
    r"|^(?P<key>(?P<indent> *)\S.*? )[|>][-+0-9]*(?: +#.*)?(?:\n(?:(?P=indent) .*| *$))+",
    re.MULTILINE,
)
# The group of each pattern is the character that is reported. They apply to a single line.
_MISTAKES = [
    re.compile(pattern)
    for pattern in (
        rf"{_LINE_START}([{_SPACES}＃－–—])",  # indentation, a comment or a list item
        r"^ *[\w.-]+ *([：﹕＝])",  # after a key
        rf"{_LINE_START}[a-z_]+ *([：﹕])",  # in a list, other words may start a sentence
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
_ONLY_ASCII_AROUND = re.compile(rf"[ -~]*([{_NOT_QUOTES}])[ -~{_ANY}]*")  # as in `0。1` or `１０`
_LONGEST_LINE = 1000  # characters that are searched, as the patterns take quadratic time


class Lookalike(NamedTuple):
    line: int  # from 1
    character: str

    def describe(self, place: str) -> str:
        meaning = _MEANINGS[self.character]
        name = f"U+{ord(self.character):04X} {unicodedata.name(self.character).lower()}"
        wanted = "an ASCII space" if meaning == " " else f"the ASCII {meaning!r}"
        return (
            f"{place}: '{self.character}' ({name}) is read as ordinary text. Type {wanted}"
            f"{' and a space' if meaning == ':' else ''} in its place. If it is part of a name "
            "or a text, put that in ASCII quotes."
        )


def find_lookalikes(text: str) -> list[Lookalike]:
    """The first in each line of YAML that has any."""
    if text.isascii():
        return []
    found = []
    bare = _FREE_TEXT.sub(_blanked, text.replace("\r\n", "\n"))
    for number, whole_line in enumerate(bare.split("\n"), start=1):
        line = whole_line[:_LONGEST_LINE]
        matches = [pattern.search(line) for pattern in _MISTAKES]
        matches.append(_ONLY_ASCII_AROUND.fullmatch(line))
        if positions := [match.start(1) for match in matches if match]:
            found.append(Lookalike(number, line[min(positions)]))
    return found


def first_lookalike(text: str) -> Lookalike | None:
    """For text in which none can be right, such as the key of an override."""
    return next((Lookalike(1, character) for character in text if character in _MEANINGS), None)


def in_ascii(text: str, lookalikes: list[Lookalike]) -> str:
    """`text` with ASCII punctuation in the lines of `lookalikes`."""
    table = str.maketrans({key: ": " if to == ":" else to for key, to in _MEANINGS.items()})
    numbers = {lookalike.line for lookalike in lookalikes}
    lines = enumerate(text.split("\n"), start=1)
    return "\n".join(line.translate(table) if number in numbers else line for number, line in lines)


def _blanked(match: re.Match[str]) -> str:
    placeholder = "" if match[0].startswith("#") else "x"
    return (match["key"] or "") + placeholder + "\n" * match[0].count("\n")
