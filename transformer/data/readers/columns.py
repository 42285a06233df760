"""What a reader is asked for, and which of a file's columns that means."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from transformer.config.sections.data import Corpus, as_list
from transformer.text.languages import language_of
from transformer.utils.errors import UserError
from transformer.utils.text_files import TextEncoding

Record = tuple[int, tuple[str, ...]]  # the line or row; the source, the target, more references

SOURCE_NAMES = (
    "source",
    "src",
    "input",
    "prompt",
    "original",
    "question",
    "原文",
    "源文",
    "源语言",
)
TARGET_NAMES = (
    *("target", "tgt", "trg", "output", "completion", "translation", "reference", "ref"),
    *("answer", "response", "summary", "译文", "譯文", "目标语言"),
)
_FILLER = re.compile(r"\b(text|sentence|segment)s?\b|句子|文本|\(.{1,20}\)")
_COUNTER = re.compile(r"|#|id|\w+ id|idx|index|key|no\.?|nr\.?|number|row|unnamed: 0|序号|编号")


@dataclass(frozen=True)
class ColumnSelection:
    corpus: Corpus
    prefix: str  # of the corpus's settings in messages: "data.train.news." or "--"
    languages: tuple[str | None, str | None]
    warn: Callable[[str], None]
    bad_bytes: str | None = None  # refuse or drop; None where pairs may not be dropped
    # By width, the columns that a header chose, for later shards that have none.
    earlier_columns: dict[int, list[int]] = field(default_factory=dict)

    def decoding(self, file_index: int = 0, default: str = "utf-8") -> TextEncoding:
        encodings = as_list(self.corpus.encoding) or [default]
        advice = f"If it has another encoding, such as gb18030, set {self.prefix}encoding."
        if self.bad_bytes:
            advice += " To leave such pairs out, set data.bad_bytes to drop."
        return TextEncoding(
            encodings[file_index % len(encodings)], advice, self.bad_bytes == "drop"
        )

    def choose(self, names: Sequence[str]) -> list[int] | None:
        """The places in `names` of the source and the targets, if anything tells them."""
        if self.corpus.columns:
            found = [
                one - 1 if isinstance(one, int) else find_name(one, names)
                for one in self.corpus.columns
            ]
        else:
            found = [
                next((at for one in wanted if one and (at := find_name(one, names)) >= 0), -1)
                for wanted in (
                    (self.languages[0], *SOURCE_NAMES),
                    (self.languages[1], *TARGET_NAMES),
                )
            ]
            if max(found) >= 0 > min(found):  # then the other is the one language left, if any
                others = [at for at in range(len(names)) if at != max(found)]
                if len(others) > 1:
                    others = [at for at in others if column_language(names[at])]
                others = [at for at in others if not is_counter(names[at])]
                if self.languages[found.index(-1)]:  # another language does not stand in for it
                    others = [at for at in others if not column_language(names[at])]
                if len(others) == 1:
                    found[found.index(-1)] = others[0]
        has_finite_scores = all(0 <= at < len(names) for at in found) and len(set(found)) == len(
            found
        )
        return found if has_finite_scores else None

    def cannot_choose(self, origin: object, names: Sequence[str], kind: str) -> UserError:
        listed = ", ".join(repr(name[:40]) for name in names[:20]) or "none"
        if not self.corpus.columns and any(self.languages):
            listed += f", and the languages asked for are {' to '.join(map(str, self.languages))}"
        if self.corpus.columns:
            return UserError(
                f"{origin}: {self.prefix}columns names {self.corpus.columns}, but the {kind} "
                f"there are: {listed}."
            )
        return UserError(
            f"{origin}: the {kind} are {listed}. Say which are source and target with "
            f"{self.prefix}columns."
        )


def find_name(wanted: str, names: Sequence[str]) -> int:
    """The place of `wanted`, or -1 if it is missing or ambiguous."""
    matches = matching_names(wanted, names)
    return matches[0] if len(matches) == 1 else -1


def matching_names(wanted: str, names: Sequence[str]) -> list[int]:
    """The best matches. `en` also finds ` EN`, `translation.en`, `en-GB` and `English text`."""
    plain, language = plain_name(wanted), language_of(wanted)
    tests: list[Callable[[str], object]] = [
        # Beside src_text, src names a language.
        lambda name: plain_name(name) == f"{plain} text" and plain in ("src", "tgt"),
        lambda name: name == wanted,
        lambda name: plain_name(name) == plain,
        lambda name: plain_name(name.rpartition(".")[2]) == plain,
        lambda name: _without_filler(name) == plain,
        lambda name: len(plain) <= 3 and name.casefold().startswith(f"{plain}-"),
        # zh-CN finds zh, but not zh-TW.
        lambda name: (
            language
            and column_language(name) == language
            and (" " not in plain or " " not in _without_filler(name))
        ),
    ]
    for test in tests:
        if matches := [at for at, name in enumerate(names) if test(name)]:
            return matches
    return []


def column_language(name: str) -> str | None:
    """That of `zh-CN`, and also of `text_zh`, `Chinese (Simplified)` and `中文句子`."""
    return language_of(name) or language_of(_without_filler(name))


def is_counter(name: str) -> bool:
    """Whether a column seems to number the rows, though `id` and `no` are languages too."""
    return bool(_COUNTER.fullmatch(plain_name(name)))


def plain_name(name: str) -> str:
    return " ".join(re.split(r"[\s_-]+", name.strip().casefold()))


def _without_filler(name: str) -> str:
    return _FILLER.sub("", plain_name(name)).strip()
