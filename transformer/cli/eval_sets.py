"""The test sets that `eval` is asked for: by flags, by a config, or by a run."""

from __future__ import annotations

import argparse
import logging
import os
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from transformer.cli import flags
from transformer.config.error_messages import complaint
from transformer.config.loading import load_run_config
from transformer.config.schema import Config
from transformer.config.sections.data import SINGLE_FILE_FORMATS, Corpus, DataConfig
from transformer.data.corpus import CorpusReader, Example, open_split
from transformer.data.prepared import PreparedData
from transformer.evaluation.references import warn_about_blank_references
from transformer.text.tokenizers.pair import Tokenizers
from transformer.training.run_folder import RunFolder
from transformer.utils.errors import UserError

logger = logging.getLogger(__name__)

UNNAMED = ""


class EvaluationSet(NamedTuple):
    examples: list[Example]
    tags: list[str]  # that its sources may start with


def find_test_sets(
    options: argparse.Namespace,
    config: Config | None,
    run: RunFolder,
    language: str | None,
    tokenizers: Tokenizers,
) -> tuple[dict[str, EvaluationSet], list[Path]]:
    """The examples to score, by the name of their set, and the files that they come from."""
    test_sets: dict[str, EvaluationSet] = {}
    if corpus := corpus_of_flags(options):
        source_language = config.data.source_language if config else None
        data = DataConfig(source_language=source_language, target_language=language)
        readers = [CorpusReader(UNNAMED, corpus, data, "--", tokenizers)]
    elif not run.config.is_file():
        raise UserError(f"{run.path} names no test set. Give --source and --reference.")
    else:
        data = _data_config(options, config, load_run_config(run.config).data)
        split = "test" if data.test or data.hold_out.test or data.is_sample else "valid"
        if split == "valid":
            logger.warning("data.test names no set, so the validation pairs are scored.")
        readers = open_split(data, split, tokenizers)
        if not readers:
            held_out = PreparedData.open(run.data).held_out[split]
            test_sets[UNNAMED] = EvaluationSet(held_out, data.tags)
    for reader in readers:
        tags = [reader.tag] if reader.tag else []
        test_sets[reader.name if reader.files else UNNAMED] = EvaluationSet(reader.examples(), tags)
    files = [file for reader in readers for file in reader.files]
    for name, (examples, _) in test_sets.items():
        if not examples:
            origin = name or (files[0] if files else "the held-out set")
            raise UserError(f"{origin} is empty. Give a test set with some lines.")
        warn_about_blank_references(name or "The test set", examples)
    return test_sets, files


def corpus_of_flags(options: argparse.Namespace) -> Corpus | None:
    if bool(options.source) != bool(options.reference):
        raise UserError("--source and --reference go together. Give both, or neither.")
    flags.text_encoding(options)  # only to check
    columns = [int(one) if one.isdecimal() else one for one in options.columns or ()]
    given = {
        **{key: getattr(options, key) for key in (*SINGLE_FILE_FORMATS, "source", "delimiter")},
        "target": options.reference,
        "encoding": options.encoding,
        "tag": options.tag,
        "columns": columns or None,
        "header": options.header and options.header == "true",
    }
    if all(value is None for value in given.values()):
        return None
    try:
        return Corpus.model_validate(given)
    except ValidationError as error:
        finding = error.errors()[0]
        subject = f"--{finding['loc'][0]}" if finding["loc"] else "the test set"
        problem = complaint(finding)
        raise UserError(f"{subject} {problem.replace('and target', 'and reference')}.") from None


def _data_config(
    options: argparse.Namespace, config: Config | None, trained: DataConfig
) -> DataConfig:
    """The run remembers the `--set` that it was trained with, so that need not be repeated."""
    if config is None:
        return trained
    asked = config.data
    if not asked.test and (asked.is_sample or trained.test or trained.hold_out.test):
        return trained.model_copy(update={"root": asked.root or trained.root})
    has_own_root = os.path.isdir(asked.root or "") or any(
        one.startswith("data") for one in options.set
    )
    if not has_own_root and os.path.isdir(trained.root or ""):
        remembered = flags.config_from(options, **{"data.root": trained.root}).data
        if remembered.test == trained.test:
            logger.info("data.root is %s, as it was in training.", trained.root)
            return remembered
    return asked
