"""What a reader is asked for, and which of a file's columns that means."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from transformer.config.data import Corpus, as_list
from transformer.errors import UserError
from transformer.text.languages import language_of
from transformer.text_files import Decoding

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
_COUNTER = re.compile(r"|#|id|\w+ id|idx|index|key|no\.?|nr\.?|number|row|unnamed: 0|序号|编号")


@dataclass(frozen=True)
class Request:
    corpus: Corpus
    prefix: str  # of the corpus's settings in messages: "data.train.news." or "--"
    languages: tuple[str | None, str | None]
    warn: Callable[[str], None]
    bad_bytes: str | None = None  # refuse or drop; None where pairs may not be dropped

    def decoding(self, file_index: int = 0, default: str = "utf-8") -> Decoding:
        encodings = as_list(self.corpus.encoding) or [default]
        advice = f"If it has another encoding, such as gb18030, set {self.prefix}encoding."
        if self.bad_bytes:
            advice += " To leave such pairs out, set data.bad_bytes to drop."
        return Decoding(encodings[file_index % len(encodings)], advice, self.bad_bytes == "drop")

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
                    others = [at for at in others if language_of(names[at])]
                others = [at for at in others if not is_counter(names[at])]
                if len(others) == 1:
                    found[found.index(-1)] = others[0]
        is_sound = all(0 <= at < len(names) for at in found) and len(set(found)) == len(found)
        return found if is_sound else None

    def cannot_choose(self, origin: object, names: Sequence[str], kind: str) -> UserError:
        listed = ", ".join(repr(name[:40]) for name in names[:20]) or "none"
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
    """The place of `wanted`, or -1. `en` also finds ` EN`, `translation.en`, `en-GB`, `English`."""
    plain = plain_name(wanted)
    language = language_of(wanted)
    tests: list[Callable[[str], object]] = [
        lambda name: name == wanted,
        lambda name: plain_name(name) == plain,
        lambda name: plain_name(name.rpartition(".")[2]) == plain,
        lambda name: re.fullmatch(rf"{re.escape(plain)} (text|sentence|segment)", plain_name(name)),
        # A region that is asked for must be there: zh-TW is not zh-CN.
        lambda name: language and " " not in plain and language_of(name) == language,
    ]
    for test in tests:
        if matches := [at for at, name in enumerate(names) if test(name)]:
            return matches[0] if len(matches) == 1 else -1
    return -1


def is_counter(name: str) -> bool:
    """Whether a column seems to number the rows, though `id` and `no` are languages too."""
    return bool(_COUNTER.fullmatch(plain_name(name)))


def plain_name(name: str) -> str:
    return " ".join(re.split(r"[\s_-]+", name.strip().casefold()))
