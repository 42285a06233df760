"""`mindseq import` writes a Hugging Face, ModelZoo or mindseq model as a new model folder."""

from __future__ import annotations

import argparse
import os
import typing
from pathlib import Path

from transformer.cli import flags
from transformer.config.loading import load_config
from transformer.convert.modelzoo import open_checkpoint, with_vocabulary
from transformer.convert.open_model import open_any_model
from transformer.model.saved_model import StoredModel, save_model
from transformer.model.weight_files import WeightType
from transformer.utils.errors import UserError
from transformer.utils.files import is_occupied


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="Import this Hugging Face name or folder, ModelZoo checkpoint, model or run.",
    )
    parser.add_argument(
        "--output",
        metavar="D",
        help="Write the model here. The default is <name>-model in the current folder.",
    )
    parser.add_argument(
        "--weights",
        choices=typing.get_args(WeightType),
        help=(
            "Store the layer matrices and token tables in this type. The default is fp32, but a "
            "model folder of mindseq keeps its type."
        ),
    )
    flags.add_prefix_flag(parser)
    group = parser.add_argument_group("ModelZoo")
    group.add_argument(
        "--modelzoo-config",
        metavar="F",
        help="Read the YAML config that the checkpoint was trained with.",
    )
    group.add_argument(
        "--vocab",
        metavar="F",
        help="Use this vocabulary (one piece per line). The default is the config's vocab_file.",
    )
    group.add_argument(
        "--codes",
        metavar="F",
        help="Use these BPE codes, so that the model can split whole words into pieces.",
    )


def run(options: argparse.Namespace) -> None:
    name = Path(os.path.abspath(options.source)).name.removesuffix(".ckpt")
    folder = Path(os.path.expanduser(options.output or f"{name}-model"))
    if is_occupied(folder):
        raise UserError(f"{folder} already exists. Give --output a new or empty folder.")
    stored = _open_source(options).with_prefix(options.source_prefix)
    stored = stored.with_chat(flags.chat_options(options))
    if not stored.card.tokenizers.target.has_text:
        raise UserError(
            f"{options.source} needs its vocabulary. Give the vocabulary file with --vocab."
        )
    save_model(folder, stored.card, stored.read_weights(), options.weights or stored.weight_type)
    print(folder)


def _open_source(options: argparse.Namespace) -> StoredModel:
    if options.modelzoo_config:
        paths = {"vocab": options.vocab, "codes": options.codes}
        overrides = flags.as_overrides({f"tokenizer.{key}": path for key, path in paths.items()})
        config = load_config(options.modelzoo_config, overrides)
        return open_checkpoint(Path(os.path.expanduser(options.source)), config)
    stored = open_any_model(options.source)
    if stored.is_export:
        raise UserError(
            f"{options.source} is an export, which cannot be imported because its weights are "
            "inside its graphs. Give the model that it was exported from."
        )
    return with_vocabulary(stored, options.vocab, options.codes)
