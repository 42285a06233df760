"""`mindseq export` writes a model as a MINDIR, ONNX, Hugging Face or PEFT folder."""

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
from transformer.convert.huggingface.adapters.writing import export_adapter, holds_adapter_export
from transformer.convert.huggingface.writing import export_huggingface, holds_huggingface_export
from transformer.decoding.fixed_shapes import FixedShapes
from transformer.decoding.options import search_options
from transformer.export import lite
from transformer.export.folder import holds_export
from transformer.model.saved_model import ModelCard, StoredModel, open_model
from transformer.runtime.chips import check_device_request
from transformer.training.checkpoint.adapters import read_trained_adapter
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
    "peft": "export-peft",
}
_WEIGHT_TYPES = {
    "mindir": ("fp32", "fp16"),
    "onnx": ("fp32", "int8"),
    "hf": ("fp32",),
    "peft": ("fp32",),
}
# MINDIR takes every precision.
_PRECISIONS = {"onnx": ("fp32", "int8"), "hf": ("fp32",), "peft": ("fp32",)}
# generation_config.json has no key for these decoding options.
_OPTIONS_NOT_IN_HF = {"mbr", "samples", "seed", "batch_size"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config_flags(parser)
    flags.add_model_flag(parser, required=False, ensemble=False)
    parser.add_argument(
        "--output",
        metavar="D",
        help="Write the export here. The default is inside the run folder, such as export/.",
    )
    parser.add_argument(
        "--format",
        choices=list(_WEIGHT_TYPES),
        default="mindir",
        help=(
            "Write this format. hf is a Hugging Face folder, and peft is the adapter of a LoRA "
            "run. The default is mindir."
        ),
    )
    parser.add_argument(
        "--weights",
        choices=("fp32", "fp16", "int8"),
        help=(
            "Store the weights in this type: fp16 for MINDIR, or int8 for ONNX. This makes the "
            "files smaller. To also multiply in that type, pass --precision instead."
        ),
    )
    group = parser.add_argument_group("MINDIR")
    group.add_argument(
        "--form",
        choices=("steps", "search"),
        default="steps",
        help=(
            "Choose steps for separate graphs of the encoder and of one decoder step, or search "
            "for one graph that runs the whole beam search."
        ),
    )
    group.add_argument(
        "--batch-sizes",
        type=int,
        nargs="+",
        metavar="N",
        help="Export for these fixed batch sizes. This needs --lengths.",
    )
    group.add_argument(
        "--lengths",
        type=int,
        nargs="+",
        metavar="N",
        help=(
            "Export for these fixed lengths of the source and the KV cache, in tokens. This needs "
            "--batch-sizes."
        ),
    )
    flags.add_device_flags(parser)
    flags.add_decoding_flags(parser)


def run(options: argparse.Namespace) -> None:
    (stored,) = open_chosen_models(options, flags.config_unless_model(options))
    if stored.is_export:
        raise UserError(f"{stored.folder} is already an export. Give a model or run folder.")
    _check_flags(options)
    card, shapes = _card_and_shapes(options, stored.card)
    folder = _output_folder(options, stored)
    if options.format == "hf":
        weight_type = options.weights or stored.weight_type
        architecture = export_huggingface(card, stored.read_weights(), folder, weight_type)
        logger.info(
            "Exported as %s. The weights and the tokenizer were read back and match the model.",
            architecture,
        )
    elif options.format == "peft":
        base_name = export_adapter(card, read_trained_adapter(stored), folder)
        logger.info("Exported the LoRA adapter. Its base model is %s", base_name)
    else:
        difference = _export_graphs(options, stored, card, shapes, folder)
        logger.info(
            "The reloaded graphs match the model to within %.1g in log-probability.", difference
        )
        if commands := lite.converter_commands(open_model(folder)):
            logger.info(
                "For MindSpore Lite, run this on the Ascend host:\n  %s", "\n  ".join(commands)
            )
    print(folder)


def _check_flags(options: argparse.Namespace) -> None:
    """Raise a UserError if a flag conflicts with `--format`, or a needed package is missing."""
    if options.format != "mindir":
        if options.form != "steps" or options.batch_sizes or options.lengths:
            raise UserError("--form, --batch-sizes and --lengths are only for --format mindir.")
        if options.device not in (None, "cpu"):
            raise UserError(
                f"--format {options.format} is always written on the CPU. Remove --device."
            )
        precisions = _PRECISIONS[options.format]
        if options.precision not in (None, "auto", *precisions):
            raise UserError(
                f"--format {options.format} cannot use --precision {options.precision}. It takes "
                f"--precision {' or '.join(precisions)}."
            )
    _check_weights_flag(options)
    if options.format in ("hf", "peft"):
        for key, value in flags.decoding_options(options).items():
            if key in _OPTIONS_NOT_IN_HF and value is not False:
                raise UserError(
                    f"--format {options.format} cannot store {flags.flag_name(key)}. Remove that "
                    "flag."
                )
    if bool(options.batch_sizes) != bool(options.lengths):
        raise UserError("--batch-sizes and --lengths go together. Give both, or neither.")
    if options.format == "onnx":
        for module in ("onnx", "onnxruntime"):
            import_extra(module, "onnx", "--format onnx")


def _check_weights_flag(options: argparse.Namespace) -> None:
    if options.precision == "int8":
        if options.weights not in (None, "int8"):
            raise UserError(
                f"--precision int8 stores the weights in int8. Remove --weights {options.weights}."
            )
        return
    weight_types = _WEIGHT_TYPES[options.format]
    if options.weights not in (None, *weight_types):
        advice = " For int8, pass --precision int8." if options.format == "mindir" else ""
        raise UserError(
            f"--format {options.format} takes --weights {' or '.join(weight_types)}.{advice}"
        )


def _card_and_shapes(
    options: argparse.Namespace, card: ModelCard
) -> tuple[ModelCard, FixedShapes | None]:
    """Return the export's `ModelCard`, and its fixed shapes if the flags ask for them.

    The decoding flags become the export's defaults. Its length limit and batch size are lowered to
    fit the fixed shapes.
    """
    card = with_decoding_flags(card, options)
    search = search_options(card)
    if options.form == "search" and (search.sample or search.mbr):
        raise UserError(
            "--form search exports a beam search, which cannot sample or use MBR. Pass "
            "--no-sample --no-mbr, or use --form steps."
        )
    if not options.lengths:
        return card, None
    batch_sizes = tuple(sorted(set(options.batch_sizes)))
    lengths = tuple(sorted(set(options.lengths)))
    if (
        batch_sizes[0] < 1
        or batch_sizes[-1] > lite.MAX_BATCH_SIZE
        or lengths[0] < 2
        or len(batch_sizes) * len(lengths) > lite.MAX_GEARS
    ):
        raise UserError(
            f"batch sizes must be from 1 to {lite.MAX_BATCH_SIZE}, and lengths must be at least "
            "2. The number of batch sizes times the number of lengths must be at most "
            f"{lite.MAX_GEARS}."
        )
    # With no encoder, the prompt and the output are stored in the same cache.
    shares_cache = options.form == "steps" and not card.spec.has_encoder
    if shares_cache and len(lengths) < 2:
        raise UserError(
            "a model with no encoder needs at least two values in --lengths, because the longest "
            "length must hold both the prompt and the output."
        )
    shapes = FixedShapes(batch_sizes, lengths, search.beam)
    longest = min(shapes.positions(not shares_cache), card.spec.max_positions)
    logger.info("The inputs and outputs of the export can have at most %d tokens.", longest)
    batch_size = min(card.decoding.batch_size, batch_sizes[-1])
    decoding = card.decoding.model_copy(update={"batch_size": batch_size})
    spec = card.spec.model_copy(update={"max_positions": longest})
    return replace(card, spec=spec, decoding=decoding), shapes


def _export_graphs(
    options: argparse.Namespace,
    stored: StoredModel,
    card: ModelCard,
    shapes: FixedShapes | None,
    folder: Path,
) -> float:
    """Write and check a MINDIR or ONNX export. Return its largest error in log-probability."""
    # Except for the int8 matmuls of an NPU, the graphs are the same on every device.
    device = options.device or "cpu"
    precision = options.precision or "auto"
    check_device_request(device, precision)

    from transformer.decoding.engines.model_engine import load_transformer
    from transformer.export.mindir import export_mindir
    from transformer.model.transformer import Transformer
    from transformer.runtime.backend import inference_backend
    from transformer.runtime.device import start_device

    start_device(device)
    logger.info("Exporting %s", options.model[0] if options.model else stored.folder)
    validation = stored.description.get("validation")
    if options.format == "onnx":
        from transformer.export.onnx.writing import export_onnx

        precision = "int8" if precision == "int8" else "fp32"
        weights = options.weights or precision
        if weights != precision:
            logger.info("The activations stay in fp32. For 8-bit matmuls, pass --precision int8.")
        model = load_transformer(stored, inference_backend("fp32"))
        return export_onnx(model, card, folder, weights, precision, validation=validation)
    backend = inference_backend(precision)
    weights = "int8" if backend.quantization else options.weights or backend.precision
    if weights in ("int8", backend.precision):
        model = load_transformer(stored, backend)
    else:  # The graphs cast the weights to the compute type.
        model = Transformer(stored.card.spec, backend, weights=stored.read_weights())
        if weights == "fp16":
            model.store_in_fp16()
    return export_mindir(
        model, card, folder, options.form, shapes, weights=weights, validation=validation
    )


def _output_folder(options: argparse.Namespace, stored: StoredModel) -> Path:
    """Return the folder to write.

    Raise a UserError if the folder is not empty and is not an export in the same format.
    """
    model_path = stored.folder.resolve()
    name = _FOLDER_NAMES["search" if options.form == "search" else options.format]
    if options.output:
        folder = Path(os.path.expanduser(options.output))
    elif options.model and is_hub_name(options.model[0], Path.cwd()):
        folder = Path(f"{Path(options.model[0]).name}-{name}")
    elif (
        model_path == RunFolder(model_path.parent).model
        and (model_path.parent / RUN_INDEX).is_file()
    ):
        folder = model_path.with_name(name)
    else:
        folder = model_path.with_name(f"{model_path.name.removesuffix('.safetensors')}-{name}")
    if options.format == "hf":
        is_an_export = holds_huggingface_export(folder)
    elif options.format == "peft":
        is_an_export = holds_adapter_export(folder)
    else:
        is_an_export = holds_export(folder, options.format)
    if is_occupied(folder) and not is_an_export:
        raise UserError(
            f"{folder} exists and is not an export in this format. Give --output a new or empty "
            "folder."
        )
    return folder
