"""The rule by which --no-compute leaves out work, while a program still takes its usual branches.

Branches depend on small tensors, such as counters, flags and the token count of a mask. So:

- A launch whose tensors are all small is computed as usual.
- A large tensor is never read or written, and stands for finite values. A view of a large tensor
  is large too.
- A small output of a launch that has a large tensor is 0, which is a valid index, a finite norm and
  a false flag. The exception is `all`, which gives true, because it is used to ask whether all
  values are finite.
- A result that is not finite, such as 0 / 0 from those zeros, becomes 0. So nothing overflows.

Losses and weights therefore mean nothing. A batch of more than `SMALL_ELEMENTS` tokens seems empty.
"""

import numpy as np

SMALL_ELEMENTS = 2**17
COPY_LIMIT_BYTES = 8 * SMALL_ELEMENTS  # The C library leaves out a larger copy.

_ALL_OPERATORS = ("aclnnAll", "ReduceAll")


def is_small(tensor):
    return max(tensor.size, tensor.storage_elements) <= SMALL_ELEMENTS


def store_placeholders(name, outputs):
    """Fill the small tensors among the outputs of a launch that is not computed."""
    for tensor in filter(is_small, outputs):
        tensor.store(np.full(tensor.shape, name in _ALL_OPERATORS))


def without_overflow(values, dtype):
    """Return `values` with 0 in place of each value that would not be finite in `dtype`."""
    if "float" not in dtype:
        return values
    largest = np.finfo(np.float16 if dtype == "float16" else np.float32).max
    return np.where(np.abs(values) <= largest, values, 0)
