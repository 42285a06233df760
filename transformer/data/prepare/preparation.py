"""From raw text to tokenizers and token stores, made once and reused while nothing changes."""

from __future__ import annotations

import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from transformer.config.fields import flatten
from transformer.config.schema import Config
from transformer.data.corpus import open_split
from transformer.data.prepare.cleaning import Cleaner, Verdict
from transformer.data.prepare.overlap import EvaluationKeys, evaluation_keys
from transformer.data.prepare.report import (
    count_verdicts,
    make_report,
    summarise,
    warn_of_lost_characters,
)
from transformer.data.prepare.survey import Survey, survey_corpora
from transformer.data.prepare.tokenizing import CHANGED_WHILE_READ, Encoder
from transformer.data.prepare.vocabulary import make_tokenizers, named_tokenizers, read_own_model
from transformer.data.prepared import (
    FORMAT_VERSION,
    INDEX,
    JOINED_KEY,
    REPORT,
    PreparedData,
    index_checksums,
    named_validation_examples,
    read_index,
)
from transformer.text.tokenizers.coverage import find_lost_characters
from transformer.text.tokenizers.pair import SIDES, Tokenizers
from transformer.utils.errors import UserError
from transformer.utils.files import staged_folder, write_json

logger = logging.getLogger(__name__)

MIX_KEY = "data.train.*.weight and tag"
GIVEN_TOKENIZER_KEY = "the digest of the tokenizer from finetune.model or tokenizer.vocab"
# This key is only in a stored recipe, and so in checkpoints. The first release did not write it.
_REVERSED_KEY = "whether the reverses of validation and test pairs are left out"
_PAIRS_THAT_SHOW_RATIOS = 2000


