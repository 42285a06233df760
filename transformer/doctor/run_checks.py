"""Describing this machine, and running every check whatever the others did."""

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
from typing import Any

import mindspore as ms

import transformer
from transformer.config.schema import Config
from transformer.distributed.all_reduce import without_data_parallel
from transformer.distributed.group import ProcessGroup
from transformer.doctor import kernel_checks, model_checks
from transformer.doctor.report import Finding, Mismatch, Report, Skipped
from transformer.runtime import device
from transformer.runtime.backend import training_backend
from transformer.runtime.chips import cpu_threads

logger = logging.getLogger(__name__)

_WITHOUT_HCCL = "--ranks 1; docs/ascend.md covers HCCL's set-up"
_VARIABLE_PREFIXES = ("ASCEND_RT_", "MS_ASCEND_", "MS_DEV_", "HCCL_")


def examine(config: Config, group: ProcessGroup, environment: dict[str, Any]) -> Report:
    findings: list[Finding] = []

    def run(name: str, check: Callable[[], str], remedy: str) -> None:
        by_rank = [Finding(*one) for one in group.gather(astuple(_attempt(name, check, remedy)))]
        findings.append(next((one for one in by_rank if one.status == "failed"), by_rank[0]))
        logger.info("%s: %s", name, findings[-1].status)

    # Each rank alone, so that a card that fails halfway leaves no other waiting in a collective.
    with without_data_parallel():
        for name, (check, remedy) in _checks(config, group).items():
            run(name, check, remedy)
    has_finite_scores = not Report(environment, findings).failures
    together = partial(model_checks.check_updates_together, config, group, has_finite_scores)
    run("data parallel updates", together, _WITHOUT_HCCL)
    return Report(environment, findings)


def _checks(config: Config, group: ProcessGroup) -> dict[str, tuple[Callable[[], str], str]]:
    chip, backend = device.current_chip(), training_backend(config)
    others = [one for one in chip.precisions if one != backend.precision]
    elsewhere = "--device cpu" if chip.name != "cpu" else "another version of MindSpore"
    other_precision = f"--precision {others[-1]}" if others else elsewhere
    without_fp16 = [one for one in chip.precisions if one != "fp16"]
    no_scaling = f"--precision {without_fp16[0]}" if without_fp16 else elsewhere
    keys = ("attention", "norm", "optimizer", *["cpu_kernels"] * backend.is_fused)
    portable = " ".join(f"--set runtime.{key}=portable" for key in keys)
    other_dropout = portable if backend.is_fused else elsewhere
    if chip.is_ascend:
        other_dropout = (
            f"--set runtime.dropout={'hashed' if backend.dropout == 'native' else 'native'}"
        )
    kernels, graphs = kernel_checks, model_checks
    return {
        "flash attention": (
            partial(kernels.check_attention, config),
            "--set runtime.attention=portable",
        ),
        "fused layer norm": (
            partial(kernels.check_norm, config, "layer"),
            "--set runtime.norm=portable",
        ),
        "fused RMS norm": (
            partial(kernels.check_norm, config, "rms"),
            "--set runtime.norm=portable",
        ),
        "fused optimizer step": (
            partial(kernels.check_optimizer, config),
            "--set runtime.optimizer=portable",
        ),
        "dropout": (partial(kernels.check_dropout, config), other_dropout),
        "chunked loss": (partial(kernels.check_loss, config), other_precision),
        "early copy of batches": (
            partial(graphs.check_early_copy, config),
            "--set runtime.prefetch=0",
        ),
        "all-reduce": (
            partial(graphs.check_all_reduce, group),
            _WITHOUT_HCCL,
        ),
        "updates": (
            partial(graphs.check_updates, config),
            f"{portable}, or else {other_precision}",
        ),
        "overflow": (partial(graphs.check_overflow, config, 1), no_scaling),
        "overflow with accumulation": (partial(graphs.check_overflow, config, 2), no_scaling),
        "export and decoding": (
            partial(graphs.check_export, config),
            f"export and translate with {elsewhere}",
        ),
    }


def _attempt(name: str, check: Callable[[], str], remedy: str) -> Finding:
    try:
        return Finding(name, "passed", check())
    except Skipped as reason:
        return Finding(name, "skipped", str(reason))
    except Mismatch as error:
        return Finding(name, "failed", str(error), remedy)
    except Exception as error:  # MindSpore raises many kinds for an operator that a device lacks
        detail = " ".join(re.sub("-{4,}", "", str(error)).split())[:600]
        return Finding(name, "failed", f"{type(error).__name__}: {detail}", remedy)


def describe_environment(config: Config, group: ProcessGroup) -> dict[str, Any]:
    chip = device.current_chip()
    home = Path(os.environ.get("ASCEND_HOME_PATH", "/usr/local/Ascend/ascend-toolkit/latest"))
    return {
        "mindseq": transformer.__version__,
        "mindspore": ms.__version__,
        **{name: importlib.metadata.version(name) for name in ("numpy", "sentencepiece")},
        "python": platform.python_version(),
        "system": platform.platform(),
        "cann": _version_in(home / "compiler/version.info")
        or _version_in(home / "opp/version.info"),
        "driver": _version_in(Path("/usr/local/Ascend/driver/version.info")),
        "chip": chip.title,
        "npus": device.device_count("ascend"),
        "cpu_threads": cpu_threads(),
        "ranks": group.size,
        "precision": training_backend(config).precision,
        "variables": {
            k: v for k, v in sorted(os.environ.items()) if k.startswith(_VARIABLE_PREFIXES)
        },
    }


def _version_in(path: Path) -> str | None:
    try:
        match = re.search(r"^Version=(.+)$", path.read_text(errors="replace"), re.MULTILINE)
    except OSError:
        return None
    return match[1] if match else None
