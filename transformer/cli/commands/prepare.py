"""`mindseq prepare` cleans, tokenizes and indexes a corpus, and prints a report on it."""

from __future__ import annotations

import argparse
import json

from transformer.cli.flags import add_config_flags, config_from
from transformer.cli.output import open_output
from transformer.data.prepare.report import describe
from transformer.training.train import prepare_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser)
    parser.add_argument("--json", action="store_true", help="Print the report as JSON.")


def run(options: argparse.Namespace) -> None:
    report = prepare_run(config_from(options)).report()
    text = json.dumps(report, indent=2, ensure_ascii=False) if options.json else describe(report)
    with open_output(None) as output:
        output.write(f"{text}\n".encode(errors="backslashreplace"))
