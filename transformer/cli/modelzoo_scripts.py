"""The arguments of ModelZoo's scripts, as our commands. The scripts of the same names run this."""

from __future__ import annotations

import argparse
import dataclasses
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from transformer.cli import flags
from transformer.cli.main import run_command, run_explained
from transformer.config.loading import load_config, read_flat_keys
from transformer.convert.modelzoo import open_checkpoint, with_vocabulary
from transformer.convert.open_model import open_any_model
from transformer.launch.plan import count_cards
from transformer.launch.rank_table import read_rank_table
from transformer.model.saved_model import save_model
from transformer.utils.errors import UserError

_ARGUMENTS = {
    "run_distribute_train_ascend.sh": "DEVICE_NUM EPOCH_SIZE DATA_PATH RANK_TABLE_FILE CONFIG_PATH",
    "run_distribute_train_ascend_multi_machines.sh": (
        "DEVICE_NUM SERVER_ID EPOCH_SIZE DATA_PATH RANK_TABLE_FILE CONFIG_PATH"
    ),
    "run_standalone_train.sh": (
        "DEVICE_TARGET DEVICE_ID EPOCH_SIZE GRADIENT_ACCUMULATE_STEP DATA_PATH"
    ),
    "run_eval.sh": "DEVICE_TARGET DEVICE_ID MINDRECORD_DATA CKPT_PATH CONFIG_PATH",
}
_NUMBERS = ("DEVICE_NUM", "SERVER_ID", "EPOCH_SIZE", "DEVICE_ID", "GRADIENT_ACCUMULATE_STEP")


def launch_command(given: argparse.Namespace) -> list[str]:
    """Where there is no NPU, a rank table gives only the machines, and CPU ranks stand in."""
    _flat_keys(given.CONFIG_PATH)  # only to check
    machine = getattr(given, "SERVER_ID", None)
    place = [] if machine is None else [f"--node-rank={machine}"]
    has_npu = count_cards("ascend") > 0
    if has_npu or machine is not None:
        servers = read_rank_table(Path(given.RANK_TABLE_FILE))
        if (listed := sum(len(server.devices) for server in servers)) != given.DEVICE_NUM:
            raise UserError(f"DEVICE_NUM is {given.DEVICE_NUM}, but the rank table lists {listed}.")
    if has_npu:
        place += ["--device=ascend", f"--rank-table={given.RANK_TABLE_FILE}"]
    elif machine is None:
        place += ["--device=auto", f"--ranks={given.DEVICE_NUM}"]
    else:
        place += ["--device=auto", f"--ranks={len(servers[0].devices)}", f"--nodes={len(servers)}"]
        place.append(f"--master-addr={servers[0].address}")
    settings = _training_flags(given, device_num=given.DEVICE_NUM)
    return ["launch", f"--config={given.CONFIG_PATH}", *place, *settings]


def train_command(given: argparse.Namespace) -> list[str]:
    usual = f"default_config_large{'_gpu' * (given.DEVICE_TARGET.lower() == 'gpu')}.yaml"
    config = usual if os.path.isfile(usual) else "modelzoo_large.yaml"
    settings = _training_flags(
        given, device_num=1, accumulation_steps=given.GRADIENT_ACCUMULATE_STEP
    )
    return ["train", f"--config={config}", _device_flag(given), *settings]


def _training_flags(given: argparse.Namespace, **keys: int) -> list[str]:
    settings = {"epoch_size": given.EPOCH_SIZE, "data_path": given.DATA_PATH, **keys}
    return [f"--set={override}" for override in flags.as_overrides(settings)]


def _device_flag(given: argparse.Namespace) -> str:
    kind = given.DEVICE_TARGET.lower()
    return f"--device={kind}" + ("" if kind == "cpu" else f":{given.DEVICE_ID}")


def _flat_keys(config: str) -> dict[str, Any]:
    flat = read_flat_keys(config)
    if flat is None:
        raise UserError(
            f"{config} is not a ModelZoo config, which these arguments are for. For a config of "
            "ours, give the launcher, train.py or eval.py only --config."
        )
    return flat


def _evaluate(given: argparse.Namespace, others: list[str]) -> tuple[int, str]:
    flat, location = _flat_keys(given.CONFIG_PATH), Path(given.CKPT_PATH)
    overrides = [*given.set, *flags.as_overrides({"tokenizer.vocab": given.vocab})]
    config = load_config(given.CONFIG_PATH, overrides)
    if location.is_dir():  # which is what training leaves here
        stored = with_vocabulary(
            open_any_model(location), config.tokenizer.vocab, config.tokenizer.codes
        )
    else:
        stored = open_checkpoint(location, config)
    data = Path(given.MINDRECORD_DATA)
    data = data / str(flat.get("data_file_name", "")) if data.is_dir() else data
    output = flat.get("output_file") or "output_eval.txt"
    with tempfile.TemporaryDirectory() as folder:
        card = dataclasses.replace(stored.card, decoding=config.decoding)
        save_model(Path(folder), card, stored.read_weights())
        command = ["eval", f"--model={folder}", f"--mindrecord={data}", f"--output={output}"]
        return run_command([*command, _device_flag(given), *others])


def main(command_line: list[str] | None = None) -> int:
    """The first word is the script's name."""
    script, *arguments = command_line or sys.argv[1:]
    parser = argparse.ArgumentParser(
        prog=script, epilog="Further flags go to the mindseq command.", allow_abbrev=False
    )
    for name in _ARGUMENTS[script].split():
        parser.add_argument(name, type=int if name in _NUMBERS else str)
    if script == "run_eval.sh":
        parser.add_argument("--vocab", metavar="F", help="default: the config's vocab_file")
        parser.add_argument("--set", metavar="KEY=VALUE", action="extend", nargs="+", default=[])
    given, others = parser.parse_known_args(arguments)

    def work() -> tuple[int, str]:
        if script == "run_eval.sh":
            return _evaluate(given, others)
        command = launch_command if "distribute" in script else train_command
        return run_command([*command(given), *others])

    status, message = run_explained(work)
    if message:
        print(message, file=sys.stderr)
    return status
