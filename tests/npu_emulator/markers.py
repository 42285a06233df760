"""Let a program that runs over the emulator put named markers into the log."""

import ctypes
import json


def mark(name):
    """Put a marker after everything that the program has asked the device to do.

    The marker holds MindSpore's peak of allocated device memory so far. `Log.between` cuts out the
    events between two markers. When the program does not run over the emulator, this does nothing.
    """
    library = ctypes.CDLL(None)
    if not hasattr(library, "npu_emulator_begin_marker"):
        return
    import mindspore as ms

    fields = {"name": name}
    library.npu_emulator_begin_marker()
    try:
        ms.runtime.synchronize()  # Other threads of MindSpore may still hold launches in a queue.
        fields["peak_bytes"] = ms.runtime.max_memory_allocated()
    finally:
        library.npu_emulator_end_marker(json.dumps(fields)[1:-1].encode())
