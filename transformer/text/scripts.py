"""Detect the script (the writing system) of a text.

Latin letters occur in every language, in names and units. So each text gets a one-byte "mark" that
holds two facts: the most common script among its non-Latin letters, and whether its Latin letters
outnumber the non-Latin ones.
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
_MOSTLY_LATIN = 128  # This is the top bit of a mark. The other bits are an index into SCRIPTS.
_LETTERS_PER_IDEOGRAPH = 3  # A Chinese, Japanese or Korean character counts as this many letters.
_ASCII_LETTER = re.compile("[A-Za-z]")


def script_marks(texts: Sequence[str]) -> np.ndarray:
    """Return a uint8 code (a mark) for the writing system of each text, or 0 for no letters."""
    marks = np.zeros(len(texts), np.uint8)
    non_ascii = [index for index, text in enumerate(texts) if not text.isascii()]
    marks[[index for index, text in enumerate(texts) if _ASCII_LETTER.search(text)]] = _MOSTLY_LATIN
    if not non_ascii:
        return marks
    # Count the letters of all texts in one call, into `counts` [texts, scripts].
    joined = "".join([texts[index] for index in non_ascii]).encode("utf-32-le", "surrogatepass")
    offsets = np.repeat(
        np.arange(len(non_ascii)) * len(SCRIPTS), [len(texts[index]) for index in non_ascii]
    )
    bins = offsets + _script_table()[np.frombuffer(joined, "<u4")]
    counts = np.bincount(bins, minlength=len(non_ascii) * len(SCRIPTS)).reshape(len(non_ascii), -1)
    latin_counts = counts[:, _LATIN].copy()
    counts[:, [_NONE, _LATIN]] = 0
    for script in (_JAPANESE, _KOREAN):  # Both languages also use Chinese characters.
        uses_script = counts[:, script] * 5 > counts[:, _CHINESE]
        counts[uses_script, script] += counts[uses_script, _CHINESE]
        counts[uses_script, _CHINESE] = 0
    counts[:, [_CHINESE, _JAPANESE, _KOREAN]] *= _LETTERS_PER_IDEOGRAPH
    marks[non_ascii] = counts.argmax(axis=1) + _MOSTLY_LATIN * (latin_counts > counts.sum(axis=1))
    return marks


def usual_script(marks: np.ndarray) -> str:
    """Return the name of the most common writing system in `marks`, from `script_marks`."""
    main_scripts = np.where(marks >= _MOSTLY_LATIN, np.uint8(_LATIN), marks)
    return SCRIPTS[int(np.bincount(main_scripts[main_scripts > 0], minlength=1).argmax())]


def is_other_script(marks: np.ndarray, script: str) -> np.ndarray:
    """Return a mask of the texts that have letters and cannot be in the writing system `script`."""
    if script == "Latin":
        return (marks > 0) & (marks < _MOSTLY_LATIN)
    accepted = [SCRIPTS.index(script)]
    if script == "Japanese":  # A Japanese text may consist of Chinese characters only.
        accepted.append(_CHINESE)
    return (marks > 0) & ~np.isin(marks % _MOSTLY_LATIN, accepted)


@functools.cache
def _script_table() -> np.ndarray:
    """Return the index into SCRIPTS of every code point.

    The writing system of a letter is the first word of the letter's Unicode name.
    """
    script_by_word = {name.upper(): index for index, name in enumerate(SCRIPTS)}
    script_by_word.update(CJK=_CHINESE, HIRAGANA=_JAPANESE, KATAKANA=_JAPANESE, HANGUL=_KOREAN)
    table = np.zeros(0x110000, np.uint8)
    for letter in filter(str.isalpha, map(chr, range(0x10000))):
        name = unicodedata.name(letter, "").removeprefix("FULLWIDTH ").removeprefix("HALFWIDTH ")
        table[ord(letter)] = script_by_word.get(name.partition(" ")[0], _NONE)
    table[0x20000:0x40000] = _CHINESE
    return table
