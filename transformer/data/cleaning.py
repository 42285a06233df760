"""The verdict on each training pair: kept, held out, or dropped for the first reason that holds."""

from __future__ import annotations

import enum
from collections.abc import Sequence

import numpy as np

from transformer.config.schema import Config
from transformer.data.corpus import CorpusReader
from transformer.data.packing import packed_lengths
from transformer.data.survey import Survey, text_keys
from transformer.errors import UserError
from transformer.text.scripts import is_other_script, usual_script
from transformer.text.tokenizers import SIDES

_MOST_HELD_OUT = 1000
_SHORTEST_FOR_RATIO = 4  # pieces: "Hi." may well take ten in another language
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Verdict(enum.IntEnum):
    KEPT = 0
    UNDECODABLE = enum.auto()
    EMPTY = enum.auto()
    COPY = enum.auto()
    WRONG_SCRIPT = enum.auto()
    OVERLAP = enum.auto()
    DUPLICATE = enum.auto()
    HELD_OUT_VALID = enum.auto()
    HELD_OUT_TEST = enum.auto()
    HELD_OUT_SOURCE = enum.auto()
    TOO_SHORT = enum.auto()
    TOO_LONG = enum.auto()
    LENGTH_RATIO = enum.auto()


class Cleaner:
    """Judges by the text at once, and by length in pieces when those are known."""

    def __init__(
        self,
        config: Config,
        corpora: Sequence[CorpusReader],
        survey: Survey,
        evaluation_keys: np.ndarray,
    ) -> None:
        self._data, self._clean = config.data, config.data.clean
        self._corpora, self._spans = corpora, survey.spans
        limits = (self._data.max_length, self._data.row_length, config.model.max_positions)
        self.longest, self._is_joined = min(filter(None, limits)), not config.model.encoder_layers
        self.verdicts = np.zeros(len(survey.facts), np.uint8)
        self.scripts: list[list[str]] = []  # of each corpus's two sides
        self.warnings: list[str] = []
        self._checks_ratio = [False] * len(corpora)
        keys = pair_keys(survey.facts["source_key"], survey.facts["target_key"])
        for corpus, span in enumerate(survey.spans):
            self._judge_text(corpus, survey.facts[span], np.isin(keys[span], evaluation_keys))
        if self._clean.duplicates:
            self._drop_duplicates(keys)
        self._hold_out(survey.facts["source_key"])

    def calibrate_ratio(self, corpus: int, sample_lengths: np.ndarray) -> None:
        """From the lengths [2, pairs] of a sample of the corpus, in pieces."""
        lopsided = self._is_lopsided(sample_lengths)
        self._checks_ratio[corpus] = self._applies("length_ratio", corpus, lopsided)

    def judge_lengths(self, corpus: int, lengths: np.ndarray, extra: np.ndarray) -> np.ndarray:
        """`lengths` [2, pairs] count a side's pieces, and `extra` [2, 1] its other ids."""
        whole = lengths + extra
        return np.select(
            [
                lengths.min(axis=0).clip(0) < self._clean.min_length,
                np.maximum(*packed_lengths(whole[0], whole[1], self._is_joined)) > self.longest,
                self._is_lopsided(lengths) & self._checks_ratio[corpus],
            ],
            [Verdict.TOO_SHORT, Verdict.TOO_LONG, Verdict.LENGTH_RATIO],
        )

    def _is_lopsided(self, lengths: np.ndarray) -> np.ndarray:
        shorter = np.maximum(lengths.min(axis=0), _SHORTEST_FOR_RATIO)
        return np.asarray(lengths.max(axis=0) > self._clean.max_ratio * shorter)

    def _judge_text(self, corpus: int, facts: np.ndarray, is_evaluated: np.ndarray) -> None:
        verdicts = self.verdicts[self._spans[corpus]]
        verdicts[facts["is_empty"]] = Verdict.EMPTY
        verdicts[facts["is_undecodable"]] = Verdict.UNDECODABLE
        is_usable = verdicts == Verdict.KEPT
        is_translated = is_usable & ~facts["is_copy"]
        marks = [facts[f"{side}_script"] for side in SIDES]
        scripts = [
            usual_script(side[is_translated if is_translated.any() else is_usable])
            for side in marks
        ]
        self.scripts.append(scripts)
        is_wrong = is_other_script(marks[0], scripts[0]) | is_other_script(marks[1], scripts[1])
        for step, verdict, is_hit in (
            ("copies", Verdict.COPY, facts["is_copy"]),
            ("wrong_script", Verdict.WRONG_SCRIPT, is_wrong),
            ("overlap", Verdict.OVERLAP, is_evaluated),
        ):
            is_open = verdicts == Verdict.KEPT
            if self._applies(step, corpus, is_hit[is_open]):
                verdicts[is_open & is_hit] = verdict

    def _applies(self, step: str, corpus: int, is_hit: np.ndarray) -> bool:
        """Most of a corpus is no accident: it may be for copying, summaries or a test of fit."""
        setting = getattr(self._clean, step)
        if setting == "auto" and 2 * is_hit.sum() > len(is_hit):
            self.warnings.append(
                f"data.clean.{step} would drop {is_hit.mean():.0%} of {self._corpora[corpus].name}"
                ", so it is left off there. Set it to true or false to settle it."
            )
            return False
        return bool(setting)

    def _drop_duplicates(self, keys: np.ndarray) -> None:
        """The first one stays, in the corpus of most weight. Another tag makes another pair."""
        tags = [reader.tag for reader in self._corpora]
        candidates = []
        for reader, span in sorted(zip(self._corpora, self._spans), key=lambda one: -one[0].weight):
            keys[span] += np.uint64(tags.index(reader.tag))
            candidates.append(span.start + np.nonzero(self.verdicts[span] == Verdict.KEPT)[0])
        order = np.concatenate(candidates)
        order = order[np.argsort(keys[order], kind="stable")]
        in_order = keys[order]
        self.verdicts[order[1:][in_order[1:] == in_order[:-1]]] = Verdict.DUPLICATE

    def _hold_out(self, source_keys: np.ndarray) -> None:
        """The sources with the lowest hashes: a random choice that no order of the file changes."""
        asked = self._data.hold_out
        needs_valid = not (self._data.valid or self._data.is_sample)
        (kept,) = np.nonzero(self.verdicts == Verdict.KEPT)
        if not len(kept) or not (needs_valid or asked.test):
            return
        sources, firsts = np.unique(source_keys[kept], return_index=True)
        valid = needs_valid * (asked.valid or min(max(len(sources) // 20, 1), _MOST_HELD_OUT))
        total = asked.test + valid
        if total >= len(sources):
            raise UserError(
                f"data.train has {len(sources)} different sources after cleaning, too few to hold "
                f"{total} out and train on the rest. Check its files, name a data.valid, or lower "
                "data.hold_out."
            )
        self.verdicts[kept[source_keys[kept] < sources[total]]] = Verdict.HELD_OUT_SOURCE
        self.verdicts[kept[firsts[: asked.test]]] = Verdict.HELD_OUT_TEST
        self.verdicts[kept[firsts[asked.test : total]]] = Verdict.HELD_OUT_VALID


def pair_keys(source_keys: np.ndarray, target_keys: np.ndarray) -> np.ndarray:
    return source_keys * _ODD + target_keys


def evaluation_keys(config: Config, corpora: Sequence[CorpusReader]) -> np.ndarray:
    """The keys of the pairs in validation and test sets, each source with each reference."""
    pairs = [
        (source.strip(), reference.strip())
        for reader in corpora
        for shard in reader.shards
        for _, (source, *references) in reader.records(shard)
        for reference in references
    ]
    sides = [text_keys(config, side, [pair[at] for pair in pairs]) for at, side in enumerate(SIDES)]
    return np.unique(pair_keys(*sides))
