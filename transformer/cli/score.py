"""`mindseq score`"""

from __future__ import annotations

import argparse
import logging
from pathlib import Path

from transformer.cli import options as flags
from transformer.data.corpus import tagged
from transformer.formats.engines import shared_card
from transformer.text.lines import iter_parallel

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flag(parser, required=True)
    parser.add_argument("--source", metavar="F", required=True)
    parser.add_argument("--target", metavar="F", required=True)
    flags.add_text_flags(parser)
    flags.add_device_flags(parser)


def run(options: argparse.Namespace) -> None:
    files = [Path(options.source), Path(options.target)]
    pairs = list(iter_parallel(files, [flags.text_decoding(options)] * 2, logger.warning))
    stored = flags.open_chosen_models(options)
    flags.check_tag(options, shared_card(stored))
    translator = flags.load_translator(options, stored)
    sources = [tagged(options.tag, source) for source, _ in pairs]
    log_probs = translator.score(sources, [target for _, target in pairs])
    with flags.open_output(None) as output:
        output.write("".join(f"{log_prob:.6f}\n" for log_prob in log_probs).encode())
