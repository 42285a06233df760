"""What each CANN operator computes, and which calls of it each chip accepts.

Importing this package imports every module in its folder, and each module declares its operators
with `registry.aclnn` or `registry.aclop`. A new module therefore needs no entry here.
"""

import importlib
import pkgutil

from .registry import ACLNN, ACLOP, CHIPS, Operator, Placement, TensorInfo

__all__ = ["ACLNN", "ACLOP", "CHIPS", "Operator", "Placement", "TensorInfo"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
