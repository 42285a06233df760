"""Create the parameters that hold training state on the device, such as counters and momenta."""

from __future__ import annotations

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor


def state_parameter(name: str, value: Any, dtype: Any = ms.float32) -> Parameter:
    """Return a parameter that a graph can assign to, and that gets no gradient."""
    return Parameter(Tensor(np.asarray(value), dtype), name=name, requires_grad=False)
