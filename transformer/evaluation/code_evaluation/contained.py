"""The script of the process in which one generated program runs. It needs Linux.

The script reads a JSON request from stdin, limits its own process, and runs the program. It then
writes the request's `token` and the outcome to stdout. A program that exits early does not write
that token, so it cannot pass. The script imports only the standard library.
"""

from __future__ import annotations

import ctypes
import errno
import json
import os
import resource
import signal
import site
import struct
import sys
import types
from typing import Any

_MAX_OPEN_FILES = 64
_MAX_OUTCOME_LENGTH = 200

# For each machine: its number in Linux's audit.h, the system call `clone`, and `fork` and `vfork`.
_SYSTEM_CALLS = {"x86_64": (0xC000003E, 56, (57, 58)), "aarch64": (0xC00000B7, 220, ())}
_CLONE3 = 435
_FIRST_X32_CALL = 0x40000000
_CLONE_THREAD = 0x10000
_PR_SET_PDEATHSIG, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 1, 22, 38
_SECCOMP_MODE_FILTER = 2
# These are instructions of a seccomp filter, the fields that it can load, and its results.
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_BITS_SET, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_CALL_NUMBER, _MACHINE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x50000


def _prctl(*arguments: int) -> None:
    padded = (*arguments, 0, 0, 0, 0)[:5]
    if ctypes.CDLL(None, use_errno=True).prctl(*map(ctypes.c_ulong, padded)):
        raise OSError(ctypes.get_errno(), "prctl failed")


def _forbid_new_processes() -> None:
    """Make `fork` fail, and allow threads. Unlike RLIMIT_NPROC, a seccomp filter binds root too."""
    machine, clone, forks = _SYSTEM_CALLS[os.uname().machine]
    refuse = (_RETURN, 0, 0, _FAIL_WITH | errno.EPERM)
    # An instruction is (operation, instructions skipped if true, skipped if false, operand).
    instructions = [
        (_LOAD, 0, 0, _MACHINE),
        (_IF_EQUAL, 1, 0, machine),
        refuse,
        (_LOAD, 0, 0, _CALL_NUMBER),
        (_IF_AT_LEAST, 0, 1, _FIRST_X32_CALL),
        refuse,
        *(instruction for fork in forks for instruction in ((_IF_EQUAL, 0, 1, fork), refuse)),
        # A filter cannot read the flags of clone3. After ENOSYS, the C library calls clone.
        (_IF_EQUAL, 0, 1, _CLONE3),
        (_RETURN, 0, 0, _FAIL_WITH | errno.ENOSYS),
        (_IF_EQUAL, 0, 3, clone),
        (_LOAD, 0, 0, _FIRST_ARGUMENT),
        (_IF_BITS_SET, 1, 0, _CLONE_THREAD),
        refuse,
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *row) for row in instructions))
    header = ctypes.create_string_buffer(
        struct.pack("HP", len(instructions), ctypes.addressof(code))
    )
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    _prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(header))


def _apply_limits(request: dict[str, Any]) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    _forbid_new_processes()
    for kind, limit in (
        (resource.RLIMIT_AS, request["memory_bytes"]),
        (resource.RLIMIT_FSIZE, request["output_bytes"]),
        (resource.RLIMIT_NOFILE, _MAX_OPEN_FILES),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(kind, (limit, limit))
    # Each of these signals ends the process, so that a program cannot catch it as an exception.
    for number in (signal.SIGXFSZ, signal.SIGPROF, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, request["cpu_seconds"])
    signal.setitimer(signal.ITIMER_REAL, request["wall_seconds"])


def main() -> None:
    request = json.load(sys.stdin)
    report = os.dup(1)
    os.dup2(2, 1)  # What the program prints must not mix with the report.
    os.environ.clear()
    site.setquit()  # This defines `exit` and `quit`, as a usual start of Python does.
    # The name is not __main__, so that a demonstration at the end of a program does not run.
    module = sys.modules["solution"] = types.ModuleType("solution")
    _apply_limits(request)
    try:
        exec(compile(request["program"], "solution.py", "exec", dont_inherit=True), vars(module))
        outcome = "passed"
    except SystemExit:
        outcome = "exited early"
    except MemoryError:
        outcome = "out of memory"
    except BaseException as error:
        outcome = f"{type(error).__name__}: {error}"[:_MAX_OUTCOME_LENGTH].removesuffix(": ")
    os.write(report, (request["token"] + outcome).encode(errors="replace"))
    os._exit(0)  # This does not wait for the program's threads.


if __name__ == "__main__":
    main()
