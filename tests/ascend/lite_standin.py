"""`converter_lite` and `mindspore_lite` as their manuals describe them, running on the CPU."""

import configparser
import enum
import json
import shlex
from pathlib import Path
from types import SimpleNamespace

import mindspore as ms
import numpy as np
from mindspore.train import mind_ir_pb2

_DTYPES = {1: np.float32, 6: np.int32, 10: np.float16}
_MODES = {"enforce_fp16", "enforce_fp32", "preferred_fp32", "enforce_origin", "preferred_optimal"}


class ModelType(enum.Enum):
    MINDIR = 0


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
    shapes = dict(entry.split(":") for entry in options["input_shape"].split(";"))
    inputs = mind_ir_pb2.ModelProto.FromString(Path(flags["modelFile"]).read_bytes()).graph.input
    assert list(shapes) == [port.name for port in inputs]
    shapes = [list(map(int, shape.split(","))) for shape in shapes.values()]
    assert list(map(len, shapes)) == [len(port.tensor[0].dims) for port in inputs]
    gears = []
    for gear in options["ge.dynamicDims"].split(";"):
        sizes = list(map(int, gear.split(",")))
        gears.append([[sizes.pop(0) if size == -1 else size for size in shape] for shape in shapes])
        assert not sizes
    assert 2 <= len(gears) <= 100
    types = [port.tensor[0].data_type for port in inputs]
    converted = {"graph": flags["modelFile"], "shapes": shapes, "gears": gears, "types": types}
    Path(flags["outputFile"] + ".mindir").write_text(json.dumps(converted))


class Context:
    __slots__ = ("ascend", "target")

    def __init__(self):
        self.target, self.ascend = ["cpu"], SimpleNamespace(device_id=0)


class _Tensor:
    def __init__(self, shape, dtype, data=None):
        self.shape, self._dtype, self._data = shape, dtype, data

    def set_data_from_numpy(self, array):
        if list(array.shape) != self.shape or array.dtype != self._dtype:
            raise RuntimeError("data size or type not equal")
        assert array.flags.c_contiguous
        self._data = array.copy()

    def get_data_to_numpy(self):
        return self._data


class Model:
    cards = ()

    def build_from_file(self, path, model_type, context):
        assert isinstance(path, str) and model_type is ModelType.MINDIR
        assert context.target == ["ascend"]
        Model.cards += (context.ascend.device_id,)
        try:
            self._file = SimpleNamespace(**json.loads(Path(path).read_text()))
        except ValueError:
            raise RuntimeError("build_from_file failed") from None
        self._graph = ms.nn.GraphCell(ms.load(self._file.graph))
        self._inputs, self._outputs = self._tensors(self._file.shapes), []

    def get_inputs(self):
        return self._inputs

    def resize(self, inputs, dims):
        if inputs != self._inputs or dims not in self._file.gears:
            raise RuntimeError("resize failed")
        self._inputs = self._tensors(dims)

    def predict(self, inputs):
        for earlier in self._outputs:  # their memory is used again
            earlier[...] = 0
        outputs = self._graph(*(ms.Tensor(tensor.get_data_to_numpy()) for tensor in inputs))
        self._outputs = [np.array(output.asnumpy()) for output in outputs]
        return [_Tensor(list(array.shape), array.dtype, array) for array in self._outputs]

    def _tensors(self, shapes):
        return [_Tensor(shape, _DTYPES[kind]) for shape, kind in zip(shapes, self._file.types)]
