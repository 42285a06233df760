"""The "device": a child process that runs the messages of the C library.

Its standard input is a socket, on which each message and each reply is one line. Its standard
output is the device's memory.
"""

import contextlib
import json
import mmap
import os
import signal

import numpy as np

from tests.npu_emulator import collectives, no_compute
from tests.npu_emulator.log import rank_log_path
from tests.npu_emulator.operators import ACLNN, ACLOP
from tests.npu_emulator.operators.float_status import STATUS
from tests.npu_emulator.tensors import DeviceTensor, all_tensors, map_tensors, parse_tensors

_SOCKET, _MEMORY, _STANDARD_ERROR = 0, 1, 2
_MAX_REPLY_BYTES = 3000


class Device:
    """Checks, logs and computes the calls of one process."""

    def __init__(self, chip, memory, computes, log_file):
        self.chip = chip
        self.memory = memory
        self.computes = computes
        self.log_file = log_file
        self.groups = {}
        # MindSpore never calls aclrtSetDeviceSatMode on a 910A, which always saturates.
        STATUS.saturates = chip == "910a"

    def handle(self, kind, **fields):
        """Run one message, and return a number for the C library or None."""
        if kind in ("allocation", "copy", "marker", "wait"):
            return self.log(kind, **fields)
        handlers = {
            "aclnn": self.launch_aclnn,
            "aclop": self.launch_aclop,
            "collective": self.run_collective,
            "join": self.join_group,
            "overflow_mode": self.set_overflow_mode,
            "rank_table": collectives.count_ranks,
        }
        return handlers[kind](**fields)

    def log(self, kind, **fields):
        if self.log_file:
            self.log_file.write(json.dumps({"kind": kind, **fields}) + "\n")

    def set_overflow_mode(self, saturates):
        STATUS.saturates = saturates

    def launch_aclnn(self, name, stream, arguments):
        operator = ACLNN[name]
        inputs, outputs = [], []
        # The outputs are not always the last arguments.
        for letter, argument in zip(operator.signature, parse_tensors(self.memory, arguments)):
            if letter == "S" and argument is not None:
                argument = argument.load().item()
            if letter != "O":
                inputs.append(argument)
            if letter in "OM":
                outputs.append(argument)
        self._launch(operator, "aclnn", stream, inputs, outputs, {})

    def launch_aclop(self, name, stream, inputs, outputs, attributes):
        if name not in ACLOP:
            raise ValueError(
                f"The legacy operator {name} is unknown. "
                "Declare it in tests/npu_emulator/operators/."
            )
        operator = ACLOP[name]
        inputs, outputs = parse_tensors(self.memory, [inputs, outputs])
        for output, index in zip(outputs, operator.in_place):
            if output.address != inputs[index].address:
                raise ValueError(f"Input {index} changes in place, but its output lies elsewhere.")
        self._launch(operator, "aclop", stream, inputs, outputs, attributes)

    def _launch(self, operator, interface, stream, inputs, outputs, attributes):
        input_infos, output_infos = map_tensors(lambda tensor: tensor.info, [inputs, outputs])
        placement = operator.check(self.chip, input_infos, output_infos, attributes)
        self.log(
            "launch",
            name=operator.name,
            interface=interface,
            placement=placement,
            is_compiled_online=operator.is_compiled_online,
            stream=stream,
            inputs=map_tensors(DeviceTensor.describe, inputs),
            outputs=map_tensors(DeviceTensor.describe, outputs),
            attributes=attributes,
        )
        if self._leaves_out(inputs, outputs):
            no_compute.store_placeholders(operator.name, all_tensors(outputs))
            return
        values = map_tensors(DeviceTensor.load, inputs)
        results = operator.compute_on(self.chip, input_infos, values, attributes)
        results = results if isinstance(results, tuple) else (results,)
        # An operator with no results, such as the one that clears the float status, may still have
        # a dummy output.
        if any(result is not None for result in results):
            self._store(outputs, results)

    def _leaves_out(self, *operands):
        return not self.computes and not all(map(no_compute.is_small, all_tensors(list(operands))))

    def _store(self, target, result):
        # An unused output may be a dummy that must not be written, as in flash attention.
        if target is None or result is None:
            return
        if isinstance(target, list):
            if len(target) != len(result):
                raise ValueError(f"There are {len(result)} results for {len(target)} outputs.")
            for tensor, values in zip(target, result):
                self._store(tensor, values)
        elif self.computes:
            target.store(result)
        else:
            target.store(no_compute.without_overflow(result, target.dtype))

    def join_group(self, group, rank, size):
        self.groups[group] = collectives.Group(group, rank, size, host_socket=_SOCKET)
        if os.environ["NPU_EMULATOR_IMITATES_RANKS"]:
            self.groups[group] = collectives.ImitatedGroup(self.groups[group])

    def run_collective(self, name, group, rank, size, option, stream, **buffers):
        source, target = parse_tensors(self.memory, [buffers["input"], buffers["output"]])
        call = collectives.Call(name, source.dtype, source.size, option)
        collectives.check(self.chip, call, size)
        self.log(
            "collective",
            name=name,
            dtype=call.dtype,
            bytes=max(source.device_bytes, target.device_bytes),
            ranks=size,
            members=self.groups[group].members,
            stream=stream,
        )
        if self._leaves_out(source, target):
            self.groups[group].exchange(call, np.empty(0))  # The ranks must still agree.
            no_compute.store_placeholders(name, [target])
        else:
            parts = self.groups[group].exchange(call, source.load())
            self._store(target, collectives.result(call, parts, rank))


def _reply(device, line):
    """Run a message, and return a number, or "!" and an error message."""
    message = {}
    try:
        message = json.loads(line)
        with np.errstate(all="ignore"):
            return b"%d\n" % (device.handle(**message) or 0)
    except Exception as error:
        subject = message.get("name") or message.get("kind")
        text = f"!{subject} failed with {type(error).__name__}: {error} The call was: "
        return b" ".join((text.encode() + line).split())[:_MAX_REPLY_BYTES] + b"\n"


def _open_log():
    if not (path := os.environ["NPU_EMULATOR_LOG"]):
        return None
    if os.environ.get("MS_ROLE") == "MS_SCHED":  # msrun's scheduler has the RANK_ID 0 too.
        return None
    if rank := os.environ.get("RANK_ID"):
        path = rank_log_path(path, rank)
    return open(path, "a", buffering=1, encoding="utf-8")


def main():
    # Training finishes its update after these signals, which a terminal sends to the worker too.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    memory = mmap.mmap(_MEMORY, 0)
    os.dup2(_STANDARD_ERROR, _MEMORY)  # A `print` in an operator must not write into the memory.
    computes = not os.environ["NPU_EMULATOR_COPY_LIMIT"]
    device = Device(os.environ["NPU_EMULATOR_CHIP"], memory, computes, _open_log())
    # The host may be killed at any time, which is no error of the worker.
    with contextlib.suppress(ConnectionError), open(_SOCKET, "rb") as messages:
        for line in messages:
            os.write(_SOCKET, _reply(device, line))