class Preparation:
    """Making one checks all inputs and writes nothing. `finish` writes, if there is need.

    `recipe` is all that the prepared data depends on, by config key. `tokenizers` are those of a
    model to start from.
    """

    def __init__(
        self, config: Config, folder: Path, threads: int = 1, tokenizers: Tokenizers | None = None
    ) -> None:
        data = config.data
        if data.is_sample and (data.valid or data.test):
            raise UserError(
                "data.valid or data.test is set, but data.train names no corpus. Name one, as in "
                "data.train: {mine: {source: a.en, target: a.de}}."
            )
        self._config, self._folder, self._threads = config, folder, threads
        self._given = tokenizers or named_tokenizers(config)
        self._corpora = open_split(data, "train", self._given)
        self._evaluation_keys = self._check_evaluation_sets()
        self._stamp = self._stamp_files()
        self._stored = read_index(folder) if (folder / INDEX).exists() else None
        self._survey: Survey | None = None
        self.recipe = _settings(config, self._given)
        if (
            self._stored
            and not data.is_sample
            and self._stored["inputs"].get("files") == self._stamp
        ):
            self.recipe["data.train"] = self._stored["recipe"]["data.train"]
        else:
            self.recipe["data.train"] = self._surveyed().digest

    def use_settings(self, config: Config) -> None:
        """For a config that differs only in the sizes of vocabularies and rows."""
        self._config = config
        self.recipe.update(_settings(config, self._given))

    def finish(
        self, is_trained_on: bool = False, trained_recipe: dict[str, Any] | None = None
    ) -> PreparedData:
        """Data that a run has trained on stays, even if the sets that it was cleaned of change.

        `trained_recipe` is the recipe in the run's checkpoint. If the data must be prepared again,
        it is cleaned by the rules of that recipe, so that the run gets the same pairs.
        """
        stored = self._stored
        inputs = {
            "files": self._stamp,
            "evaluation": hashlib.sha256(self._evaluation_keys.ordered.tobytes()).hexdigest(),
        }
        if stored and self._has_same_recipe(stored["recipe"]):
            drops_reversed = _REVERSED_KEY in stored["recipe"]
            if is_trained_on and not drops_reversed:
                self._warn_of_reversed_pairs()
            before = stored["inputs"]
            has_same_sets = before.get("evaluation") == inputs["evaluation"]
            if is_trained_on and not has_same_sets and self._config.data.clean.overlap:
                logger.warning(
                    "The validation or test sets have changed. The training data stays as it is, "
                    "so it may hold some of their pairs."
                )
            if is_trained_on or (
                drops_reversed and has_same_sets and self._has_same_report(before)
            ):
                if before.get("files") != self._stamp:  # so the next start need not read
                    before["files"] = self._stamp
                    write_json(self._folder / INDEX, stored)
                return PreparedData(self._folder, stored)
        drops_reversed = trained_recipe is None or _REVERSED_KEY in trained_recipe
        if not drops_reversed:
            self._warn_of_reversed_pairs()
        with staged_folder(self._folder, INDEX) as staging:
            self._build(staging, inputs, drops_reversed)
        return PreparedData.open(self._folder)

    def _has_same_recipe(self, stored_recipe: dict[str, Any]) -> bool:
        settings = {key: value for key, value in stored_recipe.items() if key != _REVERSED_KEY}
        return with_defaults(settings) == with_defaults(self.recipe)

    def _warn_of_reversed_pairs(self) -> None:
        """Several tags, or a file that is read twice, suggest training in both directions."""
        files = [file for reader in self._corpora for file in reader.files]
        if len(self._config.data.tags) > 1 or len(set(files)) < len(files):
            logger.warning(
                "This run began with an earlier release, and its training data stays as it was. "
                "If it trains in both directions, that data may hold validation and test pairs in "
                "reverse. A new run leaves them out."
            )

    def _has_same_report(self, inputs: dict[str, Any]) -> bool:
        """The same pairs may have moved to other names or lines, or have lost their warnings."""
        return self._survey is None or inputs["places"] == self._digest_places(self._survey)

    def _digest_places(self, survey: Survey) -> str:
        places = [
            (reader.name, list(map(str, reader.files)), span.stop)
            for reader, span in zip(self._corpora, survey.spans)
        ]
        return hashlib.sha256(json.dumps([places, survey.warnings]).encode()).hexdigest()

    def _surveyed(self) -> Survey:
        if self._survey is None:
            logger.info("Reading the training text.")
            self._survey = survey_corpora(self._config, self._corpora)
        return self._survey

    def _check_evaluation_sets(self) -> EvaluationKeys:
        """A fault in a test set is better found before days of training than after."""
        data = self._config.data
        valid, test = (open_split(data, split, self._given) for split in ("valid", "test"))
        keys, shared = evaluation_keys(self._config, valid, test)
        doubts = [warning for reader in (*valid, *test) for warning in reader.warnings]
        for warning in dict.fromkeys([*doubts, *shared]):
            logger.warning("%s", warning)
        examples = named_validation_examples(data, self._given)
        if self._given and not self._given.target.has_text:  # which refuses anything but ids
            self._given.target.encode_many([text for example in examples for text in example])
        if data.valid and not examples:
            raise UserError("data.valid holds no pair with text on both sides. Check its files.")
        return keys

    def _stamp_files(self) -> str:
        """Changes when a file, or the way to read it, may have. No tool can set a ctime back."""
        data = self._config.data
        statuses = [(str(file), file.stat()) for reader in self._corpora for file in reader.files]
        described = [
            data.model_dump(include={"train", "source_language", "target_language", "bad_bytes"}),
            data.clean.empty,
            _digest(self._given) if any(one.mindrecord for one in data.train.values()) else None,
            [(name, one.st_size, one.st_mtime_ns, one.st_ctime_ns) for name, one in statuses],
        ]
        return hashlib.sha256(json.dumps(described).encode()).hexdigest()

    def _build(self, folder: Path, inputs: dict[str, Any], drops_reversed: bool) -> None:
        config, survey = self._config, self._surveyed()
        cleaner = Cleaner(config, self._corpora, survey, self._evaluation_keys, drops_reversed)
        self._check_some_are_kept(cleaner, "Check its files and data.clean")
        tokenizers = self._learn_from_sample(survey, cleaner)
        tokenizers.save(folder)
        encoder = Encoder(
            self._corpora, tokenizers, cleaner, config.data.clean.strip, self._threads
        )
        fingerprint = encoder.write(folder)
        if self._stamp_files() != self._stamp:
            raise UserError(CHANGED_WHILE_READ)
        key = "max_length" if cleaner.longest == config.data.max_length else "row_length"
        lost_characters = dict(
            zip(SIDES, map(find_lost_characters, tokenizers, encoder.characters))
        )
        character_warnings = [
            warn_of_lost_characters(side, lost, counts)
            for (side, lost), counts in zip(lost_characters.items(), encoder.characters)
            if lost
        ]
        self._check_some_are_kept(
            cleaner, f"Raise data.{key}, or check data.clean", character_warnings
        )
        mix = [
            (int(np.count_nonzero(cleaner.verdicts[span] == Verdict.KEPT)), reader.weight)
            for reader, span in zip(self._corpora, survey.spans)
        ]
        index = {
            "format_version": FORMAT_VERSION,
            "recipe": {**self.recipe, _REVERSED_KEY: True} if drops_reversed else self.recipe,
            "inputs": {**inputs, "places": self._digest_places(survey)},
            "fingerprint": fingerprint,
            "tokenizers": tokenizers.describe(),
            "checksums": index_checksums(folder, tokenizers),
            "mix": mix,
            "held_out": {
                "valid": encoder.held_out[Verdict.HELD_OUT_VALID],
                "test": encoder.held_out[Verdict.HELD_OUT_TEST],
            },
        }
        warnings = [*survey.warnings, *cleaner.warnings, *character_warnings] + [
            f"no pair of {reader.name} is kept."
            for reader, (size, _) in zip(self._corpora, mix)
            if not size
        ]
        data = PreparedData(folder, index)
        report = make_report(
            self._corpora, survey.spans, cleaner, encoder, data, lost_characters, warnings
        )
        write_json(folder / REPORT, report)
        write_json(folder / INDEX, index)

    def _learn_from_sample(self, survey: Survey, cleaner: Cleaner) -> Tokenizers:
        tidy = str.strip if self._config.data.clean.strip else str
        sample = [one for one in survey.sample if cleaner.verdicts[one.at] == Verdict.KEPT]
        if not sample:
            raise UserError(
                "the tokenizer's sample holds no clean pair. Raise tokenizer.sample_pairs."
            )
        tokenizers = self._given
        if tokenizers is None:
            logger.info("Making the tokenizer from %s pairs.", f"{len(sample):,}")
            pairs = [(tidy(one.source), tidy(one.target)) for one in sample]
            tokenizers = make_tokenizers(self._config, pairs)
        for corpus, span in enumerate(survey.spans):
            own = sorted(one for one in sample if span.start <= one.at < span.stop)
            own = own[:_PAIRS_THAT_SHOW_RATIOS]
            sides = ([tidy(one.source) for one in own], [tidy(one.target) for one in own])
            lengths = [
                list(map(len, one.encode_many(side))) for one, side in zip(tokenizers, sides)
            ]
            cleaner.calibrate_ratio(corpus, np.array(lengths))
        survey.sample.clear()
        return tokenizers.with_prefix(self._config.data.source_prefix)

    def _check_some_are_kept(
        self, cleaner: Cleaner, way_out: str, warnings: Sequence[str] = ()
    ) -> None:
        counts = count_verdicts(cleaner.verdicts)
        if not counts["kept"]:
            for warning in warnings:  # there will be no report to hold them
                logger.warning("%s", warning)
            raise UserError(
                f"data.train leaves no pair to train on: {summarise(counts)}. {way_out}."
            )


