"""Read and write the tensors that the C library describes in its messages."""

import math

import numpy as np

from tests.npu_emulator.operators import TensorInfo
from tests.npu_emulator.operators.float_status import STATUS

# Each key is an aclDataType.
_DTYPE_NAMES = {
    0: "float32",
    1: "float16",
    2: "int8",
    3: "int32",
    4: "uint8",
    6: "int16",
    7: "uint16",
    8: "uint32",
    9: "int64",
    10: "uint64",
    11: "float64",
    12: "bool",
    27: "bfloat16",
}
_BFLOAT16_NAN = 0x7FC0


class DeviceTensor:
    """A tensor in the device's memory, or a constant that came from the host in the message."""

    def __init__(self, memory, description):
        if description["dtype"] not in _DTYPE_NAMES:
            raise ValueError(f"The aclDataType {description['dtype']} is not emulated.")
        self.dtype = _DTYPE_NAMES[description["dtype"]]
        self.shape = tuple(description["shape"])
        self.strides = tuple(description["strides"])  # They count elements, not bytes.
        self.address = description.get("address")
        self.storage_elements = description["storage_elements"]
        self._memory = memory
        self._host_data = description.get("host_data")
        self._stored_dtype = np.dtype("uint16" if self.dtype == "bfloat16" else self.dtype)

    @property
    def info(self):
        return TensorInfo(self.dtype, self.shape)

    @property
    def size(self):
        return math.prod(self.shape)

    @property
    def device_bytes(self):
        """The bytes of device memory that the tensor covers. A broadcast axis counts once."""
        if self.address is None or not self.size:
            return 0
        sizes = (size for size, stride in zip(self.shape, self.strides) if stride)
        return math.prod(sizes) * self._stored_dtype.itemsize

    def describe(self):
        """Return the tensor as the log records it."""
        return {
            "dtype": self.dtype,
            "shape": self.shape,
            "strides": self.strides,
            "bytes": self.device_bytes,
        }

    def load(self):
        """Return a copy of the values, with float16 and bfloat16 as float32."""
        view = self._view()
        if view is None:
            return None
        if self.dtype == "bfloat16":
            return np.asarray(view.astype(np.uint32) << np.uint32(16)).view(np.float32)
        return view.astype(np.float32 if self.dtype == "float16" else view.dtype)

    def store(self, values):
        """Round `values` to the tensor's dtype, and write them."""
        view, values = self._view(), np.asarray(values)
        if view is None:
            return
        if values.squeeze().shape != view.squeeze().shape:
            raise ValueError(f"A result has the shape {values.shape}, but its tensor {view.shape}.")
        if self.dtype == "bfloat16":
            values = _bfloat16_bits(values)
        elif view.dtype.kind == "f":
            values = STATUS.limit(values, view.dtype)
        view[...] = values.reshape(view.shape)

    def _view(self):
        if not self.size:
            return np.empty(self.shape, self._stored_dtype)
        if self._host_data is not None:
            return np.ndarray(self.shape, self._stored_dtype, bytes.fromhex(self._host_data))
        if self.address is None:  # MindSpore takes no memory for an optional tensor that is unused.
            return None
        # A transposed operand of a matrix product is only a view with swapped strides.
        strides = [stride * self._stored_dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, self._stored_dtype, self._memory, self.address, strides)


def _bfloat16_bits(values):
    """Round to the nearest bfloat16, and a tie to the even one."""
    bits = values.astype(np.float32).view(np.uint32).astype(np.int64)
    return np.where(np.isnan(values), _BFLOAT16_NAN, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


def parse_tensors(memory, argument):
    """Return `argument` with a `DeviceTensor` in place of each description of a tensor."""
    if isinstance(argument, list):
        return [parse_tensors(memory, item) for item in argument]
    return DeviceTensor(memory, argument) if isinstance(argument, dict) else argument


def map_tensors(function, argument):
    """Return `argument` with `function` applied to each tensor in it."""
    if isinstance(argument, list):
        return [map_tensors(function, item) for item in argument]
    return function(argument) if isinstance(argument, DeviceTensor) else argument


def all_tensors(argument):
    """Return the tensors in `argument` as a flat list."""
    if isinstance(argument, list):
        return [tensor for item in argument for tensor in all_tensors(item)]
    return [argument] if isinstance(argument, DeviceTensor) else []
