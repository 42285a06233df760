"""The register in which a chip that saturates records an overflow."""

import numpy as np

from .dtypes import round_to


class FloatStatus:
    """A chip that saturates gives the largest finite value, and sets a flag until it is cleared."""

    def __init__(self):
        self.saturates = False
        self.is_set = False

    def limit(self, values, dtype):
        """Return `values` as the chip stores them in `dtype`, and record any overflow."""
        largest = np.finfo(dtype).max
        if self.saturates and not (np.abs(values) <= largest).all():
            self.is_set = True
            return np.clip(np.nan_to_num(values), -largest, largest)
        return values

    def clear(self):
        self.is_set = False


STATUS = FloatStatus()


def cast_down_to_float16(values):
    """Return `values` as they are after a cast on the chip, which may saturate."""
    return round_to("float16", STATUS.limit(values, np.float16))