def with_defaults(recipe: dict[str, Any]) -> dict[str, Any]:
    """A stored recipe lacks the keys that came after it. Its run had left them alone."""
    return {**_settings(Config(), None), **recipe}


def _digest(tokenizers: Tokenizers | None) -> str | None:
    if tokenizers is None:
        return None
    described = json.dumps(tokenizers.describe()).encode()
    return hashlib.sha256(
        b"".join([described, *(one.serialized for one in tokenizers)])
    ).hexdigest()[:16]


def _settings(config: Config, given: Tokenizers | None) -> dict[str, Any]:
    data = config.data
    mix = [[corpus.weight, corpus.tag] for corpus in data.train.values()]
    own_models = {key: read_own_model(config, key) for key in ("model", "source_model")}
    settings = {
        "data": {
            "valid": "named" if data.valid or data.is_sample else "held out",
            MIX_KEY.removeprefix("data."): mix if any(one != [1, None] for one in mix) else None,
            **data.model_dump(
                include={"hold_out", "clean", "source_prefix", "max_length", "row_length"}
            ),
        },
        "tokenizer": {
            **config.tokenizer.model_dump(exclude={"vocab", "codes"}),
            **{
                key: one and hashlib.sha256(one).hexdigest()[:16] for key, one in own_models.items()
            },
        },
        "model.max_positions": config.model.max_positions,
        GIVEN_TOKENIZER_KEY: _digest(given),
        JOINED_KEY: not config.model.encoder_layers,
    }
    return flatten(settings)
