"""`mindseq score` prints the log-probability of each target line, given its source line."""

from __future__ import annotations

import argparse
import logging
from pathlib import Path

from transformer.cli import flags
from transformer.cli.models import (
    load_translator,
    open_chosen_models,
)
from transformer.cli.output import open_output
from transformer.text.lines import iter_parallel
from transformer.translation.open_engine import shared_card

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flag(parser, required=True)
    parser.add_argument(
        "--source", metavar="F", required=True, help="Read the source lines from this file."
    )
    parser.add_argument(
        "--target", metavar="F", required=True, help="Read the target lines from this file."
    )
    flags.add_text_flags(parser)
    flags.add_device_flags(parser)
    flags.add_tensor_parallel_flag(parser)


def run(options: argparse.Namespace) -> None:
    files = [Path(options.source), Path(options.target)]
    pairs = list(iter_parallel(files, [flags.text_encoding(options)] * 2, logger.warning))
    models = open_chosen_models(options)
    card = shared_card(models)
    card.check_tag(options.tag)
    card.check_languages_are_set()
    sources = [source for source, _ in pairs]
    targets = [target for _, target in pairs]
    log_probs = load_translator(options, models).score(sources, targets, tag=options.tag)
    with open_output(None) as output:
        output.write("".join(f"{log_prob:.6f}\n" for log_prob in log_probs).encode())
