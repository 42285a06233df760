"""The capabilities of each kind of device.

This module does not import MindSpore, so a wrong setting is reported before that slow import.
"""

from __future__ import annotations

import functools
import importlib.metadata
import os
import re
from dataclasses import dataclass
from pathlib import Path

from transformer.config.schema import parse_device
from transformer.utils.errors import UserError

THREADS_VARIABLE = "MINDSEQ_THREADS"


@dataclass(frozen=True)
class Chip:
    """One kind of device, with the precisions and the kernels that it supports."""

    name: str  # "cpu", "gpu", or MindSpore's SoC name for an Ascend chip
    title: str  # the name to show in messages
    precisions: tuple[str, ...]  # `auto` selects the first precision.
    is_ascend: bool = False
    fused_norms: tuple[str, ...] = ()
    has_flash_attention: bool = False
    has_fused_optimizer: bool = True
    can_train: bool = True
    always_saturates: bool = False
    fuses_operators: bool = False  # True if MindSpore fuses operators with `jit_level` O1
    # The int8 matmuls for which the chip has operators, of "w8a8" and "weight_only", best first.
    int8_matmuls: tuple[str, ...] = ()

    @property
    def is_cpu(self) -> bool:
        return self.name == "cpu"

    @property
    def queues_launches(self) -> bool:
        """True if the device runs asynchronously, so that reading a value makes the host wait."""
        return self.is_ascend

    @property
    def needs_fixed_shapes(self) -> bool:
        """True if each new input shape needs a compile. Callers should then use few shapes."""
        return self.is_ascend

    @property
    def saturates(self) -> bool:
        """True if an overflow gives the largest finite value instead of infinity.

        Only the float status register then shows the overflow.
        """
        is_requested = os.environ.get("MS_ASCEND_CHECK_OVERFLOW_MODE") == "SATURATION_MODE"
        return self.always_saturates or (self.is_ascend and is_requested)

    def resolve_precision(self, precision: str) -> str:
        """Return the floating-point type to compute in. Raise a UserError for an unsupported one.

        "auto" gives the chip's default. So does "int8", for everything around the int8 matmuls.
        """
        if precision in ("auto", "int8"):
            return self.precisions[0]
        if precision not in self.precisions:
            raise UserError(
                f"precision {precision} does not run on {self.title}. Set training.precision or "
                f"--precision to one of: auto, {', '.join(self.precisions)}. Inference also runs "
                "in int8."
            )
        return precision


def _atlas(name: str, title: str) -> Chip:
    precisions = ("bf16", "fp16", "fp32")
    return Chip(
        name,
        title,
        precisions,
        True,
        ("layer", "rms"),
        has_flash_attention=True,
        fuses_operators=True,
        int8_matmuls=("w8a8", "weight_only"),
    )


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("cpu", "a CPU", ("fp32", "fp16")),
        Chip("gpu", "a GPU", ("fp32", "fp16")),
        # CANN's documentation lists a fused layer norm for the 910A, but no fused RMS norm.
        Chip("ascend910", "Ascend 910A", ("fp16",), True, ("layer",), always_saturates=True),
        _atlas("ascend910b", "Atlas A2 (910B)"),
        _atlas("ascend910_93", "Atlas A3"),
        Chip(
            "ascend310p",
            "Ascend 310P",
            ("fp16",),
            True,
            can_train=False,
            int8_matmuls=("weight_only",),
        ),
    )
}


def ascend_chip(soc: str) -> Chip:
    """Return the chip with this SoC name. An unknown chip gets only the portable kernels."""
    unknown = Chip(
        soc, f"Ascend ({soc})", ("fp16", "bf16", "fp32"), True, has_fused_optimizer=False
    )
    return CHIPS.get(soc, unknown)


def host_may_have_npu() -> bool:
    """Return False only if the host shows no sign of an NPU driver or of CANN."""
    has_cann = any(name in os.environ for name in ("ASCEND_HOME_PATH", "ASCEND_OPP_PATH"))
    return has_cann or host_has_npu_driver() or Path("/usr/local/Ascend").exists()


def host_has_npu_driver() -> bool:
    return any(Path("/dev").glob("davinci*"))


def is_known_to_be_cpu(device: str) -> bool:
    """Return True if `device` certainly means the CPU, without importing MindSpore."""
    kind, _ = parse_device(device)
    may_have_gpu = Path("/dev/nvidiactl").exists() or Path("/dev/dxg").exists()
    return kind == "cpu" or (kind == "auto" and not host_may_have_npu() and not may_have_gpu)


def may_be_ascend(device: str) -> bool:
    """Return whether `device` may mean an NPU on this host, without asking MindSpore."""
    return parse_device(device)[0] in ("auto", "ascend") and host_may_have_npu()


def no_npu_error() -> UserError:
    """Return the error to raise when the user asks for an NPU and none is available."""
    return UserError(
        "the device is ascend, but no NPU is available. Check `npu-smi info` and source CANN's "
        "set_env.sh, or pass --device cpu."
    )


def check_device_request(device: str, precision: str = "auto") -> None:
    """Raise a UserError if the device, the precision or the MindSpore version cannot work.

    This finds only the problems that are visible without importing MindSpore.
    """
    _check_mindspore_version()
    try:
        kind, _ = parse_device(device)
    except ValueError as error:
        raise UserError(f"the device {error}, not {device!r}.") from None
    if kind == "ascend" and not host_may_have_npu():
        raise no_npu_error()
    if kind == "cpu" or (kind == "auto" and not host_may_have_npu()):
        CHIPS["cpu"].resolve_precision(precision)


def parse_version(text: str) -> tuple[int, ...]:
    """Return the first three numbers of a version string: "2.7.1rc1" gives (2, 7, 1)."""
    return tuple(map(int, re.findall("[0-9]+", text)[:3]))


@functools.cache  # This is called for every batch that is copied to an NPU.
def mindspore_version() -> tuple[int, ...]:
    """Return the installed version of MindSpore, without importing it.

    The result is empty if the package has another name, as a nightly build does.
    """
    try:
        return parse_version(importlib.metadata.version("mindspore"))
    except importlib.metadata.PackageNotFoundError:
        return ()


def _check_mindspore_version() -> None:
    if (version := mindspore_version()) and version < (2, 7):
        raise UserError(
            f"MindSpore {'.'.join(map(str, version))} is installed, and mindseq needs 2.7 to 2.10. "
            "Upgrade MindSpore. On an Ascend host, upgrade CANN together with it."
        )


def cpu_threads() -> int:
    """Return the number of CPU threads that this process should use.

    MindSpore's threads busy-wait, so having more threads than cores is very slow.
    """
    if setting := os.environ.get(THREADS_VARIABLE):
        if not setting.isdecimal() or int(setting) < 1:
            raise UserError(f"{THREADS_VARIABLE} must be a positive integer, not {setting!r}.")
        return int(setting)
    return usable_cores()


def usable_cores() -> int:
    """Return the number of cores that this process can use, within any container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores or 1, int(quota) // int(period)))
    except (OSError, ValueError):  # There is no cgroup, or the quota is "max".
        return cores or 1
