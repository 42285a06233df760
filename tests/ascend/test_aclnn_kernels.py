"""The aclnn kernels of the loss, the norms and the activations agree with the portable ones.

Each test runs this module as a program over the emulator, and computes the expected values here.
"""

import sys

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn

from tests.npu_emulator import read_log, run_on_emulator, unavailable_reason
from transformer.kernels.activation import AscendActivation, PortableActivation
from transformer.kernels.losses import Objective, loss_kernel
from transformer.kernels.norm import Norm
from transformer.runtime import device
from transformer.runtime.backend import Backend
from transformer.runtime.jit import jit

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(unavailable_reason()), reason=str(unavailable_reason())),
]

TOLERANCES = {"fp32": 1e-5, "fp16": 2e-3, "bf16": 2e-2}
# Each case has a kind, a precision and a setting.
CASES = {
    "a2": [
        ("loss", "bf16", Objective(43, 0.1, logit_scale=0.5, z_loss=0.05)),
        ("loss", "fp32", Objective(43, 0.1, logit_scale=3, soft_cap=5, z_loss=0.01, r_drop=4)),
    ],
    "910a": [
        ("loss", "fp16", Objective(43, 0.1, z_loss=0.05)),
        ("unlikely tokens", "fp16", Objective(43)),
        *[("norm", "fp32", kind) for kind in ("layer", "rms")],
        *[("activation", "fp32", kind) for kind in ("gelu", "gelu_tanh", "silu", "sigmoid")],
    ],
}


class OutputAndGradients(nn.Cell):
    """Returns a kernel's output and its gradients, for the given gradient of the output."""

    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel
        self.gradients = ms.ops.GradOperation(get_all=True, sens_param=True)

    @jit
    def construct(self, *inputs):
        return (self.kernel(*inputs[:-1]),) + self.gradients(self.kernel)(*inputs)


def run_case(kind, precision, setting, uses_aclnn):
    rng = np.random.RandomState(0)
    if kind == "activation":
        kernel = (AscendActivation if uses_aclnn else PortableActivation)(setting)
        inputs = list(rng.randn(2, 6, 16))
    elif kind == "norm":
        kernel = Norm(16, setting, 1e-2, "portable", uses_aclnn=uses_aclnn).kernel
        weights = rng.randn(2 if setting == "layer" else 1, 16)
        inputs = [rng.randn(6, 16) + 0.5, *weights, rng.randn(6, 16)]
    else:
        backend = Backend(precision, loss_chunk=16, vocabulary_multiple=16, uses_aclnn=True)
        kernel = loss_kernel(setting, backend if uses_aclnn else Backend())
        states, table = rng.randn(42 if setting.r_drop else 21, 12), rng.randn(43, 12) / 2
        loss_scale = 3.0
        if kind == "unlikely tokens":  # The last 3 tokens get probabilities too small for fp16.
            states[:, 0], table[:, 0], table[40:] = 4, 0, 0
            table[40:, 0] = -3.5
            loss_scale = 4096.0
        labels = rng.randint(40, size=(21, 1)).astype(np.int32)
        inputs = [states, table, labels, rng.rand(21, 1) * (labels > 5) / 2, np.array(loss_scale)]
    tensors = [Tensor(x if x.dtype == np.int32 else x.astype(np.float32)) for x in inputs]
    if uses_aclnn:
        outputs = OutputAndGradients(kernel)(*tensors)
    else:
        gradients = ms.ops.GradOperation(get_all=True, sens_param=True)(kernel)(*tensors)
        outputs = (kernel(*tensors[:-1]), *gradients)
    arrays = [output.asnumpy() for output in outputs]
    if kind == "unlikely tokens":
        return [arrays[2][40:, 0]]
    return arrays[:3] if kind == "loss" else arrays


@pytest.mark.parametrize("chip", CASES)
def test_values_and_gradients_match_without_legacy_operators(chip, tmp_path):
    program = ("python", "-m", "tests.ascend.test_aclnn_kernels", chip)
    done = run_on_emulator(chip, *program, cwd=tmp_path, log=tmp_path / "log")
    assert done.returncode == 0, done.stderr[-4000:]
    for index, case in enumerate(CASES[chip]):
        tolerance = 2e-2 if case[0] == "unlikely tokens" else TOLERANCES[case[1]]
        results = np.load(tmp_path / f"{index}.npz").values()
        for actual, expected in zip(results, run_case(*case, uses_aclnn=False)):
            assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected), case
    log = read_log(tmp_path / "log")
    assert [launch["name"] for launch in log.legacy_launches + log.ai_cpu_launches] == []


if __name__ == "__main__":
    device.start_device("ascend")
    for index, case in enumerate(CASES[sys.argv[1]]):
        np.savez(f"{index}.npz", *run_case(*case, uses_aclnn=True))
