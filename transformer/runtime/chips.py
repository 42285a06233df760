"""What each kind of device can do. No MindSpore, so that mistakes are found before it loads."""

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
    name: str  # MindSpore's soc string on Ascend
    title: str
    precisions: tuple[str, ...]  # the first is what `auto` means
    is_ascend: bool = False
    fused_norms: tuple[str, ...] = ()
    has_flash_attention: bool = False
    has_fused_optimizer: bool = True
    can_train: bool = True
    always_saturates: bool = False

    @property
    def is_cpu(self) -> bool:
        return self.name == "cpu"

    @property
    def queues_launches(self) -> bool:
        """Whether the device works behind the host, so that reading a value makes the host wait."""
        return self.is_ascend

    @property
    def needs_fixed_shapes(self) -> bool:
        """Whether each new input shape costs a compile, so that callers should keep to a few."""
        return self.is_ascend

    @property
    def saturates(self) -> bool:
        """Whether an overflow gives the largest finite value and shows only in the register."""
        chosen = os.environ.get("MS_ASCEND_CHECK_OVERFLOW_MODE") == "SATURATION_MODE"
        return self.always_saturates or (self.is_ascend and chosen)

    def resolve_precision(self, precision: str) -> str:
        if precision == "auto":
            return self.precisions[0]
        if precision not in self.precisions:
            raise UserError(
                f"precision {precision} does not run on {self.title}. Set training.precision or "
                f"--precision to one of: auto, {', '.join(self.precisions)}."
            )
        return precision


def _atlas(name: str, title: str) -> Chip:
    precisions = ("bf16", "fp16", "fp32")
    return Chip(name, title, precisions, True, ("layer", "rms"), has_flash_attention=True)


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("cpu", "a CPU", ("fp32", "fp16"), fused_norms=("layer",)),
        Chip("gpu", "a GPU", ("fp32", "fp16")),
        # CANN lists its layer norm for the 910A, but not its RMS norm.
        Chip("ascend910", "Ascend 910A", ("fp16",), True, ("layer",), always_saturates=True),
        _atlas("ascend910b", "Atlas A2 (910B)"),
        _atlas("ascend910_93", "Atlas A3"),
        Chip("ascend310p", "Ascend 310P", ("fp16",), True, can_train=False),
    )
}


def ascend_chip(soc: str) -> Chip:
    """The chip that a soc string names. An unknown one gets only the portable kernels."""
    unknown = Chip(
        soc, f"Ascend ({soc})", ("fp16", "bf16", "fp32"), True, has_fused_optimizer=False
    )
    return CHIPS.get(soc, unknown)


def host_may_have_npu() -> bool:
    """False only if there is no trace of a driver or of CANN."""
    has_cann = any(name in os.environ for name in ("ASCEND_HOME_PATH", "ASCEND_OPP_PATH"))
    return has_cann or host_has_npu_driver() or Path("/usr/local/Ascend").exists()


def host_has_npu_driver() -> bool:
    return any(Path("/dev").glob("davinci*"))


def is_known_to_be_cpu(device: str) -> bool:
    """Whether `device` is known to mean the CPU without asking MindSpore."""
    kind, _ = parse_device(device)
    may_have_gpu = Path("/dev/nvidiactl").exists() or Path("/dev/dxg").exists()
    return kind == "cpu" or (kind == "auto" and not host_may_have_npu() and not may_have_gpu)


def no_npu_error() -> UserError:
    return UserError(
        "the device is ascend, but no NPU is available. Check `npu-smi info` and source CANN's "
        "set_env.sh, or pass --device cpu."
    )


def check_device_request(device: str, precision: str = "auto") -> None:
    """Refuse what is known to fail without asking MindSpore."""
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
    return tuple(map(int, re.findall("[0-9]+", text)[:3]))


@functools.cache  # asked for every batch that goes to an NPU
def mindspore_version() -> tuple[int, ...]:
    """Without loading it. Empty for a build that has another name, such as a nightly one."""
    try:
        return parse_version(importlib.metadata.version("mindspore"))
    except importlib.metadata.PackageNotFoundError:
        return ()


def _check_mindspore_version() -> None:
    if (version := mindspore_version()) and version < (2, 7):
        raise UserError(
            f"MindSpore {'.'.join(map(str, version))} is installed, and mindseq needs 2.7 to 2.10. "
            "Upgrade it, on an Ascend host together with CANN."
        )


def cpu_threads() -> int:
    """This process's share of the cores. MindSpore's threads spin, so too many is very slow."""
    if chosen := os.environ.get(THREADS_VARIABLE):
        if not chosen.isdecimal() or int(chosen) < 1:
            raise UserError(f"{THREADS_VARIABLE} should be a positive number, not {chosen!r}.")
        return int(chosen)
    return usable_cores()


def usable_cores() -> int:
    """The cores that this process may run on, within a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores or 1, int(quota) // int(period)))
    except (OSError, ValueError):  # no cgroup, or the quota is "max"
        return cores or 1
