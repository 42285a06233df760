"""The flags that several commands share, and what they mean."""

from __future__ import annotations

import argparse
import json
import typing
from typing import Any

from transformer.config.loading import DEFAULT_CONFIG, load_config
from transformer.config.schema import Config, Precision
from transformer.utils.errors import UserError
from transformer.utils.text_files import TextEncoding, check_encoding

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
        "--source-prefix",
        metavar="TEXT",
        help="put before each source, in place of the model's own",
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


def text_encoding(options: argparse.Namespace) -> TextEncoding:
    try:
        encoding = check_encoding(options.encoding or "utf-8")
    except ValueError as error:
        raise UserError(f"--encoding {error}, not {options.encoding!r}.") from None
    return TextEncoding(encoding, "If it has another encoding, such as gb18030, set --encoding.")


def decoding_options(options: argparse.Namespace) -> dict[str, Any]:
    """Those that were given."""
    return {key: one for key in _DECODING if (one := getattr(options, key)) is not None}


def config_from(options: argparse.Namespace, **flag_of_key: str | None) -> Config:
    """The config with `--set`, then `--run-dir` and the other flags that stand for keys."""
    overrides = as_overrides({"run_dir": options.run_dir, **flag_of_key})
    return load_config(options.config or DEFAULT_CONFIG, [*options.set, *overrides])


def as_overrides(values: dict[str, Any]) -> list[str]:
    """For `load_config`, quoted so that text stays text. None and "" are left out."""
    given = {key: value for key, value in values.items() if value not in (None, "")}
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in given.items()]


def config_unless_model(options: argparse.Namespace) -> Config | None:
    """For the commands that take either `--model` or a config and its run."""
    if not options.model:
        return config_from(options)
    if options.config or options.set or options.run_dir:
        raise UserError("give either --model, or --config with --set and --run-dir, not both.")
    return None
