"""`mindseq average` averages the last checkpoints of a run into a model."""

from __future__ import annotations

import argparse
import logging
import os
from pathlib import Path

from transformer.cli import flags
from transformer.model.saved_model import MODEL_INDEX, open_model, save_model
from transformer.training.checkpoint.averaging import average_checkpoints
from transformer.training.run_folder import RunFolder
from transformer.utils.errors import UserError
from transformer.utils.files import is_occupied

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config_flags(parser)
    parser.add_argument(
        "--last", type=int, required=True, metavar="N", help="Average the N newest checkpoints."
    )
    parser.add_argument(
        "--output",
        metavar="D",
        help="Write the model here. The default is average/ in the run folder.",
    )


def run(options: argparse.Namespace) -> None:
    run_folder = RunFolder.existing(flags.config_from(options).run_dir)
    card = open_model(run_folder.path).card
    folder = Path(os.path.expanduser(options.output or run_folder.path / "average"))
    if is_occupied(folder) and not _holds_average(folder):
        raise UserError(
            f"{folder} exists and is not an averaged model. Give --output a new or empty folder."
        )
    weights, updates = average_checkpoints(run_folder, options.last)
    save_model(folder, card, weights, averaged=updates)
    logger.info("Averaged the checkpoints of updates %s.", ", ".join(map(str, updates)))
    print(folder)


def _holds_average(folder: Path) -> bool:
    return (folder / MODEL_INDEX).is_file() and "averaged" in open_model(folder).description
