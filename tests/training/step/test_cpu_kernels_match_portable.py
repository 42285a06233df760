"""Compare whole updates on the fused CPU operators with updates on the portable operators."""

import numpy as np
import pytest

from tests.helpers import (
    assert_same_weights,
    lay_out,
    packed_rows,
    random_pairs,
    tensors,
    tiny_config,
)
from tests.kernels.cases import VARIANTS
from transformer.runtime import cpu_library
from transformer.runtime.backend import training_backend
from transformer.training.step.train_step import TrainStep
from transformer.utils.errors import UserError

DROPOUT = "model={dropout: 0.1, attention_dropout: 0.2, ffn_dropout: 0.1}"


def train(kernels, settings):
    """Run four updates. Return their losses and gradient norms, and the final weights."""
    config = tiny_config(f"runtime.cpu_kernels={kernels}", DROPOUT, *settings)
    train_step = TrainStep(config, 1, 10)
    reports = []
    assert train_step.model.backend.is_fused == (kernels == "fused")
    for seed in range(4):
        pairs = random_pairs(6, seed)
        train_step.update([tensors(lay_out(pairs, packed_rows(pairs), (4, 16)))])
        reports.append(train_step.cell.report()[:2])
    return np.array(reports), train_step.model.export_weights()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        ("t5", "muon"),
        ("bart", "adamw"),
        pytest.param("rotary", "muon", marks=pytest.mark.exhaustive),
        pytest.param("qwen", "adamw", marks=pytest.mark.exhaustive),
    ],
)
def test_fused_matches_portable_and_a_seeded_run_repeats(name, optimizer, three_threads):
    settings = [
        *(f"model.{key}={value}" for key, value in VARIANTS[name].items()),
        f"training.optimizer={{name: {optimizer}, epsilon: 1e-3}}",
        "training.schedule.warmup=1",
    ]
    if name == "rotary":
        settings.append("training={r_drop: 3, z_loss: 0.01}")
    fused, portable = train("fused", settings), train("portable", settings)
    if name == "t5":
        again = train("fused", settings)
        np.testing.assert_array_equal(fused[0], again[0])
        assert_same_weights(fused[1], again[1])
    np.testing.assert_allclose(fused[0], portable[0], 1e-4)
    assert_same_weights(fused[1], portable[1], 2e-5)


@pytest.mark.slow
def test_training_with_bf16_products_is_close_to_fp32():
    if not cpu_library.library().has_bf16:
        pytest.skip("this processor has no products in bf16")
    exact, rounded = (
        train("fused", [f"runtime.cpu_products={precision}"])[0] for precision in ("fp32", "bf16")
    )
    np.testing.assert_allclose(rounded, exact, 1e-2)
    assert not np.allclose(rounded, exact, 1e-5)


def test_the_fused_cpu_kernels_are_refused_in_fp16():
    with pytest.raises(UserError, match="only in fp32 on a CPU"):
        training_backend(tiny_config("runtime.cpu_kernels=fused", "training.precision=fp16"))
