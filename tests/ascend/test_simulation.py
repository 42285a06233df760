"""Every Ascend graph compiles with the real operators. That shows types and shapes, not values."""

import functools
import json
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.helpers import environment
from transformer.runtime.chips import CHIPS

pytestmark = pytest.mark.slow

TARGETS = [
    pytest.param(chip.name, precision, marks=[pytest.mark.exhaustive] if rank else [])
    for chip in CHIPS.values()
    if chip.is_ascend and chip.can_train
    for rank, precision in enumerate(chip.precisions)  # the first is the chip's default
]
CELLS = ("one step", "loss scale", "accumulation")


@pytest.fixture(scope="module")
def graphs_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("simulation")

    @functools.cache
    def simulate(*target):
        done = subprocess.run(
            [sys.executable, "-m", "tests.ascend.simulate", *target],
            env=environment(MS_SIMULATION_LEVEL="0"),
            cwd=folder,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return lambda chip, *settings: simulate(first_alike(chip), *settings)


def first_alike(chip):
    """Graphs follow from what a chip can do, so chips that differ only in name have the same."""
    nameless = {name: replace(entry, name="", title="") for name, entry in CHIPS.items()}
    return next(name for name in CHIPS if nameless[name] == nameless[chip])


@pytest.mark.parametrize(("chip", "precision"), TARGETS)
def test_the_graphs_compile_with_the_operators_of_their_chip(graphs_of, chip, precision):
    graphs = graphs_of(chip, precision)
    assert len(graphs) == len(CELLS) + 6
    for cell in CELLS:
        for operator in ("NPUClearFloatStatusV2", "NPUGetFloatStatusV2"):
            assert (operator in graphs[cell]) == (chip == "ascend910")
    has_flash = chip != "ascend910" and precision != "fp32"
    assert ("FlashAttentionScoreGrad" in graphs["accumulation"]) == has_flash
    assert ("RmsNormGrad" in graphs["one step"]) == (chip != "ascend910")
    assert {"LayerNormGradExt", "DropoutExt"} <= graphs["accumulation"].keys()
    assert "RightShift" in graphs["loss scale"] and "RightShift" not in graphs["accumulation"]
    assert "AllReduce" in graphs["one step"]
    assert "AllReduce" not in graphs["accumulation"]  # it is in the branch of the update
    for portable in ("loss scale", "translation encoder", "translation step"):
        assert not {"FlashAttentionScore", "LayerNormExt", "DropoutExt"} & graphs[portable].keys()


@pytest.mark.parametrize(
    ("chip", "precision"), [target for target in TARGETS if "fp32" not in target.values]
)
def test_only_matmuls_and_what_lies_between_them_are_narrow(graphs_of, chip, precision):
    graphs = graphs_of(chip, precision)
    may_be_narrow = {"MatMul", "BatchMatMul", "BiasAdd", "BiasAddGrad", "ReLU", "ReluGrad", "Muls"}
    may_be_narrow |= {"FlashAttentionScoreGrad", "Cast", "Reshape", "Transpose", "Split", "Concat"}
    may_be_narrow |= {"TupleGetItem", "MakeTuple", "Depend"}
    for name, types in graphs.items():
        narrow = {operator for operator, found in types.items() if precision in found}
        assert narrow - may_be_narrow <= ({"Gather"} if name.endswith(" step") else set()), name
        assert types["MatMul"] == [precision]
        assert types["parameters"] == ["Float32"]  # weights, optimizer state and accumulators
    portable = graphs["loss scale"]
    for operator in ("Softmax", "LogSoftmax", "Rsqrt", "ReduceSum", "Add", "AllReduce"):
        assert portable[operator] == ["fp32"]
    assert graphs["accumulation"]["LayerNormExt"] == ["fp32"]


@pytest.mark.parametrize(
    "chip", [pytest.param("ascend910", marks=pytest.mark.exhaustive), "ascend910b"]
)
def test_the_pretrained_families_compile_with_dropout_that_replays(graphs_of, chip):
    graphs, is_910a = graphs_of(chip, "fp16", "families"), chip == "ascend910"
    assert graphs["t5"]["MatMul"] == (["fp16"] if is_910a else ["fp16", "fp32"])
    assert "FlashAttentionScore" not in graphs["t5"]
    assert ("FlashAttentionScoreGrad" in graphs["gpt2"]) != is_910a
    assert not any("DropoutExt" in graph for graph in graphs.values())
