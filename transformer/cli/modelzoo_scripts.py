"""Translates the arguments of ModelZoo's shell scripts into `mindseq` commands.

The scripts with the same names in `scripts/` run this module.
"""

from __future__ import annotations

import argparse
import dataclasses
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from transformer.cli import flags
from transformer.cli.main import run_command, run_with_error_handling
from transformer.config.loading import load_config, read_flat_keys
from transformer.convert.modelzoo import open_checkpoint, with_vocabulary
from transformer.convert.open_model import open_any_model
from transformer.distributed.child_processes import count_devices
from transformer.launch.rank_table import read_rank_table
from transformer.model.saved_model import save_model
from transformer.utils.errors import UserError

_SCRIPT_ARGUMENTS = {
    "run_distribute_train_ascend.sh": "DEVICE_NUM EPOCH_SIZE DATA_PATH RANK_TABLE_FILE CONFIG_PATH",
    "run_distribute_train_ascend_multi_machines.sh": (
        "DEVICE_NUM SERVER_ID EPOCH_SIZE DATA_PATH RANK_TABLE_FILE CONFIG_PATH"
    ),
    "run_standalone_train.sh": (
        "DEVICE_TARGET DEVICE_ID EPOCH_SIZE GRADIENT_ACCUMULATE_STEP DATA_PATH"
    ),
    "run_eval.sh": "DEVICE_TARGET DEVICE_ID MINDRECORD_DATA CKPT_PATH CONFIG_PATH",
}
_INTEGER_ARGUMENTS = (
    "DEVICE_NUM",
    "SERVER_ID",
    "EPOCH_SIZE",
    "DEVICE_ID",
    "GRADIENT_ACCUMULATE_STEP",
)


def launch_command(options: argparse.Namespace) -> list[str]:
    """Return the `mindseq launch` command for a distributed training script.

    On a machine with no NPU, the ranks run on the CPU, and the rank table only lists the machines.
    """
    _read_modelzoo_config(
        options.CONFIG_PATH
    )  # This raises a UserError if it is no ModelZoo config.
    node_rank = getattr(options, "SERVER_ID", None)
    rank_flags = [] if node_rank is None else [f"--node-rank={node_rank}"]
    has_npu = count_devices("ascend") > 0
    if has_npu or node_rank is not None:
        servers = read_rank_table(Path(options.RANK_TABLE_FILE))
        if (listed := sum(len(server.devices) for server in servers)) != options.DEVICE_NUM:
            raise UserError(
                f"DEVICE_NUM is {options.DEVICE_NUM}, but the rank table lists {listed} device(s)."
            )
    if has_npu:
        rank_flags += ["--device=ascend", f"--rank-table={options.RANK_TABLE_FILE}"]
    elif node_rank is None:
        rank_flags += ["--device=auto", f"--ranks={options.DEVICE_NUM}"]
    else:
        rank_flags += [
            "--device=auto",
            f"--ranks={len(servers[0].devices)}",
            f"--nodes={len(servers)}",
        ]
        rank_flags.append(f"--master-addr={servers[0].address}")
    settings = _training_flags(options, device_num=options.DEVICE_NUM)
    return ["launch", f"--config={options.CONFIG_PATH}", *rank_flags, *settings]


def train_command(options: argparse.Namespace) -> list[str]:
    """Return the `mindseq train` command for `run_standalone_train.sh`."""
    suffix = "_gpu" if options.DEVICE_TARGET.lower() == "gpu" else ""
    modelzoo_config = f"default_config_large{suffix}.yaml"
    config = modelzoo_config if os.path.isfile(modelzoo_config) else "modelzoo_large.yaml"
    settings = _training_flags(
        options, device_num=1, accumulation_steps=options.GRADIENT_ACCUMULATE_STEP
    )
    return ["train", f"--config={config}", _device_flag(options), *settings]


def _training_flags(options: argparse.Namespace, **keys: int) -> list[str]:
    settings = {"epoch_size": options.EPOCH_SIZE, "data_path": options.DATA_PATH, **keys}
    return [f"--set={override}" for override in flags.as_overrides(settings)]


def _device_flag(options: argparse.Namespace) -> str:
    target = options.DEVICE_TARGET.lower()
    return "--device=cpu" if target == "cpu" else f"--device={target}:{options.DEVICE_ID}"


def _read_modelzoo_config(config: str) -> dict[str, Any]:
    """Return the keys of a ModelZoo config, or raise a UserError for any other config."""
    modelzoo_keys = read_flat_keys(config)
    if modelzoo_keys is None:
        raise UserError(
            f"{config} is not a ModelZoo config, and these arguments work only with one. To use a "
            "mindseq config, give only --config to the launcher, train.py or eval.py."
        )
    return modelzoo_keys


def _evaluate(options: argparse.Namespace, extra_flags: list[str]) -> tuple[int, str]:
    """Convert the checkpoint into a temporary model, and evaluate that model."""
    modelzoo_keys = _read_modelzoo_config(options.CONFIG_PATH)
    location = Path(options.CKPT_PATH)
    overrides = [*options.set, *flags.as_overrides({"tokenizer.vocab": options.vocab})]
    config = load_config(options.CONFIG_PATH, overrides)
    if location.is_dir():  # mindseq's training writes a run folder, not a .ckpt file.
        stored = with_vocabulary(
            open_any_model(location), config.tokenizer.vocab, config.tokenizer.codes
        )
    else:
        stored = open_checkpoint(location, config)
    data = Path(options.MINDRECORD_DATA)
    if data.is_dir():
        data = data / str(modelzoo_keys.get("data_file_name", ""))
    output = modelzoo_keys.get("output_file") or "output_eval.txt"
    with tempfile.TemporaryDirectory() as folder:
        card = dataclasses.replace(stored.card, decoding=config.decoding)
        save_model(Path(folder), card, stored.read_weights())
        command = ["eval", f"--model={folder}", f"--mindrecord={data}", f"--output={output}"]
        return run_command([*command, _device_flag(options), *extra_flags])


def main(command_line: list[str] | None = None) -> int:
    """Run a script and return its exit status. `command_line` starts with the script's name."""
    script, *arguments = command_line or sys.argv[1:]
    parser = argparse.ArgumentParser(
        prog=script, epilog="Any other flags are passed to the mindseq command.", allow_abbrev=False
    )
    for name in _SCRIPT_ARGUMENTS[script].split():
        parser.add_argument(name, type=int if name in _INTEGER_ARGUMENTS else str)
    if script == "run_eval.sh":
        parser.add_argument(
            "--vocab",
            metavar="F",
            help="Use this vocabulary. The default is the config's vocab_file.",
        )
        parser.add_argument("--set", metavar="KEY=VALUE", action="extend", nargs="+", default=[])
    options, extra_flags = parser.parse_known_args(arguments)

    def run_script() -> tuple[int, str]:
        if script == "run_eval.sh":
            return _evaluate(options, extra_flags)
        make_command = launch_command if "distribute" in script else train_command
        return run_command([*make_command(options), *extra_flags])

    status, message = run_with_error_handling(run_script)
    if message:
        print(message, file=sys.stderr)
    return status
