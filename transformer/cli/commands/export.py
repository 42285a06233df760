"""`mindseq export`"""

from __future__ import annotations

import argparse
import logging
import os
from dataclasses import replace
from pathlib import Path

from transformer.cli import flags
from transformer.cli.models import (
    open_chosen_models,
    with_decoding_flags,
)
from transformer.config.loading import RUN_INDEX
from transformer.config.paths import is_hub_name
from transformer.convert.huggingface.reading import CONFIG, OWN_KEY
from transformer.convert.huggingface.tokenizer_files import read_json
from transformer.convert.huggingface.writing import export_huggingface
from transformer.decoding.fixed_shapes import FixedShapes
from transformer.decoding.options import search_options
from transformer.export import lite
from transformer.export.folder import holds_export
from transformer.model.saved_model import ModelCard, StoredModel, open_model
from transformer.runtime.chips import check_device_request
from transformer.training.run_folder import RunFolder
from transformer.utils.errors import UserError
from transformer.utils.extras import import_extra
from transformer.utils.files import is_occupied

logger = logging.getLogger(__name__)

_FOLDER_NAMES = {
    "mindir": "export",
    "search": "export-search",
    "onnx": "export-onnx",
    "hf": "export-hf",
}
_WEIGHTS = {"mindir": ("fp32", "fp16"), "onnx": ("fp32", "int8"), "hf": ("fp32",)}
_NOT_IN_HF = {"mbr", "samples", "seed", "batch_size"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config_flags(parser)
    flags.add_model_flag(parser, required=False, several=False)
    parser.add_argument("--output", metavar="D", help="default: the run's export/, export-onnx/...")
    parser.add_argument("--format", choices=list(_WEIGHTS), default="mindir")
    parser.add_argument(
        "--weights",
        choices=("fp32", "fp16", "int8"),
        help="as they are stored: fp16 for MINDIR, int8 for ONNX",
    )
    group = parser.add_argument_group("MINDIR")
    group.add_argument(
        "--form",
        choices=("steps", "search"),
        default="steps",
        help="an encoder and a cached step, or one graph with the whole search",
    )
    group.add_argument(
        "--batch-sizes", type=int, nargs="+", metavar="N", help="with --lengths: the only shapes"
    )
    group.add_argument(
        "--lengths", type=int, nargs="+", metavar="N", help="in tokens, of sources and of the cache"
    )
    flags.add_device_flags(parser)
    flags.add_decoding_flags(parser)


def run(options: argparse.Namespace) -> None:
    (stored,) = open_chosen_models(options, flags.config_unless_model(options))
    if stored.is_export:
        raise UserError(f"{stored.folder} is an export already. Name a model or run folder.")
    _check_flags(options)
    card, sizes = _card_and_sizes(options, stored.card)
    folder = _output_folder(options, stored)
    if options.format == "hf":
        architecture = export_huggingface(card, stored.read_weights(), folder)
        logger.info("Written as %s; its weights and tokenizer read back the same.", architecture)
    else:
        difference = _export_graphs(options, stored, card, sizes, folder)
        logger.info("The reloaded graphs match the model to %.1g in log-probability.", difference)
        if commands := lite.converter_commands(open_model(folder)):
            logger.info(
                "For MindSpore Lite, run this on the Ascend host:\n  %s", "\n  ".join(commands)
            )
    print(folder)


def _check_flags(options: argparse.Namespace) -> None:
    kind, weights = options.format, _WEIGHTS[options.format]
    if options.weights not in (None, *weights):
        raise UserError(f"--format {kind} takes --weights {' or '.join(weights)}.")
    if kind != "mindir" and (options.form != "steps" or options.batch_sizes or options.lengths):
        raise UserError("--form, --batch-sizes and --lengths are for --format mindir.")
    if kind != "mindir" and (
        options.precision not in (None, "auto", "fp32") or options.device not in (None, "cpu")
    ):
        raise UserError(f"--format {kind} is written in fp32, on no device. Leave those flags out.")
    for key in flags.decoding_options(options).keys() & _NOT_IN_HF if kind == "hf" else ():
        if getattr(options, key) is not False:
            raise UserError(f"--format hf cannot store --{key.replace('_', '-')}. Leave it out.")
    if bool(options.batch_sizes) != bool(options.lengths):
        raise UserError("--batch-sizes and --lengths go together. Give both, or neither.")
    for module in ("onnx", "onnxruntime") if kind == "onnx" else ():
        import_extra(module, "onnx", "--format onnx")


def _card_and_sizes(
    options: argparse.Namespace, card: ModelCard
) -> tuple[ModelCard, FixedShapes | None]:
    """The decoding flags become the export's defaults, within its sizes."""
    card = with_decoding_flags(card, options)
    chosen = search_options(card)
    if options.form == "search" and (chosen.sample or chosen.mbr):
        raise UserError(
            "--form search holds a beam search. Pass --no-sample --no-mbr, or use --form steps."
        )
    if not options.lengths:
        return card, None
    batches, lengths = (tuple(sorted(set(one))) for one in (options.batch_sizes, options.lengths))
    if (
        batches[0] < 1
        or batches[-1] > lite.MOST_ROWS
        or lengths[0] < 2
        or len(batches) * len(lengths) > lite.MOST_GEARS
    ):
        raise UserError(
            f"batch sizes go from 1 to {lite.MOST_ROWS}, lengths from 2, and they may make "
            f"{lite.MOST_GEARS} shapes."
        )
    is_shared = options.form == "steps" and not card.spec.has_encoder  # by a prompt and its output
    if is_shared and len(lengths) < 2:
        raise UserError(
            "a model with no encoder needs two --lengths: the longest also holds its output."
        )
    sizes = FixedShapes(batches, lengths, chosen.beam)
    longest = min(sizes.positions(not is_shared), card.spec.max_positions)
    logger.info("The export takes and writes at most %d tokens.", longest)
    batch_size = min(card.decoding.batch_size, batches[-1])
    decoding = card.decoding.model_copy(update={"batch_size": batch_size})
    spec = card.spec.model_copy(update={"max_positions": longest})
    return replace(card, spec=spec, decoding=decoding), sizes


def _export_graphs(
    options: argparse.Namespace,
    stored: StoredModel,
    card: ModelCard,
    sizes: FixedShapes | None,
    folder: Path,
) -> float:
    # The graphs are the same wherever they are made, and a CPU can check them in fp32.
    device, precision = options.device or "cpu", options.precision or "auto"
    check_device_request(device, precision)

    from transformer.decoding.engines.model_engine import load_transformer
    from transformer.export.mindir import export_mindir
    from transformer.runtime.backend import inference_backend
    from transformer.runtime.device import start_device

    start_device(device)
    logger.info("Exporting %s", options.model[0] if options.model else stored.folder)
    model = load_transformer(stored, inference_backend(precision))
    validation = stored.description.get("validation")
    if options.format == "onnx":
        from transformer.export.onnx.writing import export_onnx

        return export_onnx(model, card, folder, options.weights == "int8", validation=validation)
    weights = options.weights or ("fp16" if model.backend.precision == "fp16" else "fp32")
    if weights == "fp16":
        model.store_in_fp16()
    return export_mindir(
        model, card, folder, options.form, sizes, weights=weights, validation=validation
    )


def _output_folder(options: argparse.Namespace, stored: StoredModel) -> Path:
    home = stored.folder.resolve()
    name = _FOLDER_NAMES["search" if options.form == "search" else options.format]
    if options.output:
        folder = Path(os.path.expanduser(options.output))
    elif options.model and is_hub_name(options.model[0], Path.cwd()):
        folder = Path(f"{Path(options.model[0]).name}-{name}")
    elif home == RunFolder(home.parent).model and (home.parent / RUN_INDEX).is_file():
        folder = home.with_name(name)
    else:
        folder = home.with_name(f"{home.name.removesuffix('.safetensors')}-{name}")
    if options.format != "hf":
        is_an_export = holds_export(folder, options.format)
    else:
        keys = read_json(folder / CONFIG, required=False) if folder.is_dir() else {}
        # transformers keeps our key when it saves a model that the user has gone on with.
        is_an_export = OWN_KEY in keys and "transformers_version" not in keys
    if is_occupied(folder) and not is_an_export:
        raise UserError(
            f"{folder} exists and is not an export in this format. Give --output a new or empty "
            "folder."
        )
    return folder
