"""Tests of `mindseq doctor`, with working kernels and with deliberately broken ones."""

import json

import pytest
import torch

from tests.helpers import mindseq
from tests.npu_emulator import run_on_emulator, unavailable_reason
from tests.reference import ReferenceTransformer, reference_optimizers
from transformer import TransformerNetworkWithLoss
from transformer.cli.main import main
from transformer.config.schema import RuntimeConfig
from transformer.doctor import model_checks, run_checks
from transformer.kernels import dropout, norm


def checks_by_name(printed):
    return {check["name"]: check for check in json.loads(printed)["checks"]}


def names_with_status(checks, status):
    return {name for name, check in checks.items() if check["status"] == status}


@pytest.fixture
def run_only(monkeypatch):
    """Return a function that limits the doctor to the named checks, to save compile time.

    The test on two ranks runs all the checks.
    """

    def run_only(*names, checks=run_checks._checks):
        monkeypatch.setattr(
            run_checks, "_checks", lambda *inputs: {name: checks(*inputs)[name] for name in names}
        )

    return run_only


def test_the_stored_losses_match_pytorch():
    config = model_checks.doctor_config("fp32", RuntimeConfig())
    model = TransformerNetworkWithLoss(config).transformer
    reference = ReferenceTransformer(model.spec, model.export_weights())
    optimizers = reference_optimizers(reference, config.training.optimizer)
    losses = []
    for count in range(1, len(model_checks.CPU_LOSSES) + 1):
        reference.zero_grad()
        losses.append(reference.loss(model_checks.PAIRS, 0.1))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = config.training.optimizer.learning_rate / count**0.5
            optimizer.step()
    assert [loss.item() for loss in losses] == pytest.approx(model_checks.CPU_LOSSES, abs=1e-4)


@pytest.mark.slow
def test_the_doctor_passes_on_two_cpu_ranks(tmp_path):
    process = mindseq("doctor", "--device", "cpu", "--ranks", 2, "--json", TMPDIR=str(tmp_path))
    assert process.returncode == 0, process.stdout + process.stderr
    assert names_with_status(checks_by_name(process.stdout), "skipped") == {
        "CANN's Python packages",
        "flash attention with dropout and grouped heads",
        "native dropout",
        "flash attention",
        "fused optimizer step",
        "early copy of batches",
        "weight-only int8 matmul",
        "W8A8 int8 matmul",
        "top-k",
        "collectives in sub-groups",
    }
    assert json.loads(process.stdout)["environment"]["ranks"] == 2


@pytest.mark.slow
def test_a_broken_kernel_fails_and_names_the_setting_that_avoids_it(monkeypatch, capsys, run_only):
    class WrongEpsilon(norm.FusedNorm):
        def __init__(self, width, epsilon):
            super().__init__(width, epsilon + 0.5)

    run_only("fused layer norm", "updates", "chunked loss")
    monkeypatch.setitem(norm._KERNELS, ("layer", "fused"), WrongEpsilon)
    assert main(["doctor", "--json"]) == 1
    checks = checks_by_name(capsys.readouterr().out)
    assert names_with_status(checks, "failed") == {"fused layer norm", "updates"}
    assert main(["doctor", *checks["fused layer norm"]["remedy"].split()]) == 0
    assert "passed  updates" in capsys.readouterr().out


@pytest.mark.slow
def test_the_doctor_detects_dropout_masks_that_are_not_numpys(monkeypatch, capsys, run_only):
    run_only("hashed dropout")
    odd_numbers = dropout._random_odd_numbers
    monkeypatch.setattr(dropout, "_random_odd_numbers", lambda *inputs: odd_numbers(*inputs) + 2)
    assert main(["doctor"]) == 1
    assert "differ from NumPy's" in capsys.readouterr().out


DOCTOR_WITH_UNSCALED_ATTENTION = """
from mindspore import ops

from transformer.cli.main import main
from transformer.doctor import run_checks
from transformer.kernels import attention


def unscaled(
    query, key, value, heads, drop_mask, attn_mask, keep_prob, scalar_value, input_layout,
    sparse_mode,
):
    return ops.flash_attention_score(
        query, key, value, heads, attn_mask=attn_mask, input_layout=input_layout
    )


attention.ascend_flash_attention = unscaled
checks = run_checks._checks
names = ("flash attention", "hashed dropout")
run_checks._checks = lambda *inputs: {name: checks(*inputs)[name] for name in names}
raise SystemExit(main(["doctor"]))
"""


@pytest.mark.exhaustive
@pytest.mark.skipif(bool(unavailable_reason()), reason=unavailable_reason() or "")
def test_the_doctor_detects_a_flash_attention_that_ignores_its_scale(tmp_path):
    (tmp_path / "script.py").write_text(DOCTOR_WITH_UNSCALED_ATTENTION)
    process = run_on_emulator("a2", "python", "script.py", cwd=tmp_path)
    assert process.returncode == 1, process.stderr
    assert "FAILED  flash attention: the relative error is" in process.stdout
    assert "To avoid this failure: --set runtime.attention=portable" in process.stdout
    assert "passed  hashed dropout" in process.stdout
