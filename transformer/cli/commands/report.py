"""`mindseq report`"""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from transformer.training.logging.report.page import GENERATOR, write_report
from transformer.training.run_folder import RunFolder
from transformer.utils.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="run folders")
    parser.add_argument(
        "--output", metavar="F", help="default: a single run's own, or else report.html here"
    )


def run(options: argparse.Namespace) -> None:
    runs = [RunFolder.existing(os.path.expanduser(one)) for one in options.runs]
    path = Path(
        os.path.expanduser(options.output or (runs[0].report if len(runs) == 1 else "report.html"))
    )
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as stream:
            if GENERATOR.encode() not in stream.read(1000):
                raise UserError(f"{path} exists and is not a report. Give --output another file.")
    write_report(runs, path)
    print(path)
