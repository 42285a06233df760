"""`converter_lite` and `mindspore_lite`, running on the CPU.

The rules come from Lite's manuals and from these source files of its release 2.7:
`tools/converter/converter.cc`, `python/api/{tensor,model,base_model}.py`,
`python/src/{tensor,model}_pybind.cc`, and in `src/extendrt`, `session/single_op_session.cc` and
`kernel/ascend/model/model_process.cc`.
"""

import configparser
import enum
import json
import shlex
from pathlib import Path
from types import SimpleNamespace

import mindspore as ms
import numpy as np
from mindspore.train import mind_ir_pb2

MAX_TOTAL_RANK = 128
_MODES = {"enforce_fp16", "enforce_fp32", "preferred_fp32", "enforce_origin", "preferred_optimal"}

# Each allocation on the card and each copy between the host and the card, as (kind, shape). The
# kinds are "allocate", "to_device" and "to_host".
events = []


class ModelType(enum.Enum):
    MINDIR = 0


class DataType(enum.Enum):
    """The values are the type numbers of a MINDIR file."""

    FLOAT32 = 1
    INT32 = 6
    FLOAT16 = 10


def convert(command):
    """The result only lists the gears, and names the graph."""
    program, *words = shlex.split(command)
    flags = dict(word.removeprefix("--").split("=", 1) for word in words)
    assert flags.keys() == {"fmk", "optimize", "modelFile", "configFile", "outputFile"}
    assert (program, flags["fmk"], flags["optimize"]) == (
        "converter_lite",
        "MINDIR",
        "ascend_oriented",
    )
    config = configparser.ConfigParser(delimiters="=")
    config.optionxform = str
    config.read(flags["configFile"])
    assert config["ascend_context"]["precision_mode"] in _MODES
    options = {key: value.strip('"') for key, value in config["acl_build_options"].items()}
    assert options["input_format"] == "ND"
    shapes_by_name = dict(entry.split(":") for entry in options["input_shape"].split(";"))
    shapes = [list(map(int, shape.split(","))) for shape in shapes_by_name.values()]
    total_rank = sum(map(len, shapes))
    if "ge.dynamicDims" in options and total_rank > MAX_TOTAL_RANK:
        raise RuntimeError(f"the inputs have {total_rank} axes, and the limit is {MAX_TOTAL_RANK}")
    inputs = mind_ir_pb2.ModelProto.FromString(Path(flags["modelFile"]).read_bytes()).graph.input
    assert list(shapes_by_name) == [port.name for port in inputs]
    assert list(map(len, shapes)) == [len(port.tensor[0].dims) for port in inputs]
    gears = _gears(shapes, options["ge.dynamicDims"]) if "ge.dynamicDims" in options else [shapes]
    types = [port.tensor[0].data_type for port in inputs]
    converted = {"graph": flags["modelFile"], "shapes": shapes, "gears": gears, "types": types}
    Path(flags["outputFile"] + ".mindir").write_text(json.dumps(converted))


def _gears(shapes, dynamic_dims):
    gears = []
    for gear in dynamic_dims.split(";"):
        sizes = list(map(int, gear.split(",")))
        gears.append([[sizes.pop(0) if size == -1 else size for size in shape] for shape in shapes])
        assert not sizes
    assert 2 <= len(gears) <= 100
    return gears


class Context:
    __slots__ = ("ascend", "target")

    def __init__(self):
        self.target = ["cpu"]
        self.ascend = SimpleNamespace(device_id=0)


class Tensor:
    """A tensor on the host, or on the card that `device` names. It has no operators."""

    def __init__(self, *, shape, dtype, device=None):
        if not all(isinstance(size, int) for size in shape) or not isinstance(dtype, DataType):
            raise TypeError("shape must hold ints, and dtype must be a DataType")
        self.shape = list(shape)
        self.dtype = dtype
        self.device = device
        self._data = None
        self._host_buffer = None
        if device:
            self._data = np.empty(shape, dtype.name.lower())
            self._data.view(np.uint8)[...] = 0xFF  # New memory is not cleared. These bytes are NaN.
            self._host_buffer = np.empty_like(self._data)
            events.append(("allocate", tuple(shape)))

    def set_data_from_numpy(self, array):
        if list(array.shape) != self.shape or array.dtype != self.dtype.name.lower():
            raise RuntimeError("data size or type not equal")
        assert array.flags.c_contiguous
        self._data = array.copy()
        if self.device:
            events.append(("to_device", array.shape))

    def get_data_to_numpy(self):
        if not self.device:
            return self._data
        events.append(("to_host", self._data.shape))
        self._host_buffer[...] = self._data
        return self._host_buffer


