"""An emulator of CANN, over which MindSpore's real Ascend back end runs on a CPU.

CONTRIBUTING.md shows how to use it. It cannot show speed, races between streams, or the behaviour
and rounding of CANN's kernels.
"""

from tests.npu_emulator.environment import (
    emulator_environment,
    run_on_emulator,
    unavailable_reason,
)
from tests.npu_emulator.log import Log, rank_log_path, read_log
from tests.npu_emulator.markers import mark

__all__ = [
    "Log",
    "emulator_environment",
    "mark",
    "rank_log_path",
    "read_log",
    "run_on_emulator",
    "unavailable_reason",
]
