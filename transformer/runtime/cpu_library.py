"""Building, loading and calling the C++ operators in `kernels/csrc`. No MindSpore."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import functools
import hashlib
import importlib.util
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from transformer.runtime.chips import cpu_threads
from transformer.utils.errors import RunError, UserError
from transformer.utils.files import cache_folder, file_digest

logger = logging.getLogger(__name__)

KERNELS_VARIABLE = "MINDSEQ_KERNELS"
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "sigmoid")
ABSENT = np.zeros((), np.float32)  # in place of an optional input
SOURCES = Path(__file__).resolve().parents[1] / "kernels" / "csrc"

# Not -ffast-math, under which an overflow could vanish.
_FLAGS = "-std=c++17 -O3 -fopenmp-simd -fno-math-errno -fno-trapping-math -fvisibility=hidden"
_OPENBLAS_NAMES = (("scipy_", "64_"), ("", "64_"), ("scipy_", ""), ("", ""))


class Unavailable(Exception):
    """Why the operators cannot run here."""


class Blas(NamedTuple):
    sgemm: Any
    cblas_index_bits: int = 0  # 0 for oneDNN
    get_threads: Any = None
    set_threads: Any = None
    bf16_gemm: Any = None


class Library:
    def __init__(self, path: Path, blas: Blas, threads: int) -> None:
        self.path, self._functions = path, ctypes.PyDLL(str(path))
        self.address = functools.cache(self._address)
        self.configure(blas, threads)

    def configure(self, blas: Blas, threads: int) -> None:
        self.threads, self.has_bf16 = threads, blas.bf16_gemm is not None
        self._functions.configure(threads, *blas[:4])
        self._functions.configure_bf16(blas.bf16_gemm)

    def run(self, calls: Sequence[tuple[Any, ...]], on_one_thread: bool = False) -> None:
        """Each call is an operator's `address`, its inputs and its outputs, all contiguous."""
        status = self._functions.run_calls(ctypes.py_object(tuple(calls)), on_one_thread)
        if status < 0:
            raise TypeError("the CPU operators take arrays of fp32 and int32")
        if status == errno.ENOMEM:
            raise MemoryError("a CPU operator could not allocate memory")
        if status:
            raise RunError("a CPU operator failed, for the reason that it gave.")

    def _address(self, operator: str) -> int | None:
        return ctypes.cast(self._functions[operator], ctypes.c_void_p).value


def unavailable_reason() -> str | None:
    """What keeps the operators from running, if anything. The first call may build them."""
    setting = os.environ.get(KERNELS_VARIABLE) or "auto"
    if setting not in ("auto", "portable"):
        raise UserError(f"{KERNELS_VARIABLE} should be auto or portable, not {setting!r}.")
    if setting == "portable":
        return f"{KERNELS_VARIABLE} is portable"
    loaded = _load()
    return loaded if isinstance(loaded, str) else None


def library() -> Library:
    loaded = _load()
    if isinstance(loaded, str):
        raise RunError(f"the fast CPU operators cannot be used: {loaded}.")
    return loaded


@functools.cache
def _load() -> Library | str:
    try:
        blas = find_blas()
        return Library(build(), blas, cpu_threads())
    except (Unavailable, OSError) as error:
        logger.warning(
            "The portable operators are used, which are several times slower on a CPU: %s. "
            "%s=portable silences this.",
            error,
            KERNELS_VARIABLE,
        )
        return str(error)


def build() -> Path:
    """The library for these sources, this compiler and this processor, compiled if need be."""
    command, sources = _compiler_command(), sorted(SOURCES.glob("*.cc"))
    compiler = os.stat(command[0])
    identity = [command, compiler.st_size, compiler.st_mtime, platform.libc_ver(), _processor()]
    identity += map(file_digest, [*sources, *sorted(SOURCES.glob("*.h"))])
    name = f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.so"
    shared = cache_folder().absolute() / "kernels"
    can_share = ":" not in str(shared) and _processor()  # MindSpore splits a path at a colon
    if can_share and _is_whole(shared / name):
        return shared / name
    with contextlib.suppress(OSError):
        shared.mkdir(parents=True, exist_ok=True)
    is_ours = can_share and os.access(shared, os.W_OK)
    path = (shared if is_ours else Path(_private_folder().name)) / name
    with _one_builder(path):
        if not _is_whole(path):
            again = (
                "once for this machine"
                if is_ours
                else f"again at each start, as {shared} cannot keep them"
            )
            logger.info("Compiling the CPU operators, %s.", again)
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                built, digest = Path(scratch) / name, Path(scratch) / "digest"
                _compile([*command, *map(str, sources), "-o", str(built)])
                digest.write_text(file_digest(built))
                digest.replace(path.with_suffix(".sha256"))
                built.replace(path)
    return path


def find_blas() -> Blas:
    """MindSpore's oneDNN has fast products only on x86. NumPy's OpenBLAS has them everywhere."""
    finders = [find_onednn] * (platform.machine() == "x86_64") + [find_openblas]
    for find in finders:
        if blas := find():
            return blas
    raise Unavailable("NumPy was not built with OpenBLAS; install it from its wheel")


def find_onednn() -> Blas | None:
    package = importlib.util.find_spec("mindspore")
    for path in Path(str(package.origin)).parent.glob("lib/libdnnl.so*") if package else ():
        with contextlib.suppress(OSError, AttributeError):
            onednn = ctypes.CDLL(str(path))
            # Without the instructions it would imitate them, more slowly than it does fp32.
            has_bf16 = any("avx512_bf16" in line.split() for line in _processor())
            bf16_gemm = getattr(onednn, "dnnl_gemm_bf16bf16f32", None) if has_bf16 else None
            return Blas(onednn.dnnl_sgemm, bf16_gemm=bf16_gemm)
    return None


def find_openblas() -> Blas | None:
    # A look-up through one of NumPy's own libraries reaches whatever that is linked to.
    linked = ctypes.CDLL(np.linalg._umath_linalg.__file__)
    for prefix, suffix in _OPENBLAS_NAMES:
        with contextlib.suppress(AttributeError):
            sgemm, *controls = (
                linked[prefix + name + suffix]
                for name in ("cblas_sgemm", "openblas_get_num_threads", "openblas_set_num_threads")
            )
            return Blas(sgemm, 64 if suffix else 32, *controls)
    return None


def _compiler_command() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    compiler = next(filter(None, map(shutil.which, chosen[:1] or ["c++", "g++", "clang++"])), None)
    if compiler is None:
        raise Unavailable(
            f"CXX names {chosen[0]}, which is not there"
            if chosen
            else "no C++ compiler is installed"
        )
    target = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    return [compiler, *chosen[1:], *_FLAGS.split(), target, "-fPIC", "-shared", "-pthread"]


def _compile(command: list[str]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        lines = done.stderr.splitlines() or [f"status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        raise Unavailable(f"{command[0]} could not compile the fast ones ({cause})")


def _processor() -> list[str]:
    """A cache may be shared by machines with other instructions."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return sorted({line for line in lines if line.startswith(("flags", "Features", "CPU part"))})


@functools.cache
def _private_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="mindseq-kernels-")


def _is_whole(path: Path) -> bool:
    """Loading a library that was cut short would crash the process."""
    with contextlib.suppress(OSError):
        return path.with_suffix(".sha256").read_bytes() == file_digest(path).encode()
    return False


@contextlib.contextmanager
def _one_builder(path: Path) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # without a lock each builds, and the rename is atomic
            fcntl.flock(held.enter_context(path.with_suffix(".lock").open("a")), fcntl.LOCK_EX)
        yield
