"""`mindseq report` writes an HTML page with the curves of one or more runs."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from transformer.training.logging.report.page import GENERATOR, write_report
from transformer.training.run_folder import RunFolder
from transformer.utils.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="Show these run folders.")
    parser.add_argument(
        "--output",
        metavar="F",
        help="Write the page here. The default is report.html in the run folder, or in the current "
        "folder if there are several runs.",
    )


def run(options: argparse.Namespace) -> None:
    runs = [RunFolder.existing(os.path.expanduser(folder)) for folder in options.runs]
    default_path = runs[0].report if len(runs) == 1 else "report.html"
    path = Path(os.path.expanduser(options.output or default_path))
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as stream:
            if GENERATOR.encode() not in stream.read(1000):
                raise UserError(f"{path} exists and is not a report. Give --output another file.")
    write_report(runs, path)
    print(path)
