"""Tests of `mindseq doctor`, with working kernels and with deliberately broken ones."""

import json

import pytest
import torch

from tests.ascend import standins
from tests.ascend.standins import pretend_to_be
from tests.helpers import mindseq
from tests.reference import ReferenceTransformer, reference_optimizers
from transformer import TransformerNetworkWithLoss
from transformer.cli.main import main
from transformer.config.schema import RuntimeConfig
from transformer.doctor import model_checks, run_checks
from transformer.kernels import attention, norm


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
        "flash attention",
        "fused optimizer step",
        "early copy of batches",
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
def test_the_doctor_detects_a_flash_attention_that_ignores_its_scale(capsys, run_only):
    def unscaled(query, key, value, heads, attn_mask, scalar_value, input_layout, sparse_mode):
        return standins.flash_attention_score(
            query, key, value, heads, attn_mask, 1.0, input_layout
        )

    with pretend_to_be("ascend910b") as patch:
        run_only(
            "flash attention",
            "fused layer norm",
            "fused RMS norm",
            "early copy of batches",
            "export and decoding",
        )
        assert main(["doctor", "--precision", "fp16", "--json"]) == 0
        assert len(names_with_status(checks_by_name(capsys.readouterr().out), "passed")) == 5
        run_only("flash attention")
        patch.setattr(attention, "ascend_flash_attention", unscaled)
        assert main(["doctor", "--precision", "fp16", "--json"]) == 1
    checks = checks_by_name(capsys.readouterr().out)
    assert names_with_status(checks, "failed") == {"flash attention"}
    assert checks["flash attention"]["remedy"] == "--set runtime.attention=portable"


@pytest.mark.exhaustive
def test_the_doctor_passes_on_a_simulated_910a(capsys, run_only):
    run_only("dropout", "overflow", "overflow with accumulation")
    with pretend_to_be("ascend910"):
        status = main(["doctor", "--json"])
    checks = checks_by_name(capsys.readouterr().out)
    assert (status, names_with_status(checks, "failed")) == (0, set()), checks
    assert "float status" in checks["overflow"]["detail"]
