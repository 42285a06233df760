"""Find the placeholders, tags and other syntax that are written inside a string."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import regex

from transformer.text.tokenizers.base import Tokenizer
from transformer.translation.preparation.words import OBJECT, Span
from transformer.utils.errors import UserError

_PRINTF_FLAGS = r"[-+#0']{0,3}(?:\d++|\*)?(?:\.(?:\d++|\*))?(?:hh|ll|[hlLzjt])?"
# A rare conversion counts only if no letter follows it, because it may be the start of a word.
_PRINTF_END = rf"{_PRINTF_FLAGS}(?:[sdiufFeEgGxXcpr@]|[A-Za-z](?![A-Za-z]))"
_URL_CHARACTER = r"[^\s<>\"`()\\\p{Han}\p{Hiragana}\p{Katakana}\u3000-\u303f\uff01-\uff60“”]"
# Chinese has no spaces, so only a Latin letter or a digit shows that a word is going on.
_NOT_IN_WORD = r"(?<![\p{Latin}\d_])"
_FILE_NAME = r"(?:\.{0,2}[A-Za-z0-9_~$*-]++)++"  # A full stop at its end belongs to the sentence.
# An escaped apostrophe belongs to its word, so the translation need not have one. The tokenizer of
# Moses also puts a space beside it: "dog &apos;s" in English, and "l&apos; homme" in French.
_APOSTROPHE = (
    r"(?<=\p{L})&(?:apos|rsquo|#0?39|#x27|#8217);\p{L}"
    r"|&apos;(?:s|t|d|m|re|ve|ll)\b|(?<=\b\p{L}|qu)&apos; "
)

# Every repetition has a bound or cannot fail, so that the search takes linear time.
_TAG = (
    r"(?!(?<=\w)<\w++(?: [A-Za-z]++){2,}+>)"  # This is prose: if a<b and c>d
    r"</?[A-Za-z0-9][\w:.-]{0,60}+"
    r"(?:\s++[\w:.-]++=(?:\\?\"[^\"<]*+\"|'[^'<]*+'|[^\s<>]++)|\s++[A-Za-z-]++(?=[\s/>]))*+\s*+/?>"
)
_PLACEHOLDERS = [
    r"(?P<ticks>`{1,3})[^`\n]{1,300}+(?<! )(?P=ticks)",  # `code`, but not `one' or `two'
    rf"(?:(?:https?|ftp)://|{_NOT_IN_WORD}(?<!\.)www\.)(?:{_URL_CHARACTER}|\([^\s()]{{0,80}}+\))+"
    r"(?<![.,;:!?'\]،؛؟»])",
    r"(?<![A-Za-z0-9._+-])[A-Za-z0-9._+-]{1,64}+@[A-Za-z0-9-]{1,63}+(?:\.[A-Za-z0-9-]{1,63}+){1,8}",
    r"\{\{\{?[^{}\n]{1,200}+\}\}\}?",  # {{x}}
    r"\{%[^{}\n]{1,200}%\}",  # {% if x %}
    r"[$%#]\{[^{}\n]{1,200}+\}",  # ${x}
    r"\{(?:[\w.$\[\]-]{0,100}+(?:[!:,][^{}\n]{0,60}+)?| \$?[\w.-]{1,100}+ )\}",  # {0:.2f}, { $x }
    r"(?:\$t?|\\)\([^()\n]{1,200}+\)",  # $t(key) of i18next, $(x) of Make, \(x) of Swift
    rf"{_NOT_IN_WORD}(?<!\$)\$[A-Za-z_][A-Za-z0-9_]*+(?:\$(?![A-Za-z_{{]))?",  # $x, $X$
    r"%(?:\d++\$)?#@\w{1,100}+@",  # a plural of iOS
    rf"%(?:\d++\$|\([\w.]++\)){_PRINTF_END}",  # %1$s, %(name)s
    r"(?<!\d)%[A-Z][A-Z0-9_]++%",  # %NAME%
    r"(?<!\d)%L\d\d?",  # Qt
    rf"(?<!\d)%(?:{_PRINTF_END}|\d{{1,2}}(?![.,]?\d))",  # %s, %1
    rf"%{_PRINTF_FLAGS}[sdiuf@](?![A-Za-z])",  # %s after a digit, but not 5%discount
    r"%%",
    rf"(?!{_APOSTROPHE})&(?:[A-Za-z]{{2,10}}|#\d{{1,7}}|#x[0-9A-Fa-f]{{1,6}});",
    OBJECT,
]
# These are kept too, but a model that writes one of its own breaks no program.
_CODE = [
    rf"{_NOT_IN_WORD}(?:[A-Za-z]:|\\\\{_FILE_NAME})(?:\\++{_FILE_NAME})++",  # C:\dir
    rf"(?<![^\s(\"'“])[~.]{{0,2}}(?:/{_FILE_NAME}){{2,}}+",  # /etc/hosts
    rf"{_NOT_IN_WORD}[A-Za-z][A-Za-z0-9]*+(?:_++[A-Za-z0-9]++)++(?:\(\))?",  # snake_case
    r"(?<![^\s(\[\"'“])(?:-[A-Za-z], )?--[a-z][a-z0-9-]++",  # -h, --help
    r"(?<![^\s(\[\"'“])[:@][A-Za-z_][A-Za-z0-9_]++",  # :name, @name
]
_PATTERNS = {
    "tag": _TAG,
    "placeholder": "|".join(_PLACEHOLDERS),
    "code": "|".join(_CODE),
    "wrap": r"(?<=\S)(?:\\r)?\\n(?=\p{Ll})",  # \n written as two characters, inside a sentence
    "boundary": r"(?:\\[nrt])++",
    "emoji": r"(?:\p{Emoji_Presentation}|\p{Extended_Pictographic}\ufe0f)"
    r"(?:[\p{Emoji_Presentation}\ufe0f]|\u200d\p{Extended_Pictographic})*+",
}
_BUILT_IN = "|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _PATTERNS.items())
_SYNTAX_KINDS = ("tag", "placeholder", "wrap", "boundary")
# Most lines have none of these, and this test is much quicker than the patterns above.
_MAY_MATCH = regex.compile(r"[<`{%$&@_/\\\ufffc\ufe0f\p{Emoji_Presentation}]|www\.|--|:\w")
# A program fills these in the order in which they stand.
_UNNUMBERED = regex.compile(rf"%{_PRINTF_END}|\{{(?:[!:][^{{}}]*)?\}}")
_NON_LATIN_WORD = regex.compile(r"[\p{L}--\p{Latin}][[\p{L}\p{M}]--\p{Latin}]*+", regex.VERSION1)

# These are the parts of an ICU message, such as {n, plural, one {# file} other {# files}}.
_ICU_CASE = r"\s*+=?[\w.-]++\s*+\{"
_ICU_PART = regex.compile(
    r"(?P<start>\{\s*+[\w.]++\s*+,\s*+(?P<type>plural|selectordinal|select)\s*+,"
    rf"(?:\s*+offset:\s*+\d++)?{_ICU_CASE})"
    rf"|(?P<argument>\{{[^{{}}]*+\}})|\}}{_ICU_CASE}|(?P<end>\}}\s*+\}})|(?P<count>#)"
)


class Match(NamedTuple):
    span: Span
    kind: str  # a key of `_PATTERNS`


class PlaceholderFinder:
    """Finds the built-in kinds of placeholder, and the matches of the user's `patterns`.

    `is_unknown` tells whether the model has never seen a character. A word that has only such
    characters is kept as code is.
    """

    def __init__(self, patterns: tuple[str, ...], is_unknown: Callable[[str], bool]) -> None:
        self._patterns = list(map(compile_pattern, patterns))
        self._is_unknown = functools.lru_cache(maxsize=None)(is_unknown)

    def matches(self, text: str) -> Iterator[Match]:
        """Yield the matches from left to right. Of two that overlap, the earlier one wins."""
        found = [
            Match(match.span(), "placeholder")
            for pattern in self._patterns
            for match in pattern.finditer(text)
            if match[0].strip()
        ]
        if _MAY_MATCH.search(text):
            found += _built_in_matches(text)
        if not text.isascii():
            words = _NON_LATIN_WORD.finditer(text)
            found += [
                Match(word.span(), "code") for word in words if all(map(self._is_unknown, word[0]))
            ]
        position = 0
        for match in sorted(found, key=lambda match: (match.span[0], -match.span[1])):
            if match.span[0] >= position:
                yield match
                position = match.span[1]

    def syntax_spans(self, text: str) -> list[Span]:
        """Return the spans that a program would read as a placeholder, a tag or an escape."""
        return [match.span for match in self.matches(text) if match.kind in _SYNTAX_KINDS]

    def blank_out(self, output: str, literals: Iterable[str], kept: Collection[str]) -> str:
        """Overwrite with `OBJECT` each placeholder and tag that a model has written itself.

        `literals` are those of the source, which are found in any context. `kept` are never found.
        """
        for literal in literals:
            if literal not in kept:
                output = output.replace(literal, OBJECT * len(literal))
        spans = [span for span in self.syntax_spans(output) if output[slice(*span)] not in kept]
        return _overwritten(output, spans, OBJECT)


@functools.lru_cache(maxsize=8)
def finder_for(patterns: tuple[str, ...], tokenizer: Tokenizer) -> PlaceholderFinder:
    return PlaceholderFinder(patterns, lambda character: not tokenizer.has_token_for(character))


@functools.lru_cache(maxsize=256)
def compile_pattern(pattern: str) -> regex.Pattern[str]:
    try:
        return regex.compile(pattern)
    except regex.error as error:
        raise UserError(
            f"the pattern {pattern[:100]!r} is not a regular expression: {error}."
        ) from None


def is_unnumbered(placeholder: str) -> bool:
    """Return whether a placeholder must keep its order, as `%s` must."""
    return _UNNUMBERED.fullmatch(placeholder) is not None


def _built_in_matches(text: str) -> list[Match]:
    icu_matches = list(_icu_matches(text)) if "{" in text else []
    # The braces of an ICU message must not become part of another match, as in `other {{name}}`.
    rest = _overwritten(text, [match.span for match in icu_matches], "\n")
    return icu_matches + [
        Match(match.span(), next(kind for kind in _PATTERNS if match[kind]))
        for match in compile_pattern(_BUILT_IN).finditer(rest)
    ]


def _icu_matches(text: str) -> Iterator[Match]:
    """Yield the syntax around the cases of each plural and choice, and each `#` in a plural."""
    is_in_plural: list[bool] = []  # There is one entry for each open plural or choice.
    for part in _ICU_PART.finditer(text):
        if part["start"]:
            is_in_plural.append(part["type"] != "select" or any(is_in_plural[-1:]))
        if not is_in_plural or part["argument"]:
            continue
        if not part["count"]:
            yield Match(part.span(), "boundary")
        elif is_in_plural[-1]:
            yield Match(part.span(), "placeholder")
        if part["end"]:
            is_in_plural.pop()


def _overwritten(text: str, spans: Iterable[Span], character: str) -> str:
    """Return `text` with each of `spans`, which are in order, filled with `character`."""
    pieces, position = [], 0
    for start, end in spans:
        pieces += [text[position:start], character * (end - start)]
        position = end
    return "".join(pieces) + text[position:]
