"""Which writing system a text is in.

Latin letters turn up in every language, in names and units. So a text has two marks: the script of
most of its other letters, and whether its Latin ones outweigh those.
"""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

_ALPHABETS = (
    *("Cyrillic", "Greek", "Arabic", "Hebrew", "Armenian", "Georgian", "Ethiopic", "Devanagari"),
    *("Bengali", "Gurmukhi", "Gujarati", "Oriya", "Tamil", "Telugu", "Kannada", "Malayalam"),
    *("Sinhala", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan", "Mongolian"),
)
SCRIPTS = ("none", "Latin", "Chinese", "Japanese", "Korean", *_ALPHABETS)
_NONE, _LATIN, _CHINESE, _JAPANESE, _KOREAN = range(5)
_MOSTLY_LATIN = 128  # the flag in a mark; the rest is an index into SCRIPTS
_LETTERS_PER_IDEOGRAPH = 3
_ASCII_LETTER = re.compile("[A-Za-z]")


def script_marks(texts: Sequence[str]) -> np.ndarray:
    """uint8, one for each text; 0 if it has no letters."""
    marks = np.zeros(len(texts), np.uint8)
    others = [at for at, text in enumerate(texts) if not text.isascii()]
    marks[[at for at, text in enumerate(texts) if _ASCII_LETTER.search(text)]] = _MOSTLY_LATIN
    if not others:
        return marks
    joined = "".join([texts[at] for at in others]).encode("utf-32-le", "surrogatepass")
    offsets = np.repeat(np.arange(len(others)) * len(SCRIPTS), [len(texts[at]) for at in others])
    cells = offsets + _script_table()[np.frombuffer(joined, "<u4")]
    counts = np.bincount(cells, minlength=len(others) * len(SCRIPTS)).reshape(len(others), -1)
    latin = counts[:, _LATIN].copy()
    counts[:, [_NONE, _LATIN]] = 0
    for script in (_JAPANESE, _KOREAN):  # both write Han characters too
        has_it = counts[:, script] * 5 > counts[:, _CHINESE]
        counts[has_it, script] += counts[has_it, _CHINESE]
        counts[has_it, _CHINESE] = 0
    counts[:, [_CHINESE, _JAPANESE, _KOREAN]] *= _LETTERS_PER_IDEOGRAPH
    marks[others] = counts.argmax(axis=1) + _MOSTLY_LATIN * (latin > counts.sum(axis=1))
    return marks


def usual_script(marks: np.ndarray) -> str:
    main = np.where(marks >= _MOSTLY_LATIN, np.uint8(_LATIN), marks)
    return SCRIPTS[int(np.bincount(main[main > 0], minlength=1).argmax())]


def is_other_script(marks: np.ndarray, script: str) -> np.ndarray:
    """Which texts have letters and cannot be in `script`."""
    if script == "Latin":
        return (marks > 0) & (marks < _MOSTLY_LATIN)
    fitting = [SCRIPTS.index(script), *([_CHINESE] if script == "Japanese" else [])]
    return (marks > 0) & ~np.isin(marks % _MOSTLY_LATIN, fitting)


@functools.cache
def _script_table() -> np.ndarray:
    """The script of each code point. A letter's Unicode name starts with it."""
    by_word = {name.upper(): index for index, name in enumerate(SCRIPTS)}
    by_word.update(CJK=_CHINESE, HIRAGANA=_JAPANESE, KATAKANA=_JAPANESE, HANGUL=_KOREAN)
    table = np.zeros(0x110000, np.uint8)
    for letter in filter(str.isalpha, map(chr, range(0x10000))):
        name = unicodedata.name(letter, "").removeprefix("FULLWIDTH ").removeprefix("HALFWIDTH ")
        table[ord(letter)] = by_word.get(name.partition(" ")[0], _NONE)
    table[0x20000:0x40000] = _CHINESE
    return table
