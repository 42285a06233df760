"""The emulator gives true values, refuses what it does not know, and logs what it is asked."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests.helpers import ROOT
from tests.npu_emulator import Log, read_log, run_on_emulator, unavailable_reason
from tests.npu_emulator.environment import on_ranks

pytestmark = pytest.mark.skipif(bool(unavailable_reason()), reason=unavailable_reason() or "")

GRAPHS = """
import json

import mindspore as ms
import numpy as np
from mindspore import mint, ops

from tests.npu_emulator import mark

ms.set_device("Ascend")
ms.set_context(mode=ms.GRAPH_MODE, jit_config={"jit_level": "O0"})


class Branch(ms.nn.Cell):
    def __init__(self):
        super().__init__()
        self.total = ms.Parameter(ms.Tensor(np.zeros(4, np.float32)), name="total")

    def construct(self, x, weight):
        sums = mint.sum(ops.cast(ops.MatMul(transpose_b=True)(x, weight), ms.float32), 1)
        if mint.sum(sums) > 0:
            ops.assign(self.total, self.total + sums)
        else:
            ops.assign(self.total, self.total * 0.5)
        return self.total * 1.0


@ms.jit(backend="ms_backend")
def double(x):
    return x + x


def error_of(function, dtype):
    try:
        function(ms.Tensor(np.ones(4, np.float32), dtype)).float().asnumpy()
    except RuntimeError as error:
        return str(error)


graph, totals = Branch(), []
x, weight = np.load("x.npy"), np.load("weight.npy")
for sign in (1, -1, 1):
    mark("call" if len(totals) == 2 else "earlier call")
    total = graph(ms.Tensor(sign * x), ms.Tensor(weight))
    mark("end")
    totals.append(total.asnumpy().tolist())
double(total)
mark("no branch")
double(total)
mark("end")
results = {
    "totals": totals,
    "refused": error_of(mint.sqrt, ms.bfloat16),
    "unknown": error_of(mint.acosh, ms.float32),
}
with open("results.json", "w") as file:
    json.dump(results, file)
"""
COLLECTIVES = """
import mindspore as ms
import numpy as np
from mindspore import communication, ops

ms.set_device("Ascend")
ms.set_context(mode=ms.GRAPH_MODE, jit_config={"jit_level": "O0"})
communication.init()
rank = communication.get_rank()


class Collectives(ms.nn.Cell):
    def construct(self, x):
        return (
            ops.AllReduce()(x),
            ops.AllReduce(ops.ReduceOp.MAX)(ops.cast(x, ms.int32)),
            ops.AllGather()(ops.cast(x, ms.float16)),
            ops.ReduceScatter()(x),
            ops.Broadcast(1)((x * 1.0,))[0],
        )


outputs = Collectives()(ms.Tensor(np.array([[1, 20], [10, 2]][rank], np.float32)))
np.save(f"rank{rank}.npy", np.concatenate([output.asnumpy() for output in outputs]))
"""
# This calls the C library as MindSpore would, which saves the time of importing MindSpore.
LARGE_AND_SMALL = """
import ctypes
import os
from ctypes import byref, c_int64, c_size_t, c_void_p

cann = ctypes.CDLL(None)
cann.aclCreateTensor.restype = cann.aclCreateIntArray.restype = c_void_p
FLOAT32, ND, TO_DEVICE, TO_HOST = 0, 2, 1, 2
ZERO, ONE = c_int64(0), c_int64(1)


def tensor(size, value):
    data, size_bytes = c_void_p(), c_size_t(4 * size)
    values, shape = (ctypes.c_float * size)(*[value] * size), (c_int64 * 1)(size)
    assert cann.aclrtMalloc(byref(data), size_bytes, 0) == 0
    assert cann.aclrtMemcpy(data, size_bytes, values, size_bytes, TO_DEVICE) == 0
    handle = cann.aclCreateTensor(shape, ONE, FLOAT32, None, ZERO, ND, shape, ONE, data)
    return c_void_p(handle), data


for size in (8, 2**20):
    (x, _), (total, data) = tensor(size, 2), tensor(1, 7)
    axes = c_void_p(cann.aclCreateIntArray(byref(ZERO), ONE))
    workspace, executor, result = c_size_t(), c_void_p(), ctypes.c_float()
    plan = cann.aclnnReduceSumGetWorkspaceSize
    assert plan(x, axes, True, FLOAT32, total, byref(workspace), byref(executor)) == 0
    assert cann.aclnnReduceSum(None, workspace, executor, None) == 0
    assert cann.aclrtMemcpy(byref(result), c_size_t(4), data, c_size_t(4), TO_HOST) == 0
    print(result.value)
