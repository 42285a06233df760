"""`mindseq doctor` checks that this machine and its device compute correct results."""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path

from transformer.cli.commands import launch
from transformer.cli.flags import add_device_flags
from transformer.config.loading import load_config, recipes_folder
from transformer.distributed.group import join_group
from transformer.doctor.report import environment_as_text
from transformer.launch.plan import LaunchRequest, make_plan
from transformer.launch.supervisor import run_job
from transformer.runtime.chips import check_device_request
from transformer.utils.errors import RunError, UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_flags(parser)
    parser.add_argument(
        "--json", action="store_true", help="Print the report as JSON, for a bug report."
    )
    parser.add_argument(
        "--set",
        metavar="runtime.KEY=VALUE",
        action="extend",
        nargs="+",
        default=[],
        help="Run the checks with this setting, for example runtime.attention=portable.",
    )
    launch.add_rank_flags(parser)


def run(options: argparse.Namespace) -> tuple[int, str]:
    for override in options.set:
        if not override.startswith("runtime"):
            raise UserError(
                f"--set {override}: doctor uses a built-in model, so only runtime keys can be set."
            )
    device = options.device or "auto"
    precision = options.precision or "auto"
    if precision == "int8":
        raise UserError(
            "--precision sets the precision of doctor's training checks, and training cannot use "
            "int8. Leave out --precision: doctor always checks the int8 kernels of an NPU."
        )
    settings = load_config(recipes_folder() / "base.yaml", options.set).runtime
    check_device_request(device, precision)
    request = launch.launch_request(options, device)
    if request != LaunchRequest(device):  # A flag asks for several ranks.
        plan = make_plan(request)
        flags = [f"--set={override}" for override in options.set]
        if options.json:
            flags.append("--json")
        arguments = ["doctor", f"--device={plan.device}", f"--precision={precision}", *flags]
        return run_job(plan, Path(tempfile.mkdtemp(prefix="mindseq-doctor-")), arguments)[:2]

    group = join_group(device, settings.deterministic)
    from transformer.doctor.model_checks import doctor_config
    from transformer.doctor.run_checks import describe_environment, run_all_checks
    from transformer.runtime.device import start_device

    start_device(device, settings.deterministic)
    config = doctor_config(precision, settings)
    environment = describe_environment(config, group)
    # The environment is printed before the checks, in case a kernel crashes the process.
    if group.is_leader and not options.json:
        print(environment_as_text(environment), flush=True)
    report = run_all_checks(config, group, environment)
    if group.is_leader:
        print(
            json.dumps(report.as_json(), indent=2) if options.json else report.checks_as_text(),
            flush=True,
        )
    group.gather(None)  # No rank may end the job before the report is printed.
    if report.failures:
        raise RunError(f"{len(report.failures)} of {len(report.checks)} checks failed.")
    return 0, ""
