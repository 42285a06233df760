"""Tests of the training cells on two real ranks, run by the script `cells_on_ranks.py`."""

import pickle
from pathlib import Path

import pytest
import torch

from tests.helpers import assert_same_weights, random_pairs, run_on_ranks, tiny_config
from tests.reference import ReferenceTransformer
from transformer import TransformerNetworkWithLoss

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results_by_rank(tmp_path_factory):
    """Run the script with `msrun`, and return the results of each rank."""
    folder = tmp_path_factory.mktemp("ranks")
    run_on_ranks(2, Path(__file__).with_name("cells_on_ranks.py"), folder, cwd=folder)
    return [pickle.loads((folder / f"rank{rank}").read_bytes()) for rank in range(2)]


def test_ms_model_on_two_ranks_matches_pytorch_on_all_the_data(results_by_rank):
    model = TransformerNetworkWithLoss(tiny_config()).transformer
    reference = ReferenceTransformer(model.spec, model.export_weights())
    optimizer = torch.optim.SGD(reference.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        reference.loss(random_pairs(12), 0.1).backward()
        optimizer.step()
    expected = {name: weight.detach().numpy() for name, weight in reference.named_weights().items()}
    for on_first, on_second in zip(results_by_rank[0]["trained"], results_by_rank[1]["trained"]):
        assert_same_weights(on_first, on_second)
        assert_same_weights(on_first, expected, 1e-5)


def test_gradients_are_reduced_once_per_update_and_never_on_a_micro_step(results_by_rank):
    for calls in (results["calls"] for results in results_by_rank):
        size = sum(weight.size for weight in calls[0]["weights"].values())
        assert [call["reduced"] for call in calls] == [[], [], [size, 5]] * 3
        floats_sent = [call["bytes"] / 4 for call in calls]
        assert min(floats_sent[2::3]) >= size
        # On the other micro-steps, only a few bytes of heartbeats are sent.
        assert max(floats_sent[0::3] + floats_sent[1::3]) < size / 40


def test_an_overflow_on_one_rank_in_a_middle_micro_batch_skips_on_both(results_by_rank):
    first, second = (results["calls"] for results in results_by_rank)
    assert [step for step in range(9) if first[step]["overflow"]] == [5]
    assert [step for step in range(9) if second[step]["overflow"]] == [4, 5]
    for calls in (first, second):
        assert [call["scale"] for call in calls] == [64] * 5 + [32] * 4
        assert_same_weights(calls[7]["weights"], calls[2]["weights"])
        assert (
            calls[8]["weights"]["target_embedding"] != calls[7]["weights"]["target_embedding"]
        ).any()
    assert_same_weights(first[8]["weights"], second[8]["weights"])


def test_ranks_share_values_and_the_leaders_errors(results_by_rank):
    expected = {"gathered": ["", "鹰" * 3000], "leader_result": "0", "error": "only rank 0 knows"}
    assert results_by_rank[0]["exchanged"] == results_by_rank[1]["exchanged"] == expected