paths = [entry.path for entry in os.scandir("/proc/self/fd")]
[memory] = [path for path in paths if "memfd:npu" in os.path.realpath(path)]
print(os.stat(memory).st_size >> 30, os.stat(memory).st_blocks * 512 >> 20)
"""
# Small whole numbers keep the products exact in float16.
X = np.random.RandomState(0).randint(1, 5, (4, 8)).astype(np.float16)
WEIGHT = np.random.RandomState(1).randint(1, 5, (5, 8)).astype(np.float16)


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    """The results and the log of `GRAPHS` on a 910A."""
    folder = tmp_path_factory.mktemp("graphs")
    (folder / "graphs.py").write_text(GRAPHS)
    np.save(folder / "x.npy", X)
    np.save(folder / "weight.npy", WEIGHT)
    done = run_on_emulator("910a", "python", "graphs.py", cwd=folder, log=folder / "log")
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "results.json").read_text()), read_log(folder / "log")


@pytest.mark.slow
def test_both_branches_of_a_graph_give_the_values_of_numpy(graphs):
    sums = (X.astype(np.float32) @ WEIGHT.T).sum(1)
    np.testing.assert_array_equal(graphs[0]["totals"], [sums, 0.5 * sums, 1.5 * sums])


@pytest.mark.slow
def test_a_dtype_that_the_chip_lacks_is_refused(graphs):
    assert "aclnnSqrt refuses this call on the 910a" in graphs[0]["refused"]
    assert "bfloat16" in graphs[0]["refused"]


@pytest.mark.slow
def test_an_unknown_operator_fails_with_its_name(graphs):
    assert "The operator aclnnAcosh is unknown" in graphs[0]["unknown"]


@pytest.mark.slow
def test_the_log_has_the_launches_and_waits_of_one_call(graphs):
    log = graphs[1].between("call", "end")
    assert log.histogram()["aclnnReduceSum"] == 2
    assert len(log.launches) == 10
    assert Log(log.legacy_launches).histogram() == {"TensorMove": 2, "Assign": 1}
    product = log.launches[0]
    assert [tensor["shape"] for tensor in product["inputs"][:2]] == [[4, 8], [8, 5]]
    assert Log([product]).bytes_moved == X.nbytes + WEIGHT.nbytes + 4 * 5 * 2
    # The branch waits for its condition, and MindSpore waits again at the end of such a graph.
    assert [copy["bytes"] for copy in log.copies if copy["direction"] == "device_to_host"] == [1]
    assert [wait["target"] for wait in log.waits] == ["stream", "device"]
    assert 0 < log.planned_bytes < 2**20


@pytest.mark.slow
def test_a_marker_follows_the_queued_launches_and_adds_no_wait(graphs):
    log = graphs[1].between("no branch", "end")
    assert log.histogram() == {"aclnnAdd": 1}
    assert log.waits == []


def test_an_unknown_function_of_the_runtime_ends_the_process_with_its_name():
    program = "import ctypes; ctypes.CDLL(None).aclrtMapMem()"
    command = [sys.executable, "-m", "tests.npu_emulator", "--chip", "a3", "python", "-c", program]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 70
    assert "The function aclrtMapMem is unknown" in done.stderr


@pytest.mark.parametrize(
    ("compute", "large_sum", "touched_megabytes"), [(True, 2**21, 4), (False, 0, 0)]
)
def test_no_compute_leaves_out_only_the_large_tensors(
    compute, large_sum, touched_megabytes, tmp_path
):
    log = tmp_path / "log"
    done = run_on_emulator("a2", "python", "-c", LARGE_AND_SMALL, compute=compute, log=log)
    assert done.returncode == 0, done.stderr
    assert list(map(float, done.stdout.split())) == [16, large_sum, 64, touched_megabytes]
    assert read_log(log).bytes_moved == 4 * (8 + 1 + 2**20 + 1)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_two_ranks_under_msrun_get_the_results_of_each_collective(tmp_path):
    (tmp_path / "collectives.py").write_text(COLLECTIVES)
    command = on_ranks(2, "collectives.py")
    done = run_on_emulator("a2", *command, cwd=tmp_path, log=tmp_path / "log")
    assert done.returncode == 0, done.stdout + done.stderr
    for rank in range(2):
        expected = [11, 22, 10, 20, 1, 20, 10, 2, [11, 22][rank], 10, 2]
        assert np.load(tmp_path / f"rank{rank}.npy").tolist() == expected
        names = {event["name"] for event in read_log(tmp_path / "log", rank).collectives}
        assert names == {"AllReduce", "AllGather", "ReduceScatter", "Broadcast"}
