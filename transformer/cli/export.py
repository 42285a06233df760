"""`mindseq export`"""

from __future__ import annotations

import argparse
import logging
import os
from pathlib import Path

from transformer.cli import options as flags
from transformer.config.loading import RUN_INDEX, is_hub_name
from transformer.errors import UserError
from transformer.files import is_taken
from transformer.formats.huggingface.reading import CONFIG, OWN_KEY
from transformer.formats.huggingface.tokenizer_files import read_json
from transformer.formats.huggingface.writing import export_huggingface
from transformer.model.folder import EXPORT_INDEX, StoredModel
from transformer.runtime.chips import check_device_request
from transformer.training.run_folder import RunFolder

logger = logging.getLogger(__name__)

_FOLDER_NAMES = {"mindir": "export", "hf": "export-hf"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config_flags(parser)
    flags.add_model_flag(parser, required=False, several=False)
    parser.add_argument("--output", metavar="D", help="default: the run's export/ or export-hf/")
    parser.add_argument("--format", choices=list(_FOLDER_NAMES), default="mindir")
    flags.add_device_flags(parser)


def run(options: argparse.Namespace) -> None:
    (stored,) = flags.open_chosen_models(options, flags.config_unless_model(options))
    if stored.is_export:
        raise UserError(f"{stored.folder} is an export already. Name a model or run folder.")
    folder = _output_folder(options, stored)
    if options.format == "mindir":
        _export_mindir(options, stored, folder)
    elif options.precision not in (None, "auto", "fp32") or options.device not in (None, "cpu"):
        raise UserError("--format hf is written in fp32, on no device. Leave those flags out.")
    else:
        architecture = export_huggingface(stored.card, stored.read_weights(), folder)
        logger.info("Written as %s; its weights and tokenizer read back the same.", architecture)
    print(folder)


def _export_mindir(options: argparse.Namespace, stored: StoredModel, folder: Path) -> None:
    # The graphs are the same wherever they are made, and a CPU can check them in fp32.
    device, precision = options.device or "cpu", options.precision or "auto"
    check_device_request(device, precision)

    from transformer.decoding.model_engine import load_transformer
    from transformer.formats.mindir import export_mindir
    from transformer.runtime.backend import inference_backend
    from transformer.runtime.device import start_device

    start_device(device)
    logger.info("Exporting %s", options.model[0] if options.model else stored.folder)
    model = load_transformer(stored, inference_backend(precision))
    validation = stored.description.get("validation")
    difference = export_mindir(model, stored.card, folder, validation=validation)
    logger.info("The reloaded graphs match the model to %.1g in log-probability.", difference)


def _output_folder(options: argparse.Namespace, stored: StoredModel) -> Path:
    home, name = stored.folder.resolve(), _FOLDER_NAMES[options.format]
    if options.output:
        folder = Path(os.path.expanduser(options.output))
    elif options.model and is_hub_name(options.model[0], Path.cwd()):
        folder = Path(f"{Path(options.model[0]).name}-{name}")
    elif home == RunFolder(home.parent).model and (home.parent / RUN_INDEX).is_file():
        folder = home.with_name(name)
    else:
        folder = home.with_name(f"{home.name.removesuffix('.safetensors')}-{name}")
    if options.format == "mindir":
        is_an_export = (folder / EXPORT_INDEX).is_file()
    else:
        keys = read_json(folder / CONFIG, required=False) if folder.is_dir() else {}
        # transformers keeps our key when it saves a model that the user has gone on with.
        is_an_export = OWN_KEY in keys and "transformers_version" not in keys
    if is_taken(folder) and not is_an_export:
        raise UserError(
            f"{folder} exists and is not an export in this format. Give --output a new or empty "
            "folder."
        )
    return folder
