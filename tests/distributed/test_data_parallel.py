"""The cells on two real ranks, in a user's own script."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import assert_same_weights, environment, free_port, random_pairs, tiny_config
from tests.reference import ReferenceTransformer
from transformer import TransformerNetworkWithLoss

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    msrun = [
        sys.executable,
        "-m",
        "mindspore.parallel.cluster.run",
        "--worker_num=2",
        "--local_worker_num=2",
    ]
    msrun += [
        "--master_addr=127.0.0.1",
        f"--master_port={free_port()}",
        "--join=True",
        "--tail_worker_log=2",
    ]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    script = Path(__file__).with_name("cells_on_ranks.py")
    done = subprocess.run(
        [*msrun, script, folder], cwd=folder, env=environment(PATH=path), timeout=600
    )
    assert done.returncode == 0, (folder / "worker_0.log").read_text()
    return [pickle.loads((folder / f"rank{rank}").read_bytes()) for rank in range(2)]


def test_under_model_train_both_ranks_end_where_pytorch_does_on_all_the_data(seen):
    model = TransformerNetworkWithLoss(tiny_config()).transformer
    reference = ReferenceTransformer(model.spec, model.export_weights())
    optimizer = torch.optim.SGD(reference.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        reference.loss(random_pairs(12), 0.1).backward()
        optimizer.step()
    expected = {name: one.detach().numpy() for name, one in reference.named_weights().items()}
    for on_first, on_second in zip(seen[0]["trained"], seen[1]["trained"]):
        assert_same_weights(on_first, on_second)
        assert_same_weights(on_first, expected, 1e-5)


def test_gradients_cross_once_an_update_and_never_on_a_micro_step(seen):
    for calls in (one["calls"] for one in seen):
        size = sum(weight.size for weight in calls[0]["weights"].values())
        assert [call["reduced"] for call in calls] == [[], [], [size, 5]] * 3
        floats_sent = [call["bytes"] / 4 for call in calls]
        assert min(floats_sent[2::3]) >= size
        assert max(floats_sent[0::3] + floats_sent[1::3]) < size / 40  # heartbeats are a few bytes


def test_an_overflow_on_one_rank_in_a_middle_micro_batch_skips_on_both(seen):
    first, second = (one["calls"] for one in seen)
    assert [step for step in range(9) if first[step]["overflow"]] == [5]
    assert [step for step in range(9) if second[step]["overflow"]] == [4, 5]
    for calls in (first, second):
        assert [call["scale"] for call in calls] == [64] * 5 + [32] * 4
        assert_same_weights(calls[7]["weights"], calls[2]["weights"])
        assert (
            calls[8]["weights"]["target_embedding"] != calls[7]["weights"]["target_embedding"]
        ).any()
    assert_same_weights(first[8]["weights"], second[8]["weights"])


def test_ranks_share_values_and_the_leaders_errors(seen):
    expected = {"gathered": ["", "鹰" * 3000], "led": "0", "error": "only rank 0 knows"}
    assert seen[0]["talk"] == seen[1]["talk"] == expected
