"""The verdict on each training pair: kept, held out, or dropped for the first reason that holds."""

from __future__ import annotations

import enum
from collections.abc import Sequence

import numpy as np

from transformer.config.schema import Config
from transformer.data.corpus import CorpusReader
from transformer.data.packing import packed_lengths
from transformer.data.prepare.overlap import EvaluationKeys, is_among, pair_keys
from transformer.data.prepare.survey import Survey
from transformer.text.scripts import is_other_script, usual_script
from transformer.text.tokenizers.pair import SIDES
from transformer.utils.errors import UserError

_MOST_HELD_OUT = 1000
_SHORTEST_FOR_RATIO = 4  # pieces: "Hi." may well take ten in another language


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
    HELD_OUT_REVERSED = enum.auto()
    TOO_SHORT = enum.auto()
    TOO_LONG = enum.auto()
    LENGTH_RATIO = enum.auto()


class Cleaner:
    """Judges by the text at once, and by length in pieces when those are known.

    Without `drops_reversed`, the reverse of a validation or test pair is trained on. A run that
    began so needs that to get its data again.
    """

    def __init__(
        self,
        config: Config,
        corpora: Sequence[CorpusReader],
        survey: Survey,
        evaluation_keys: EvaluationKeys,
        drops_reversed: bool,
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
        if drops_reversed:
            is_evaluated = is_among(survey.unordered_keys(), evaluation_keys.unordered)
        else:
            is_evaluated = is_among(keys, evaluation_keys.ordered)
        for corpus, span in enumerate(survey.spans):
            self._judge_text(corpus, survey.facts[span], is_evaluated[span])
        if self._clean.duplicates:
            self._drop_duplicates(keys)
        self._hold_out(survey, drops_reversed)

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

    def _hold_out(self, survey: Survey, drops_reversed: bool) -> None:
        """The sources with the lowest hashes: a random choice that no order of the file changes."""
        asked = self._data.hold_out
        needs_valid = not (self._data.valid or self._data.is_sample)
        if not (self.verdicts == Verdict.KEPT).any() or not (needs_valid or asked.test):
            return
        source_keys = survey.facts["source_key"]
        candidates = self._first_pairs_of_sources(source_keys)
        source_count = len(candidates)
        valid = needs_valid * (asked.valid or min(max(source_count // 20, 1), _MOST_HELD_OUT))
        # The test slice goes first, with its reverses, so that validation holds none of them.
        for verdict, size in ((Verdict.HELD_OUT_TEST, asked.test), (Verdict.HELD_OUT_VALID, valid)):
            if not size:
                continue
            if verdict == Verdict.HELD_OUT_VALID and asked.test:
                candidates = self._first_pairs_of_sources(source_keys)
            chosen = candidates[:size]
            has_chosen_source = is_among(source_keys, source_keys[chosen])
            is_open = self.verdicts == Verdict.KEPT
            if drops_reversed:
                keys = survey.unordered_keys()
                is_same_pair = is_among(keys, keys[has_chosen_source])
                self.verdicts[is_open & is_same_pair] = Verdict.HELD_OUT_REVERSED
            self.verdicts[is_open & has_chosen_source] = Verdict.HELD_OUT_SOURCE
            self.verdicts[chosen] = verdict
            if not (self.verdicts == Verdict.KEPT).any():
                raise UserError(
                    f"data.train has {source_count} different sources after cleaning, too few to "
                    f"hold {asked.test + valid} out and train on the rest. Check its files, name a "
                    "data.valid, or lower data.hold_out."
                )

    def _first_pairs_of_sources(self, source_keys: np.ndarray) -> np.ndarray:
        """Return the index of each source's first kept pair, in the order of the sources' keys."""
        (kept,) = np.nonzero(self.verdicts == Verdict.KEPT)
        return np.asarray(kept[np.unique(source_keys[kept], return_index=True)[1]])
