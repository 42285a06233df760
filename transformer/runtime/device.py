"""Choosing the device, and asking it questions."""

from __future__ import annotations

import contextlib
import ctypes
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np

from transformer.config.schema import parse_device
from transformer.runtime import chips
from transformer.runtime.chips import Chip
from transformer.utils.errors import UserError

logger = logging.getLogger(__name__)

_TARGETS = {"ascend": "Ascend", "gpu": "GPU", "cpu": "CPU"}

_assumed_chips: list[Chip] = []
_started: list[tuple[str, int | None]] = []  # MindSpore allows one device a process


def start_device(device: str = "auto", deterministic: bool = False) -> Chip:
    """Put MindSpore in graph mode on `device`. Later calls may only name the same one."""
    chips.check_device_request(device)
    kind, card = parse_device(device)
    if _started:
        if kind not in ("auto", _started[0][0]) or card not in (None, _started[0][1] or 0):
            raise UserError(
                f"this process already runs on {_started[0][0]}, and MindSpore cannot move it to "
                f"{device}. Use a new process."
            )
    else:
        kind = _first_available() if kind == "auto" else kind
        _set_device(kind, card)
        _started.append((kind, card))
    ms.set_context(mode=ms.GRAPH_MODE)
    if not ms.context.get_jit_config().get("jit_level"):
        # Left to itself, a 910A may take the deprecated whole-graph back end, O2.
        ms.set_context(jit_config={"jit_level": "O0"})
    if deterministic and current_chip().name != "cpu":  # a CPU always is
        try:
            ms.set_deterministic(True)
        except RuntimeError as error:  # it can be set only once, and before the first kernel
            if ms.get_context("deterministic") != "ON":
                raise UserError(f"runtime.deterministic needs a new process: {error}") from error
    return current_chip()


def current_chip() -> Chip:
    """The chip that graphs are built for, whether we or the user's script chose it."""
    if _assumed_chips:
        return _assumed_chips[-1]
    target = ms.get_context("device_target")
    if target != "Ascend":
        return chips.CHIPS[target.lower()]
    from mindspore._c_expression import MSContext  # there is no public way to ask

    return chips.ascend_chip(MSContext.get_instance().get_ascend_soc_version())


@contextlib.contextmanager
def assume_chip(name: str) -> Iterator[Chip]:
    """Build cells for another chip than the one at hand, to check their graphs without it."""
    _assumed_chips.append(chips.CHIPS[name])
    try:
        yield _assumed_chips[-1]
    finally:
        _assumed_chips.pop()


def device_count(kind: str) -> int:
    """How many cards of `kind` (ascend or gpu) this process can use."""
    backend = getattr(ms.device_context, kind)
    try:
        return int(backend.device_count()) if backend.is_available() else 0
    except RuntimeError:
        return 0


def seed_native_dropout(seed: int, rank: int, update: int) -> None:
    """Give each rank, and each resume, masks of its own from the device's generator."""
    ms.manual_seed(int(np.random.RandomState([seed, rank, update]).randint(2**31)))


def to_device(array: np.ndarray, early: bool = True) -> ms.Tensor:
    """With `early`, the copy to an NPU starts now and not when a graph first needs it."""
    tensor = ms.Tensor.from_numpy(np.ascontiguousarray(array))
    return _copy_to_npu(tensor) if early and current_chip().is_ascend else tensor


def zeros(shape: Sequence[Any], dtype: Any) -> ms.Tensor:
    """For use outside a graph, where `ops.zeros` fails with NumPy 2."""
    return ms.Tensor(np.zeros(shape, np.float32), dtype)


def overwrite(parameter: ms.Parameter, value: Any) -> None:
    """In place. A compiled graph's branches do not see `set_data`, which gives it new memory."""
    ms.ops.assign(parameter, ms.Tensor(np.array(value).reshape(parameter.shape), parameter.dtype))


def release_compiler_memory() -> None:
    """Give back what a compile has freed: glibc keeps it, and it can be half a gigabyte."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def peak_memory_megabytes() -> float | None:
    """The most device memory that tensors have held, or None where it is not counted."""
    if not current_chip().is_ascend:
        return None
    return float(ms.runtime.max_memory_allocated()) / 2**20 or None


@contextlib.contextmanager
def profiling(folder: Path) -> Iterator[None]:
    """Record a trace of the block, which MindStudio Insight opens."""
    from mindspore import profiler

    activities = [profiler.ProfilerActivity.CPU]
    if ms.get_context("device_target") == "Ascend":
        activities.append(profiler.ProfilerActivity.NPU)
    with profiler.profile(
        activities=activities,
        schedule=profiler.schedule(wait=0, warmup=0, active=1, repeat=1),
        on_trace_ready=profiler.tensorboard_trace_handler(str(folder)),
    ) as trace:
        yield
        trace.step()


def _copy_to_npu(tensor: ms.Tensor) -> ms.Tensor:
    if () < chips.mindspore_version() < (2, 7, 1):  # has no such copy in graph mode
        return tensor
    return tensor.to("Ascend", non_blocking=True)


def _first_available() -> str:
    if chips.host_may_have_npu() and device_count("ascend"):
        return "ascend"
    if chips.host_has_npu_driver():
        logger.warning(
            "This machine has an NPU that MindSpore cannot use, so the CPU is used. "
            "Source CANN's set_env.sh, then run `mindseq doctor --device ascend`."
        )
    return "gpu" if device_count("gpu") else "cpu"


def _set_device(kind: str, card: int | None) -> None:
    if kind != "cpu":
        count = device_count(kind)
        if not count:
            no_gpu = UserError("this MindSpore sees no GPU. Pass --device cpu.")
            raise chips.no_npu_error() if kind == "ascend" else no_gpu
        if card is not None and card >= count:
            raise UserError(f"there is no {kind}:{card}. The cards are 0 to {count - 1}.")
    try:
        ms.set_device(_TARGETS[kind], card)
    except RuntimeError as error:  # the user's script has already run a kernel
        if ms.get_context("device_target") != _TARGETS[kind] or card is not None:
            raise UserError(f"MindSpore cannot move to {kind}: {error}") from error
    if kind == "cpu":
        with contextlib.suppress(RuntimeError):  # the script's own choice stands
            ms.device_context.cpu.op_tuning.threads_num(chips.cpu_threads())
