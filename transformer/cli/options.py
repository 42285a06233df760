"""The flags that several commands share, and what they mean."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import sys
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from transformer.config.loading import DEFAULT_CONFIG, load_config, stated_keys
from transformer.config.schema import Config, Precision
from transformer.decoding.options import search_options
from transformer.errors import UserError
from transformer.files import atomic_file, explain_write_errors
from transformer.formats.opening import open_any
from transformer.model.folder import ModelCard, StoredModel
from transformer.text_files import Decoding, check_encoding
from transformer.training.run_folder import RunFolder
from transformer.translator import Translator

_DECODING = {
    "beam": (int, "N", "1 is greedy search"),
    "batch_size": (int, "N", "sentences at a time"),
    "max_length": (int, "N", "the most output tokens"),
    "min_length": (int, "N", "the fewest output tokens"),
    "length_penalty": (float, "W", "higher gives longer output"),
    "no_repeat_ngram": (int, "N", "forbid repeats of N tokens"),
    "repetition_penalty": (float, "P", "above 1, a token that has occurred is less likely"),
    "sample": (bool, None, "draw each token at random; the next five imply it"),
    "samples": (int, "N", "to draw and rank; default: --n-best, or 16 with --mbr"),
    "temperature": (float, "T", "divides the logits"),
    "top_k": (int, "K", "draw from the K likeliest tokens"),
    "top_p": (float, "P", "draw from the fewest that make up this probability"),
    "seed": (int, "N", "makes the draws repeat"),
    "mbr": (bool, None, "choose the hypothesis that agrees most with the others, by chrF"),
}


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="F", help=f"a YAML file (default: {DEFAULT_CONFIG})")
    parser.add_argument(
        "--set",
        metavar="KEY=VALUE",
        action="extend",
        nargs="+",
        default=[],
        help="override a key of the config, such as model.heads=8",
    )
    parser.add_argument("--run-dir", metavar="D", help="the run (default: runs/<config name>)")


def add_model_flag(parser: argparse.ArgumentParser, required: bool, several: bool = True) -> None:
    kinds = "a model, run, export or Hugging Face folder, or a Hugging Face name"
    parser.add_argument(
        "--model",
        metavar="M",
        required=required,
        help=kinds + "; several are an ensemble" * several,
        **({"nargs": "+", "action": "extend"} if several else {"nargs": 1}),
    )
    add_prefix_flag(parser)


def add_prefix_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prefix", metavar="TEXT", help="put before each source, in place of the model's own"
    )


def add_device_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="auto, cpu, gpu, ascend, or one card such as ascend:3")
    parser.add_argument("--precision", choices=typing.get_args(Precision), help="the compute type")


def add_decoding_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("decoding (default: the model's own)")
    for key, (kind, metavar, summary) in _DECODING.items():
        flag = f"--{key.replace('_', '-')}"
        if kind is bool:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=summary)
        else:
            group.add_argument(flag, type=kind, metavar=metavar, help=summary)


def add_text_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--encoding", metavar="E", help="of the input, such as gb18030; output is UTF-8"
    )
    parser.add_argument("--tag", metavar="T", help="put before each source, as a corpus's tag was")


def text_decoding(options: argparse.Namespace) -> Decoding:
    try:
        encoding = check_encoding(options.encoding or "utf-8")
    except ValueError as error:
        raise UserError(f"--encoding {error}, not {options.encoding!r}.") from None
    return Decoding(encoding, "If it has another encoding, such as gb18030, set --encoding.")


def check_tag(options: argparse.Namespace, card: ModelCard) -> None:
    if options.tag and options.tag not in card.tags:
        known = f"Its tags are: {', '.join(card.tags)}" if card.tags else "It has none"
        raise UserError(f"--tag: the model was not trained with {options.tag!r}. {known}.")


def decoding_options(options: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(options, name) for name in _DECODING}


def with_decoding_flags(card: ModelCard, options: argparse.Namespace) -> ModelCard:
    """They become its defaults."""
    given = {key: one for key, one in decoding_options(options).items() if one is not None}
    search_options(card, **given)  # only to check
    return dataclasses.replace(card, decoding=card.decoding.with_options(given))


def stated_decoding(options: argparse.Namespace, config: Config | None) -> dict[str, Any]:
    """The config's own decoding keys, which go before the defaults that a model carries."""
    if config is None:
        return {}
    keys = stated_keys(options.config or DEFAULT_CONFIG, options.set, "decoding")
    return config.decoding.model_dump(include=keys)


def config_from(options: argparse.Namespace, **flag_of_key: str | None) -> Config:
    """The config with `--set`, then `--run-dir` and the other flags that stand for keys."""
    overrides = as_overrides({"run_dir": options.run_dir, **flag_of_key})
    return load_config(options.config or DEFAULT_CONFIG, [*options.set, *overrides])


def as_overrides(values: dict[str, Any]) -> list[str]:
    """For `load_config`, quoted so that text stays text. None and "" are left out."""
    given = {key: value for key, value in values.items() if value not in (None, "")}
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in given.items()]


def load_translator(
    options: argparse.Namespace, stored: list[StoredModel], config: Config | None = None
) -> Translator:
    device = options.device or (config.device if config else "auto")
    return Translator.load(stored, device, options.precision or "auto")


def open_chosen_models(
    options: argparse.Namespace, config: Config | None = None
) -> list[StoredModel]:
    """`--model` or the config's run, with the prefix and the decoding keys that are asked for."""
    locations = options.model or [RunFolder(config.run_dir if config else None).path]
    return [open_as_asked(location, options, config) for location in locations]


def open_as_asked(
    location: str | Path, options: argparse.Namespace, config: Config | None
) -> StoredModel:
    stored = open_any(location)
    decoding = stored.card.decoding.with_options(stated_decoding(options, config))
    stored = dataclasses.replace(stored, card=dataclasses.replace(stored.card, decoding=decoding))
    return stored.with_prefix(config.data.source_prefix if config else None).with_prefix(
        options.prefix
    )


def config_unless_model(options: argparse.Namespace) -> Config | None:
    """For the commands that take either `--model` or a config and its run."""
    if not options.model:
        return config_from(options)
    if options.config or options.set or options.run_dir:
        raise UserError("give either --model, or --config with --set and --run-dir, not both.")
    return None


@contextlib.contextmanager
def open_output(path: str | None, *inputs: str | os.PathLike[str] | None) -> Iterator[IO[bytes]]:
    """Standard output, or a file that appears only once it is whole."""
    if path in (None, "-", "/dev/stdout"):
        with explain_write_errors(Path("standard output")):
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
        return
    assert path is not None
    for one in inputs:
        if one and os.path.isfile(one) and os.path.isfile(path) and os.path.samefile(one, path):
            raise UserError(f"--output {path} is also an input. Choose another file.")
    with atomic_file(Path(path)) as stream:
        yield stream
