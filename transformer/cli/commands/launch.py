"""`mindseq launch` trains on several devices or machines.

`scripts/run_distribute_train_ascend.sh` runs this command.
"""

from __future__ import annotations

import argparse
import dataclasses

from transformer.cli.commands import train
from transformer.data.find_files import check_local_files
from transformer.launch.plan import LaunchRequest, make_plan
from transformer.launch.supervisor import run_job
from transformer.runtime.chips import check_device_request
from transformer.training.layout_checks import check_layout
from transformer.training.run_folder import RunFolder
from transformer.training.train import check_request


def add_arguments(parser: argparse.ArgumentParser) -> None:
    train.add_arguments(parser)
    add_rank_flags(parser)


def add_rank_flags(parser: argparse.ArgumentParser) -> None:
    local = parser.add_argument_group("this machine")
    local.add_argument(
        "--ranks",
        type=int,
        metavar="N",
        help="Start N ranks. The default is one for each NPU, or 2 on a CPU.",
    )
    local.add_argument(
        "--devices", metavar="LIST", help="Use these NPUs, for example 0,1,2,3 or 4-7."
    )
    local.add_argument(
        "--rank-table", metavar="F", help="Use this HCCL rank table. A rank table is optional."
    )
    local.add_argument(
        "--bind-cores",
        nargs="?",
        const="auto",
        metavar="LISTS",
        help="Bind each rank to an equal share of the cores, or to listed cores: 0-23:24-47.",
    )
    cluster = parser.add_argument_group("several machines", "Run the same command on each machine.")
    cluster.add_argument("--nodes", type=int, metavar="N", help="Train on this many machines.")
    cluster.add_argument(
        "--node-rank",
        type=int,
        metavar="K",
        help="Give the index of this machine, counted from 0.",
    )
    cluster.add_argument("--master-addr", metavar="HOST", help="Give the address of machine 0.")
    cluster.add_argument(
        "--master-port",
        type=int,
        metavar="P",
        help=(
            "Use this port on machine 0. The default is 8118, or any free port if there is only "
            "one machine."
        ),
    )


def launch_request(options: argparse.Namespace, device: str) -> LaunchRequest:
    """Return the ranks and machines that the flags of `add_rank_flags` ask for."""
    names = [field.name for field in dataclasses.fields(LaunchRequest) if field.name != "device"]
    return LaunchRequest(device, **{name: getattr(options, name) for name in names})


def run(options: argparse.Namespace) -> tuple[int, str]:
    config = train.training_config(options)
    check_request(config)
    plan = make_plan(launch_request(options, config.device))
    check_device_request(plan.device, config.training.precision)
    check_layout(config, plan.total_ranks)
    folder = RunFolder(config.run_dir)
    folder.check_is_idle()
    if plan.node_rank == 0:  # The other machines never read the corpus.
        check_local_files(config.data)
    flags = {"config": options.config, "run-dir": config.run_dir, "precision": options.precision}
    arguments = [
        *(f"--{name}={value}" for name, value in flags.items() if value),
        *(f"--set={override}" for override in options.set),
    ]
    return run_job(plan, folder.logs, ["train", f"--device={plan.device}", *arguments])[:2]
