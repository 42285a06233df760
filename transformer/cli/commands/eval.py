"""`mindseq eval`"""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
from typing import Any, get_args

from transformer.cli import flags
from transformer.cli.eval_sets import UNNAMED, corpus_of_flags, find_test_sets
from transformer.cli.models import (
    load_translator,
    open_as_asked,
    open_chosen_models,
)
from transformer.cli.output import open_output
from transformer.config.loading import load_config
from transformer.config.schema import Config
from transformer.config.sections.data import SINGLE_FILE_FORMATS, BleuTokenizer
from transformer.config.sections.decoding import SAMPLING_KEYS
from transformer.config.sections.evaluation import TranslationTaskConfig
from transformer.decoding.options import search_options
from transformer.evaluation.directions import scores_by_direction
from transformer.evaluation.metrics import bootstrapped_scores, language_and_tokenizer
from transformer.evaluation.model_outputs import run_model, translations
from transformer.evaluation.score_text import describe_suite, describe_translation
from transformer.evaluation.suite import Suite
from transformer.model.saved_model import StoredModel
from transformer.text.tokenizers.modelzoo import NO_VOCABULARY
from transformer.training.run_folder import RunFolder
from transformer.translation.open_engine import shared_card
from transformer.utils.errors import UserError

logger = logging.getLogger(__name__)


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
    parser.add_argument("--suite", metavar="F", help="a YAML file of tasks, in place of test sets")
    parser.add_argument("--confidence", action="store_true", help="add TER, and 95%% intervals")
    parser.add_argument(
        "--baseline", metavar="M", help="another model: adds those, and a paired test"
    )
    parser.add_argument(
        "--output", metavar="F", help="write the translations, or a suite's examples as JSON lines"
    )
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    parser.add_argument("--target-language", metavar="L", help="such as zh: picks BLEU's tokenizer")
    parser.add_argument(
        "--bleu-tokenizer", choices=get_args(BleuTokenizer), help="none is for tokenized text"
    )
    flags.add_device_flags(parser)
    flags.add_decoding_flags(parser)


def run(options: argparse.Namespace) -> None:
    config = flags.config_unless_model(options)
    suite = load_config(options.suite) if options.suite else config  # first, for its plugins
    models = [open_chosen_models(options, config)]
    if options.baseline:
        models.append([open_as_asked(options.baseline, options, config)])
    for stored in models:
        search_options(shared_card(stored), **flags.decoding_options(options))  # only to check
    if options.suite or (suite and suite.evaluation.tasks and not corpus_of_flags(options)):
        assert suite is not None
        _run_suite(options, config, suite, models)
    else:
        _run_test_sets(options, config, models)


def _run_suite(
    options: argparse.Namespace,
    config: Config | None,
    described: Config,
    models: list[list[StoredModel]],
) -> None:
    if not described.evaluation.tasks:
        raise UserError(f"{options.suite} lists no tasks. docs/evaluation.md has an example.")
    if options.tag or options.encoding or corpus_of_flags(options):
        raise UserError(
            "a suite's tasks name their own files, tags and encodings. Leave those flags out."
        )
    given = flags.decoding_options(options)
    translations = [
        one for one in described.evaluation.tasks.values() if isinstance(one, TranslationTaskConfig)
    ]
    if (given or options.bleu_tokenizer or options.target_language) and not translations:
        raise UserError(
            "the decoding flags, --target-language and --bleu-tokenizer need a translation task "
            "in the suite."
        )
    for task in translations:
        task.target_language = options.target_language or task.target_language
        task.bleu_tokenizer = options.bleu_tokenizer or task.bleu_tokenizer
        kept = task.decoding.keys() - (SAMPLING_KEYS if options.sample is False else ())
        task.decoding = {**{key: task.decoding[key] for key in kept}, **given}
    suite = Suite(described, shared_card(models[0]))
    with contextlib.ExitStack() as stack:
        output = options.output and stack.enter_context(
            open_output(options.output, options.suite, *suite.files)
        )
        translators = [load_translator(options, stored, config) for stored in models]
        result = suite.run(*translators)
        if output:
            output.write("".join(f"{json.dumps(one)}\n" for one in result.examples()).encode())
    print(_as_json(result.scores()) if options.json else describe_suite(result.scores()))


def _run_test_sets(
    options: argparse.Namespace, config: Config | None, models: list[list[StoredModel]]
) -> None:
    card, decoding = shared_card(models[0]), flags.decoding_options(options)
    run_folder = RunFolder(config.run_dir if config else options.model[0])
    if options.tag not in shared_card(models[-1]).tags:  # it may be a tag of the baseline alone
        card.check_tag(options.tag)
    language, tokenizer = language_and_tokenizer(options, config and config.data, card)
    test_sets, files = find_test_sets(options, config, run_folder, language, card.tokenizers)
    if not (has_text := card.tokenizers.target.has_text):
        if options.baseline or options.confidence:
            raise UserError(
                "--baseline and --confidence compare text, and this model has no vocabulary. "
                "Leave them out, or import the model with --vocab."
            )
        logger.warning("%s", NO_VOCABULARY)

    results = {}
    with contextlib.ExitStack() as stack:
        output = options.output and stack.enter_context(open_output(options.output, *files))
        translator, *baselines = (load_translator(options, stored, config) for stored in models)
        for name, (examples, tags) in test_sets.items():
            outputs = run_model(translator, examples, tags=tags, **decoding)
            directions = outputs.directions(language, tokenizer, bool(options.target_language))
            results[name] = outputs.scores_of(directions, has_text)
            if baselines or options.confidence:
                others = [
                    translations(other, outputs.sources, {*tags, *card.tags}, "baseline", decoding)
                    for other in baselines
                ]
                tested = scores_by_direction(
                    bootstrapped_scores,
                    [outputs.hypotheses, *others],
                    outputs.references,
                    directions,
                )
                for direction, scores in tested.pop("directions", {}).items():
                    results[name]["directions"][direction].update(scores)
                results[name].update(tested)
            if card.tokenizers.target.simplify_chinese:
                results[name]["references"] = "folded to simplified Chinese"
            if output:
                output.write("".join(f"{line}\n" for line in outputs.hypotheses).encode())
    if options.json:
        print(_as_json(results.get(UNNAMED, results)))
    else:
        print("\n".join(describe_translation(name, scores) for name, scores in results.items()))


def _as_json(scores: Any) -> str:
    return json.dumps(scores, indent=2, ensure_ascii=False)
