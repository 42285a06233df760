"""The stacks of gradients give each weight its own norm, over the NPU emulator."""

import mindspore as ms
import numpy as np
import pytest

from tests.npu_emulator import run_on_emulator, unavailable_reason
from transformer.runtime.device import start_device
from transformer.runtime.jit import jit
from transformer.training.step.gradient_buffers import StackedGradients

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(unavailable_reason()), reason=unavailable_reason() or ""),
]

# A user's network may have scalar weights, such as a learned temperature.
GRADIENTS = [-3.0, [[1.0, 2.0], [0.0, -2.0]], [3.0, 4.0], 0.5, [[1.0, 1.0], [1.0, 1.0]]]


def test_scalars_vectors_and_matrices_get_their_squared_norms(tmp_path):
    program = ("python", "-m", "tests.ascend.test_stacked_gradients")
    done = run_on_emulator("a2", *program, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-4000:]
    np.testing.assert_allclose(np.load(tmp_path / "squares.npy"), [9, 9, 25, 0.25, 4], 1e-6)


if __name__ == "__main__":
    start_device("ascend")
    tensors = [ms.Tensor(np.array(values, np.float32)) for values in GRADIENTS]
    stacks = StackedGradients(tensors, bucket_megabytes=1)

    @jit
    def squared_norms(*gradients):
        return stacks.squared_norms(stacks.pack(gradients))

    np.save("squares.npy", squared_norms(*tensors).asnumpy())
