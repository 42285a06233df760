"""Compile the emulator into a folder that looks like an installation of CANN.

A build is named by a digest of its sources, and never changes afterwards. So several processes and
checkouts can share one cache.
"""

import fcntl
import hashlib
import importlib.metadata
import os
import subprocess
import tempfile
from pathlib import Path

from tests.npu_emulator import stubs

CACHE_VARIABLE = "NPU_EMULATOR_CACHE"
LIBRARY_NAME = "libascendcl.so"
PYTHON_PACKAGES = "opp/built-in/op_impl/ai_core/tbe"  # MindSpore wants this in PYTHONPATH.

_SOURCES = Path(__file__).resolve().parent / "csrc"
_HOME = "Ascend/cann/latest"
_CANN_VERSION = "8.5.0"
# MindSpore opens each of these, and all are links to the one library.
_OTHER_LIBRARIES = (
    "acl_op_compiler",
    "acl_tdt_channel",
    "acl_tdt_queue",
    "ascend_hal",
    "c_sec",
    "ge_runner",
    "graph",
    "hccl",
    "msprofiler",
    "nnopbase",
    "opapi",
    "platform",
    "runtime",
    "shmem",
)
# If MindSpore can import `te`, it also imports the sources of its TBE operators, which need the
# real compiler. mindseq uses none of them, so `te` puts an empty module in their place.
_TE_PACKAGE = """import sys
import types

_NAME = "mindspore.ops._op_impl._custom_op"
sys.modules.setdefault(_NAME, types.ModuleType(_NAME))
"""
# Apart from that, MindSpore reads only the versions of CANN's Python packages.
_PYTHON_FILES = {
    "hccl/__init__.py": "",
    "hccl/sys_version.py": f'__sys_version__ = "{_CANN_VERSION}"\n',
    "te/__init__.py": _TE_PACKAGE,
    "te/version.py": f'version = "{_CANN_VERSION}"\n',
}


def cann_home():
    """Return the folder for ASCEND_HOME_PATH, after building it if it is not in the cache."""
    from tests.npu_emulator.operators import ACLNN  # Only a build needs every operator.

    signatures = {name: operator.signature for name, operator in sorted(ACLNN.items())}
    cache = _cache_folder()
    folder = cache / _digest(signatures)
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with open(cache / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():  # Another process may have built it in the meantime.
                with tempfile.TemporaryDirectory(dir=cache, prefix="unfinished-") as scratch:
                    _build(Path(scratch, "build"), signatures)
                    Path(scratch, "build").rename(folder)
    return folder / _HOME


def _cache_folder():
    """Return the cache. It does not follow MINDSEQ_CACHE, which is empty for each test."""
    if folder := os.environ.get(CACHE_VARIABLE):
        return Path(folder).resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mindseq-npu-emulator")


def _digest(signatures):
    digest = hashlib.sha256(repr((importlib.metadata.version("mindspore"), signatures)).encode())
    for path in (*sorted(_SOURCES.glob("*.[ch]")), Path(stubs.__file__), Path(__file__)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _build(folder, signatures):
    home = folder / _HOME
    libraries = home / "lib64"
    (libraries / "driver").mkdir(parents=True)
    generated = folder / "generated.c"
    generated.write_text(stubs.generate_source(signatures))
    command = ["gcc", "-std=gnu11", "-D_GNU_SOURCE", "-Wall", "-shared", "-fPIC", "-pthread"]
    # MindSpore links against libshmem.so by that name, which the preloaded library then satisfies.
    command += ["-fvisibility=hidden", "-Wl,-soname,libshmem.so", "-Wl,-Bsymbolic", f"-I{_SOURCES}"]
    command += [*sorted(_SOURCES.glob("*.c")), generated, "-o", libraries / LIBRARY_NAME]
    subprocess.run(command, check=True)

    # The links are relative, because the folder is renamed when it is complete.
    for name in _OTHER_LIBRARIES:
        (libraries / f"lib{name}.so").symlink_to(LIBRARY_NAME)
    (libraries / "driver/libascend_hal.so").symlink_to(f"../{LIBRARY_NAME}")
    (home.parent / "lib64").symlink_to("latest/lib64")
    for name, text in _PYTHON_FILES.items():
        path = home / PYTHON_PACKAGES / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
