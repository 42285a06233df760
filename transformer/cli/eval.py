"""`mindseq eval`"""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
import os
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from transformer.cli import options as flags
from transformer.config.data import SINGLE_FILE_FORMATS, Corpus, DataConfig
from transformer.config.loading import load_config
from transformer.config.messages import complaint
from transformer.config.schema import Config
from transformer.data.corpus import CorpusReader, Example, open_split
from transformer.data.prepared import PreparedData
from transformer.errors import UserError
from transformer.evaluation.suite import run_model
from transformer.text.piece_list import NO_VOCABULARY
from transformer.text.tokenizers import Tokenizers
from transformer.training.run_folder import RunFolder
from transformer.translator import search_options

logger = logging.getLogger(__name__)

_UNNAMED = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config_flags(parser)
    flags.add_model_flag(parser, required=False)
    group = parser.add_argument_group("a test set, in place of the config's")
    group.add_argument("--source", metavar="F")
    group.add_argument(
        "--reference", metavar="F", nargs="+", action="extend", help="translations of --source"
    )
    for name in SINGLE_FILE_FORMATS:
        group.add_argument(f"--{name}", metavar="F")
    group.add_argument(
        "--columns", metavar="C", nargs="+", help="names or numbers: the source, then references"
    )
    group.add_argument("--header", choices=["true", "false"], help="default: guessed")
    group.add_argument("--delimiter", metavar="D", help="comma, semicolon, tab or pipe")
    flags.add_text_flags(parser)
    parser.add_argument("--output", metavar="F", help="write the translations, set after set")
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    parser.add_argument("--target-language", metavar="L", help="such as zh: picks BLEU's tokenizer")
    flags.add_device_flags(parser)
    flags.add_decoding_flags(parser)


def run(options: argparse.Namespace) -> None:
    config = flags.config_unless_model(options)
    stored, decoding = flags.open_chosen_model(options, config), flags.decoding_options(options)
    card, run_folder = stored.card, RunFolder(config.run_dir if config else options.model)
    search_options(card, **decoding)  # only to check
    flags.check_tag(options, card)
    language = options.target_language or (config and config.data.target_language)
    language = language or card.target_language
    test_sets, files = _test_sets(options, config, run_folder, language, card.tokenizers)

    if not card.tokenizers.target.has_text:
        logger.warning("%s", NO_VOCABULARY)

    results = {}
    with contextlib.ExitStack() as stack:
        output = options.output and stack.enter_context(flags.open_output(options.output, *files))
        translator = flags.load_translator(options, stored, config)
        for name, examples in test_sets.items():
            outputs = run_model(translator, examples, **decoding)
            results[name] = outputs.scores(language, card.tokenizers.target.has_text)
            if card.tokenizers.target.simplify_chinese:
                results[name]["references"] = "folded to simplified Chinese"
            if output:
                output.write("".join(f"{line}\n" for line in outputs.hypotheses).encode())
    if options.json:
        print(json.dumps(results.get(_UNNAMED, results), indent=2, ensure_ascii=False))
    else:
        print("\n".join(_describe(name, scores) for name, scores in results.items()))


def _test_sets(
    options: argparse.Namespace,
    config: Config | None,
    run: RunFolder,
    language: str | None,
    tokenizers: Tokenizers,
) -> tuple[dict[str, list[Example]], list[Path]]:
    """The examples to score, by the name of their set, and the files that they come from."""
    test_sets: dict[str, list[Example]] = {}
    if corpus := _corpus_of_flags(options):
        source_language = config.data.source_language if config else None
        data = DataConfig(source_language=source_language, target_language=language)
        readers = [CorpusReader(_UNNAMED, corpus, data, "--", tokenizers)]
    elif not run.config.is_file():
        raise UserError(f"{run.path} names no test set. Give --source and --reference.")
    else:
        data = _data_config(options, config, load_config(run.config).data)
        split = "test" if data.test or data.hold_out.test or data.is_sample else "valid"
        if split == "valid":
            logger.warning("data.test names no set, so the validation pairs are scored.")
        readers = open_split(data, split, tokenizers)
        if not readers:
            test_sets[_UNNAMED] = PreparedData.open(run.data).held_out[split]
    for reader in readers:
        test_sets[reader.name if reader.files else _UNNAMED] = reader.examples()
    files = [file for reader in readers for file in reader.files]
    for name, examples in test_sets.items():
        if not examples:
            origin = name or (files[0] if files else "the held-out set")
            raise UserError(f"{origin} is empty. Give a test set with some lines.")
    return test_sets, files


def _corpus_of_flags(options: argparse.Namespace) -> Corpus | None:
    if bool(options.source) != bool(options.reference):
        raise UserError("--source and --reference go together. Give both, or neither.")
    flags.text_decoding(options)  # only to check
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


def _describe(name: str, scores: dict[str, Any]) -> str:
    loss = "" if scores["loss"] is None else f"  loss {scores['loss']:.3f}"
    if scores["bleu"] is None:
        return f"{name + ':' if name else ''}{loss}  ({scores['sentences']} sentences)".strip()
    return (
        f"{name + ': ' if name else ''}BLEU {scores['bleu']:.2f}  chrF {scores['chrf']:.2f}{loss}"
        f"  ({scores['sentences']} sentences)\n"
        f"  BLEU {scores['signature']}\n  chrF {scores['chrf_signature']}"
        + (f"\n  References are {scores['references']}." if "references" in scores else "")
    )
