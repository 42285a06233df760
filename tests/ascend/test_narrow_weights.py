"""Inference with int8, fp16 and bf16 weights over the NPU emulator agrees with the CPU.

The tests of the model families run this module as a program.
"""

import json
import sys

import numpy as np
import pytest

from tests.decoding.paged_cases import score_by_steps
from tests.helpers import ROOT, write_lines
from tests.kernels.cases import sentences, variant
from tests.model.test_narrow_transformer import dequantized
from tests.npu_emulator import read_log, run_on_emulator, unavailable_reason
from tests.npu_emulator.log import tensors_in
from transformer.decoding.engines.cpu_engine import CpuEngine
from transformer.decoding.engines.model_engine import ModelEngine
from transformer.doctor.int8_checks import check_int8_matmul
from transformer.model.narrow_transformer import NarrowTransformer
from transformer.model.saved_model import open_model
from transformer.runtime import device
from transformer.runtime.backend import decoding_backend

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(unavailable_reason()), reason=unavailable_reason() or ""),
]

FIXTURE = ROOT / "tests/fixtures/format_1"
WEIGHT_ONLY = "aclnnWeightQuantBatchMatmulV2"
W8A8 = "aclnnQuantMatmulV4"
INT8_OPERATORS = {
    "910a": set(),
    "310p": {WEIGHT_ONLY},
    "a2": {WEIGHT_ONLY, W8A8},
    "a3": {WEIGHT_ONLY, W8A8},
}
PAIRS = (sentences(4), sentences(4)[::-1])


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def run(chip, *command, cwd):
    process = run_on_emulator(chip, *command, cwd=cwd, log=cwd / "calls")
    assert process.returncode == 0, process.stdout + process.stderr
    return read_log(cwd / "calls")


def operators_that_read(log, shapes):
    """Return the names of the operators that read a tensor with one of `shapes`."""
    return {
        launch["name"]
        for launch in log.launches
        if any(tuple(tensor["shape"]) in shapes for tensor in tensors_in(launch["inputs"]))
    }


@pytest.mark.parametrize("chip", ["a2", *map(exhaustive, ("a3", "310p", "910a"))])
def test_translating_in_int8_agrees_with_the_cpu(chip, tmp_path):
    expected = json.loads((FIXTURE / "expected.json").read_bytes())
    sources = write_lines(tmp_path / "sources.txt", expected["sources"])
    flags = ["--model", FIXTURE / "run", "--tag", "<zh>", "--input", sources, "--output", "out.txt"]
    log = run(chip, "mindseq", "translate", "--precision", "int8", *flags, cwd=tmp_path)
    assert (tmp_path / "out.txt").read_text("utf-8").splitlines() == expected["translations"]
    assert set(log.histogram()) & {WEIGHT_ONLY, W8A8} == INT8_OPERATORS[chip]
    int8_shapes = {
        tuple(tensor["shape"])
        for tensor in tensors_in([launch["inputs"] for launch in log.launches])
        if tensor["dtype"] == "int8"
    }
    weight_shapes = open_model(FIXTURE / "run").card.spec.weight_shapes()
    rows, columns = weight_shapes["decoder.layers.0.self_attention.qkv.weight"]
    assert int8_shapes & {(rows, columns), (columns, rows)}


def family_model(family):
    """Return a model with one layer in each stack. T5's activations are too large for fp16."""
    spec, weights = variant(family, vocab_size=70_001 if family == "gpt" else 131)
    depths = {"encoder_layers": int(spec.has_encoder), "decoder_layers": 1}
    spec = spec.model_copy(update={**depths, "wide_outputs": family == "t5"})
    weights = {name: weights[name] for name in spec.weight_shapes()}
    if family == "t5":
        for name in weights:
            if name.endswith(("up.weight", "gate.weight")):
                weights[name] *= 300
    return spec, weights


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("chip", "precision", "family"),
    [
        ("a2", "int8", "t5"),
        ("a2", "int8", "bart"),
        ("a3", "int8", "rotary"),
        ("a2", "bf16", "bart"),
        ("a2", "fp16", "t5"),
        ("310p", "int8", "t5"),
        ("310p", "int8", "gpt"),
        ("910a", "int8", "t5"),
        ("910a", "fp16", "bart"),
    ],
)
def test_a_family_scores_as_on_the_cpu_and_casts_no_weight(chip, precision, family, tmp_path):
    log = run(chip, "python", "-m", __name__, precision, family, cwd=tmp_path)
    spec, weights = family_model(family)
    reference = dequantized(spec, weights) if precision == "int8" else weights
    expected = CpuEngine(spec, reference, 2).score(*PAIRS)
    is_fp16 = precision == "fp16" or chip in ("310p", "910a")
    for actual in np.load(tmp_path / "scores.npy"):
        assert actual == pytest.approx(expected, rel=2e-3 if is_fp16 else 2e-2)

    shapes = {info.shape for info in spec.weight_table().values() if info.is_matmul_weight}
    shapes |= {(spec.vocab_size + -spec.vocab_size % 16, spec.hidden_size), (spec.ffn_size,)}
    conversions = operators_that_read(log, shapes) & {"aclnnCast", "aclnnCat"}
    # Only the portable int8 matmul converts its weights in each call.
    assert conversions == ({"aclnnCast"} if (chip, precision) == ("910a", "int8") else set())


if __name__ == "__main__":
    chip = device.start_device("ascend")
    precision, family = sys.argv[1:]
    for quantization in chip.int8_matmuls:
        check_int8_matmul(quantization)  # This raises if a kernel differs from the portable one.
    spec, weights = family_model(family)
    backend = decoding_backend(spec, precision)
    engine = ModelEngine(NarrowTransformer(spec, backend, weights=weights), 2)
    np.save("scores.npy", [engine.score(*PAIRS), score_by_steps(engine, *PAIRS)])