class Model:
    cards = ()

    def build_from_file(self, path, model_type, context):
        assert isinstance(path, str) and model_type is ModelType.MINDIR
        assert context.target == ["ascend"]
        Model.cards += (context.ascend.device_id,)
        self._device = f"ascend:{context.ascend.device_id}"
        try:
            self._file = SimpleNamespace(**json.loads(Path(path).read_text()))
        except ValueError:
            raise RuntimeError("build_from_file failed") from None
        self._graph = ms.nn.GraphCell(ms.load(self._file.graph))
        self._graph.set_inputs(*map(_placeholder, self._tensors(self._file.shapes)))
        self._inputs = self._tensors(self._file.shapes)
        self._output_descriptions = None
        self._own_outputs = []

    def get_inputs(self):
        return self._inputs

    def get_outputs(self):
        """Return the shape and type of each output in the current gear."""
        if self._output_descriptions is None:
            ones = [np.ones(tensor.shape, tensor.dtype.name.lower()) for tensor in self._inputs]
            # Every index is valid if the masks are 1 and all other inputs are 0.
            arrays = [array if array.ndim == 2 else array * 0 for array in ones]
            self._output_descriptions = tuple(
                SimpleNamespace(shape=list(array.shape), dtype=_data_type(array))
                for array in self._run(arrays)
            )
        return self._output_descriptions

    def resize(self, inputs, dims):
        if inputs != self._inputs or dims not in self._file.gears:
            raise RuntimeError("resize failed")
        self._inputs = self._tensors(dims)
        self._output_descriptions = None

    def predict(self, inputs, outputs=None):
        """Without `outputs`, every result is copied to the host."""
        if _shapes_and_types(inputs) != _shapes_and_types(self._inputs):
            raise RuntimeError("predict failed: an input has the wrong size or type")
        for earlier in self._own_outputs:  # Their memory is used again.
            earlier._data[...] = 0
        self._record_copies("to_device", inputs)
        results = self._run([tensor._data for tensor in inputs])
        own_outputs = [Tensor(shape=array.shape, dtype=_data_type(array)) for array in results]
        if outputs is None:
            outputs = self._own_outputs = own_outputs
        if _shapes_and_types(outputs) != _shapes_and_types(own_outputs):
            raise RuntimeError("predict failed: an output has the wrong size or type")
        assert not set(inputs) & set(outputs), "the graph would overwrite its own input"
        for tensor, array in zip(outputs, results):
            tensor._data = array
        self._record_copies("to_host", outputs)
        return list(outputs)

    def _run(self, arrays):
        return [np.array(output.asnumpy()) for output in self._graph(*map(ms.Tensor, arrays))]

    def _record_copies(self, kind, tensors):
        assert all(tensor.device in (None, self._device) for tensor in tensors)
        events.extend((kind, tuple(tensor.shape)) for tensor in tensors if not tensor.device)

    def _tensors(self, shapes):
        types = map(DataType, self._file.types)
        return [Tensor(shape=shape, dtype=dtype) for shape, dtype in zip(shapes, types)]


def _data_type(array):
    return DataType[array.dtype.name.upper()]


def _shapes_and_types(tensors):
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


def _placeholder(tensor):
    """Return an input with which MindSpore compiles one graph for all gears."""
    dtype = getattr(ms, tensor.dtype.name.lower())
    if -1 not in tensor.shape:
        return ms.Tensor(np.zeros(tensor.shape), dtype)
    return ms.Tensor(shape=[None if size == -1 else size for size in tensor.shape], dtype=dtype)
