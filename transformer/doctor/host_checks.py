"""Checks of the software on the host.

Each check returns a description of its result, or raises Skipped or Mismatch.
"""

from __future__ import annotations

import importlib

import mindspore as ms
import numpy as np

from transformer.doctor.report import Mismatch, Skipped
from transformer.runtime import cann

# These modules come with CANN. MindSpore imports them for the purposes that are given here.
_CANN_MODULES = {
    "te.version": "compiles the operators that have no prebuilt kernel",
    "hccl.sys_version": "a job with several ranks needs",
}


def check_cann_packages() -> str:
    """Check that CANN's Python packages can be imported, and that CANN supports this NumPy."""
    if ms.get_context("device_target") != "Ascend":
        raise Skipped("only an NPU needs CANN")
    problems = [conflict] if (conflict := cann.numpy_conflict(np.__version__)) else []
    for module, purpose in _CANN_MODULES.items():
        try:
            importlib.import_module(module)
        except Exception as error:  # A wrong version of a dependency can raise any type of error.
            problems.append(
                f"the package {module.split('.')[0]}, which {purpose}, cannot be imported "
                f"({type(error).__name__}: {error})"
            )
    if problems:
        raise Mismatch("; ".join(problems))
    return f"te and hccl can be imported with NumPy {np.__version__}"
