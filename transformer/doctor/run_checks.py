"""Run all of the doctor's checks, and describe this machine for the report."""

from __future__ import annotations

import importlib.metadata
import logging
import os
import platform
import re
from collections.abc import Callable
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import mindspore as ms

import transformer
from transformer.config.schema import Config
from transformer.distributed.all_reduce import without_data_parallel
from transformer.distributed.group import ProcessGroup
from transformer.doctor import (
    collective_checks,
    decoding_checks,
    dropout_checks,
    host_checks,
    int8_checks,
    kernel_checks,
    model_checks,
)
from transformer.doctor.report import CheckResult, Mismatch, Report, Skipped
from transformer.runtime import cann, device
from transformer.runtime.backend import training_backend
from transformer.runtime.chips import cpu_threads
from transformer.runtime.cpu_library import KERNELS_VARIABLE

logger = logging.getLogger(__name__)

_WITHOUT_HCCL = "--ranks 1; docs/ascend.md explains how to set up HCCL"
_WITHOUT_SPLITTING = "train with parallel.sharding: none and parallel.tensor: 1"
_WITHOUT_SUB_GROUPS = "train with parallel.tensor set to 1 or to the number of ranks"
_SET_UP_AGAIN = "source CANN's set_env.sh, run `bash scripts/setup.sh`, and use .venv/bin/mindseq"
_VARIABLE_PREFIXES = ("ASCEND_RT_", "MS_ASCEND_", "MS_DEV_", "HCCL_")


class _Check(NamedTuple):
    """A function that runs one check, and the setting to suggest if the check fails."""

    run: Callable[[], str]
    remedy: str


def run_all_checks(config: Config, group: ProcessGroup, environment: dict[str, Any]) -> Report:
    """Run every check on every rank, even after a check has failed, and return the report."""
    device.set_jit_level(config.runtime.jit_level)
    results: list[CheckResult] = []

    def run_on_all_ranks(name: str, check: _Check) -> None:
        gathered = group.gather(astuple(_run_check(name, check)))
        by_rank = [CheckResult(*fields) for fields in gathered]
        failures = [result for result in by_rank if result.status == "failed"]
        results.append(failures[0] if failures else by_rank[0])
        logger.info("%s: %s", name, results[-1].status)

    # Each rank runs these checks without data parallel mode. Otherwise, a card that fails in the
    # middle of a check would leave the other ranks waiting in a collective.
    with without_data_parallel():
        for name, check in _checks(config, group).items():
            run_on_all_ranks(name, check)
    all_passed = not Report(environment, results).failures
    data_parallel = partial(model_checks.check_data_parallel_updates, config, group, all_passed)
    run_on_all_ranks("data parallel updates", _Check(data_parallel, _WITHOUT_HCCL))
    split = partial(collective_checks.check_split_collectives, config, group)
    run_on_all_ranks("all-gather and reduce-scatter", _Check(split, _WITHOUT_SPLITTING))
    sub_groups = partial(collective_checks.check_sub_groups, config, group)
    run_on_all_ranks("collectives in sub-groups", _Check(sub_groups, _WITHOUT_SUB_GROUPS))
    return Report(environment, results)


