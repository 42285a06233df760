"""Read the emulator's log, and count what is in it.

Each line of the file is an event in JSON. Its `kind` says which other fields it has:

- launch: `name`, `interface` ("aclnn" or "aclop"), `placement` ("ai_core" or "ai_cpu"),
  `is_compiled_online`, `stream`, `inputs`, `outputs` and `attributes`. A tensor has a `dtype`, a
  `shape`, `strides`, and the `bytes` of device memory that it covers.
- copy: `direction` (such as "host_to_device", or "fill"), `bytes` and `is_synchronous`.
- wait: `target` ("stream", "device" or "event") and `stream`.
- collective: `name`, `dtype`, `bytes` (of the larger of its input and its output), the number of
  `ranks` in its group, the `members` of that group, and `stream`.
- allocation: the `bytes` that MindSpore's pool took from the card, and its `total_bytes`.
- marker: `name`, and `peak_bytes`, the most that tensors have taken from that pool so far.
"""

import collections
import glob
import json
from pathlib import Path

# These operators overwrite their first input without reading it.
_OVERWRITING_OPERATORS = (
    "Assign",
    "aclnnInplaceCopy",
    "aclnnInplaceFillScalar",
    "aclnnInplaceFillTensor",
    "aclnnInplaceOne",
    "aclnnInplaceZero",
)


class Log:
    """A sequence of events. Each property that selects events returns a list of dictionaries."""

    def __init__(self, events):
        self.events = list(events)

    def between(self, start, end):
        """Return the log from the first marker named `start` to the next marker named `end`."""
        first = self._find_marker(start, 0)
        return Log(self.events[first : self._find_marker(end, first + 1) + 1])

    def of_kind(self, kind):
        return [event for event in self.events if event["kind"] == kind]

    @property
    def launches(self):
        return self.of_kind("launch")

    @property
    def legacy_launches(self):
        return [launch for launch in self.launches if launch["interface"] == "aclop"]

    @property
    def ai_cpu_launches(self):
        return [launch for launch in self.launches if launch["placement"] == "ai_cpu"]

    @property
    def online_compiled_launches(self):
        return [launch for launch in self.launches if launch["is_compiled_online"]]

    @property
    def copies(self):
        return self.of_kind("copy")

    @property
    def collectives(self):
        return self.of_kind("collective")

    @property
    def waits(self):
        """The calls that block the host: each synchronisation, and each synchronous copy."""
        return [
            event for event in self.events if event["kind"] == "wait" or event.get("is_synchronous")
        ]

    @property
    def bytes_moved(self):
        """The bytes that all launches read and write."""
        return sum(map(launch_bytes, self.launches))

    @property
    def planned_bytes(self):
        """MindSpore's peak of allocated device memory, without the workspaces of CANN's kernels."""
        markers = self.of_kind("marker")
        if not markers:
            raise ValueError("The log has no marker, and only a marker records the peak of memory.")
        return max(marker["peak_bytes"] for marker in markers)

    def histogram(self):
        """Return the number of launches of each operator."""
        return collections.Counter(launch["name"] for launch in self.launches)

    def _find_marker(self, name, start):
        for index in range(start, len(self.events)):
            if self.events[index]["kind"] == "marker" and self.events[index]["name"] == name:
                return index
        raise ValueError(f"The log has no marker {name!r} from event {start} on.")


def tensors_in(argument):
    """Return the tensors in the `inputs` or the `outputs` of a launch, as a flat list."""
    if isinstance(argument, list):
        return [tensor for item in argument for tensor in tensors_in(item)]
    return [argument] if isinstance(argument, dict) else []


def launch_bytes(launch):
    """Return the bytes that a launch reads and writes.

    A broadcast view counts once. An operator that gathers counts as reading its whole input.
    """
    inputs = launch["inputs"][1:] if launch["name"] in _OVERWRITING_OPERATORS else launch["inputs"]
    return sum(tensor["bytes"] for tensor in tensors_in([inputs, launch["outputs"]]))


def rank_log_path(path, rank):
    """Return the file that a rank of a job writes, if the emulator was given the log `path`."""
    return Path(f"{path}.rank{rank}")


def read_log(path, rank=None):
    """Return the log of a single process, or that of one rank of a job."""
    path = Path(path) if rank is None else rank_log_path(path, rank)
    with open(path, encoding="utf-8") as lines:
        return Log(map(json.loads, lines))


def clear_logs(path):
    """Empty the log, and remove those of the ranks. Processes only append to them."""
    path.write_text("")
    for rank_path in path.parent.glob(f"{glob.escape(path.name)}.rank[0-9]*"):
        rank_path.unlink()
