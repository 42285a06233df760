"""A split model trains on two emulated cards, and sends what docs/parallel.md says."""

from collections import Counter

import pytest

from tests.ascend import test_training as training
from tests.ascend.updates import ROWS
from tests.npu_emulator import read_log

pytestmark = training.pytestmark

LAYOUTS = {
    "full": "parallel.sharding=full",
    "tensor": "parallel.tensor=2",
    "optimizer": "parallel.sharding=optimizer",
}
RANKS = 2
# These describe the tiny model, which has one layer in each stack and one token table.
WIDTH, FFN_SIZE, PADDED_VOCABULARY, ROW_LENGTH = 32, 48, 44, 16
ATTENTION_BLOCKS, FEED_FORWARD_BLOCKS, STACKS = 3, 2, 2
MATRICES = 4 + 7
MATRIX_VALUES = ATTENTION_BLOCKS * 4 * WIDTH**2 + FEED_FORWARD_BLOCKS * 2 * WIDTH * FFN_SIZE
TABLE_VALUES = PADDED_VOCABULARY * WIDTH


def formula(layout, micro_batches, weight_tensors, replicated_sizes):
    """Return the rows of the table in docs/parallel.md, as (collective, type, calls, bytes)."""
    rows = [("AllReduce", "float32", 1, 4 * (5 + weight_tensors))]
    if layout == "tensor":
        tokens = ROWS // micro_batches * ROW_LENGTH
        blocks = ATTENTION_BLOCKS + FEED_FORWARD_BLOCKS
        in_micro_batch = [
            ("AllReduce", "bfloat16", 2 * blocks, 2 * blocks * 2 * tokens * WIDTH),
            ("AllReduce", "float32", STACKS + 1, 2 * STACKS * 4 * tokens * WIDTH),
            ("AllGather", "float32", 1, 16 * RANKS * tokens),
        ]
        return rows + in_micro_batch * micro_batches
    passes, repeats = (2, micro_batches) if layout == "full" else (1, 1)
    sharded = [
        ("AllGather", "bfloat16", passes * MATRICES, passes * 2 * MATRIX_VALUES),
        ("AllGather", "bfloat16", 1, 2 * TABLE_VALUES),
        ("ReduceScatter", "float32", MATRICES + 1, 4 * (MATRIX_VALUES + TABLE_VALUES)),
    ]
    buckets = len(set(replicated_sizes))  # A bucket holds gradients of one shape.
    return [*rows, *sharded * repeats, ("AllReduce", "float32", buckets, 4 * sum(replicated_sizes))]


def totals(rows):
    counts = Counter()
    for name, dtype, calls, size in rows:
        counts[name, dtype, "calls"] += calls
        counts[name, dtype, "bytes"] += size
    return counts


def assert_follows_the_formula(update, result, layout, micro_batches):
    names = result["norms"][0]
    replicated_sizes = [
        len(result["state"][f"model/{name}"]) for name in names if "norm" in name or "bias" in name
    ]
    sent = [(event["name"], event["dtype"], 1, event["bytes"]) for event in update.collectives]
    assert totals(sent) == totals(formula(layout, micro_batches, len(names), replicated_sizes))


def run_layouts(chip, folder, precision, micro_batches):
    """Return each rank's results in all layouts, after comparing them with one CPU's."""
    case = {"precision": precision, "micro_batches": micro_batches}
    cases = [
        {**case, "name": layout, "overrides": [setting]} for layout, setting in LAYOUTS.items()
    ]
    results_by_rank = training.run_cases(chip, cases, folder, ranks=RANKS)
    for results in results_by_rank:
        for result in results:
            training.assert_matches_cpu(result, precision)
    return results_by_rank


@pytest.mark.parametrize("micro_batches", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_each_layout_matches_the_cpu_and_sends_what_the_formula_says(micro_batches, tmp_path):
    for rank, results in enumerate(run_layouts("a2", tmp_path, "bf16", micro_batches)):
        log = read_log(tmp_path / "log", rank=rank)
        for layout, result in zip(LAYOUTS, results):
            update = log.between(*training.markers(layout))
            assert_follows_the_formula(update, result, layout, micro_batches)
            training.assert_only_fast_launches(update)


@pytest.mark.exhaustive
def test_a_post_norm_model_counts_its_residual_gradient_once(tmp_path):
    """Here one tensor goes both to the residual connection and, with no norm, to a split block."""
    overrides = ("model.norm_position=post",)
    case = {"precision": "bf16", "micro_batches": 1, "overrides": [*overrides, LAYOUTS["tensor"]]}
    for (result,) in training.run_cases("a2", [case], tmp_path, ranks=RANKS):
        training.assert_matches_cpu(result, "bf16", overrides)