def _checks(config: Config, group: ProcessGroup) -> dict[str, _Check]:
    """Return the checks by name, in the order in which they run."""
    chip = device.current_chip()
    backend = training_backend(config)
    last_resort = "another version of MindSpore" if chip.is_cpu else "--device cpu"

    other_precisions = [name for name in chip.precisions if name != backend.precision]
    other_precision = f"--precision {other_precisions[-1]}" if other_precisions else last_resort
    without_fp16 = [name for name in chip.precisions if name != "fp16"]
    no_loss_scaling = f"--precision {without_fp16[0]}" if without_fp16 else last_resort

    without_int8 = f"--precision {chip.precisions[0]} in place of int8"

    portable_decoding = f"{KERNELS_VARIABLE}=portable in the environment"

    kernel_keys = ["attention", "norm", "optimizer"]
    if backend.is_fused:
        kernel_keys.append("cpu_kernels")
    all_portable = " ".join(f"--set runtime.{key}=portable" for key in kernel_keys)
    if chip.queues_launches:  # Such chips also have native dropout.
        other_kernel = "hashed" if backend.dropout == "native" else "native"
        other_dropout = f"--set runtime.dropout={other_kernel}"
    else:
        other_dropout = all_portable if backend.is_fused else last_resort

    return {
        "CANN's Python packages": _Check(host_checks.check_cann_packages, _SET_UP_AGAIN),
        "flash attention": _Check(
            partial(kernel_checks.check_attention, config), "--set runtime.attention=portable"
        ),
        "flash attention with dropout and grouped heads": _Check(
            partial(
                kernel_checks.check_attention,
                config,
                attention_dropout=0.25,
                heads=4,
                kv_heads=2,
                hidden_size=64,
            ),
            "--set runtime.attention=portable",
        ),
        "fused layer norm": _Check(
            partial(kernel_checks.check_norm, config, "layer"), "--set runtime.norm=portable"
        ),
        "fused RMS norm": _Check(
            partial(kernel_checks.check_norm, config, "rms"), "--set runtime.norm=portable"
        ),
        "fused optimizer step": _Check(
            partial(kernel_checks.check_optimizer, config), "--set runtime.optimizer=portable"
        ),
        "hashed dropout": _Check(
            partial(dropout_checks.check_hashed_dropout, config), other_dropout
        ),
        "native dropout": _Check(
            partial(dropout_checks.check_native_dropout, config), other_dropout
        ),
        "chunked loss": _Check(partial(kernel_checks.check_loss, config), other_precision),
        "weight-only int8 matmul": _Check(
            partial(int8_checks.check_int8_matmul, "weight_only"), without_int8
        ),
        "W8A8 int8 matmul": _Check(partial(int8_checks.check_int8_matmul, "w8a8"), without_int8),
        "early copy of batches": _Check(
            partial(model_checks.check_early_copy, config), "--set runtime.prefetch=0"
        ),
        "all-reduce": _Check(partial(model_checks.check_all_reduce, group), _WITHOUT_HCCL),
        "updates": _Check(
            partial(model_checks.check_updates, config),
            f"{all_portable}, or else {other_precision}",
        ),
        "overflow": _Check(partial(model_checks.check_overflow, config, 1), no_loss_scaling),
        "overflow with accumulation": _Check(
            partial(model_checks.check_overflow, config, 2), no_loss_scaling
        ),
        "paged attention": _Check(
            partial(decoding_checks.check_paged_attention, config), portable_decoding
        ),
        "top-k": _Check(partial(decoding_checks.check_top_k, config), portable_decoding),
        "export and decoding": _Check(
            partial(model_checks.check_export, config), f"export and translate with {last_resort}"
        ),
    }


def _run_check(name: str, check: _Check) -> CheckResult:
    """Run one check on this rank, and turn its return value or exception into a result."""
    try:
        return CheckResult(name, "passed", check.run())
    except Skipped as reason:
        return CheckResult(name, "skipped", str(reason))
    except Mismatch as error:
        return CheckResult(name, "failed", str(error), check.remedy)
    except Exception as error:  # MindSpore raises many types of error for a missing operator.
        detail = " ".join(re.sub("-{4,}", "", str(error)).split())[:600]
        return CheckResult(name, "failed", f"{type(error).__name__}: {detail}", check.remedy)


def describe_environment(config: Config, group: ProcessGroup) -> dict[str, Any]:
    """Return the software versions, devices and environment variables that a bug report needs."""
    chip = device.current_chip()
    return {
        "mindseq": transformer.__version__,
        "mindspore": ms.__version__,
        **{name: importlib.metadata.version(name) for name in ("numpy", "sentencepiece")},
        "python": platform.python_version(),
        "system": platform.platform(),
        "cann": cann.installed_version(),
        "driver": cann.read_version(Path("/usr/local/Ascend/driver/version.info")),
        "chip": chip.title,
        "npus": device.device_count("ascend"),
        "cpu_threads": cpu_threads(),
        "ranks": group.size,
        "precision": training_backend(config).precision,
        "variables": {
            name: value
            for name, value in sorted(os.environ.items())
            if name.startswith(_VARIABLE_PREFIXES)
        },
    }
