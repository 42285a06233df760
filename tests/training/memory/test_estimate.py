"""The estimate of a device's memory, and the advice for a run that does not fit."""

import logging
import math
import re
from types import SimpleNamespace

import pytest

from tests.helpers import tiny_config
from transformer import UserError, load_config
from transformer.distributed.group import ProcessGroup
from transformer.model.spec import ModelSpec
from transformer.runtime.backend import Backend
from transformer.runtime.chips import CHIPS
from transformer.runtime.rank_layout import RankLayout
from transformer.training.memory import capacity
from transformer.training.memory.capacity import Capacity
from transformer.training.memory.check import MemoryCheck
from transformer.training.memory.estimate import estimate_memory
from transformer.training.memory.validation_cache import validation_cache_bytes
from transformer.training.step.train_step import TrainStep

A2 = CHIPS["ascend910b"]
A2_BACKEND = Backend("bf16", attention="flash", loss_chunk=2048, uses_aclnn=True)
CARD = Capacity(64 << 30, 64 << 30)


def large_config(*overrides):
    """Return the config of a decoder with 6.6 billion weights."""
    settings = [
        "model={hidden_size: 4096, ffn_size: 16384, heads: 32}",
        "model={encoder_layers: 0, decoder_layers: 32}",
        "training={tokens_per_update: 8192, tokens_per_batch: 8192}",
        "tokenizer.vocab_size=32000",
        "data.row_length=256",
    ]
    return load_config("base.yaml", [*settings, *overrides])


def held_bytes(tensors):
    return sum(tensor.asnumpy().nbytes for tensor in tensors)


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["training.moving_average=0.9"],
        ["training.optimizer.name=muon"],
        ["training.optimizer.name=lion"],
        ["training.optimizer.name=lion_8bit"],
        ["training.optimizer.name=adafactor"],
        ["training.tokens_per_batch=64"],
    ],
)
def test_the_certain_part_is_what_a_training_step_holds(overrides):
    sizes = ["model={hidden_size: 256, ffn_size: 512}", "data.row_length=64"]
    config = tiny_config(*sizes, "training.tokens_per_update=128", *overrides)
    step = TrainStep(config, 128 // min(config.training.tokens_per_batch, 128), 1)
    held = held_bytes(step.cell.get_parameters())
    estimate = estimate_memory(config, CHIPS["cpu"], step.model.backend, 1)
    assert estimate.weights == held_bytes(step.model.named_weights().values())
    assert 0.98 * held < estimate.certain <= held


@pytest.mark.parametrize(
    ("overrides", "weights", "state"),
    [
        ([], 4 + 2, 8),
        (["training.recompute=true"], 4, 8),
        (["parallel.sharding=optimizer"], 4 / 8 + 2, 8 / 8),
        (["parallel.sharding=full"], 4 / 8, 8 / 8),
        (["parallel.tensor=4"], (4 + 2) / 4, 8 / 4),
        (["parallel={sharding: full, tensor: 2}", "training.moving_average=0.9"], 4 / 8, 12 / 8),
        (["parallel.sharding=full", "finetune={model: m, lora: {rank: 1}}"], 2 / 8, 0),
        (["parallel.sharding=optimizer", "finetune={model: m, lora: {rank: 1}}"], 2, 0),
    ],
)
def test_the_bytes_for_each_weight_on_eight_ranks(overrides, weights, state):
    config = large_config(*overrides)
    count = sum(map(math.prod, ModelSpec.from_config(config).weight_shapes().values()))
    estimate = estimate_memory(config, A2, A2_BACKEND, 8)
    assert estimate.weights / count == pytest.approx(weights, rel=0.01, abs=0.005)
    assert estimate.optimizer_state / count == pytest.approx(state, abs=0.01)


def follow_advice(message, overrides, ranks):
    """Return the estimate of the job that `message` advises."""
    more_ranks = re.search(r"on (\d+) ranks", message)
    settings = message.partition("--set ")[2].rstrip(".\n").split()
    config = large_config(*overrides, *settings)
    return estimate_memory(config, A2, A2_BACKEND, int(more_ranks[1]) if more_ranks else ranks)


@pytest.mark.parametrize(
    ("ranks", "advice"), [(8, "GB with --set parallel.sharding="), (1, "ranks that each have")]
)
def test_state_that_cannot_fit_is_an_error_with_settings_that_fit(ranks, advice):
    with pytest.raises(UserError, match=advice) as caught:
        MemoryCheck(large_config(), A2, A2_BACKEND, ranks, CARD).report()
    assert follow_advice(str(caught.value), [], ranks).total < CARD.memory


def test_activations_that_may_not_fit_are_only_a_warning(caplog):
    overrides = [
        "parallel.sharding=full",
        "training={tokens_per_update: 524288, tokens_per_batch: 65536}",
    ]
    MemoryCheck(large_config(*overrides), A2, A2_BACKEND, 8, CARD).report()
    assert "The memory may run out" in caplog.text and "tokens_per_batch=" in caplog.text
    assert follow_advice(caplog.text, overrides, 8).total < CARD.memory


def test_state_that_fits_with_swap_is_only_a_warning(caplog):
    with_swap = CARD._replace(with_swap=200 << 30)
    MemoryCheck(large_config(), CHIPS["cpu"], Backend(), 1, with_swap).report()
    assert "The memory may run out" in caplog.text


@pytest.mark.parametrize("card", [CARD, None])
def test_a_run_that_fits_gets_advice_only_after_a_failure(caplog, card):
    overrides = ["parallel.sharding=optimizer"]
    check = MemoryCheck(large_config(*overrides), A2, A2_BACKEND, 8, card)
    with caplog.at_level(logging.INFO, "transformer"):
        check.report()
    assert [record.levelname for record in caplog.records] == ["INFO"]
    assert re.search("GB for weights, .* GB for optimizer state, .* for activations", caplog.text)
    assert follow_advice(check.advice_after_failure(), overrides, 8).total < check.estimate.total


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/memory.limit_in_bytes")],
)
def test_cpu_ranks_share_the_limit_of_their_cgroup(monkeypatch, tmp_path, line, file):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "memory").mkdir()
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / file).write_text("6000\n")
    (tmp_path / "own").write_text(f"1:cpu:/\n{line}\n")
    monkeypatch.setattr(capacity, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(capacity, "_CGROUP_ROOT", tmp_path)
    assert capacity.rank_capacity(CHIPS["cpu"], None, ProcessGroup()).memory == 6000
    group = SimpleNamespace(gather=lambda own: [own, own, own, ("another machine", 5000, 0)])
    assert capacity.rank_capacity(CHIPS["cpu"], None, group).memory == 2000


@pytest.mark.parametrize(
    ("chip", "sharding", "size"),
    [("cpu", "full", 2048 * 32 * 2 * 4096 * 2), ("ascend910b", "full", 2**31)],
)
def test_the_cache_of_validation_is_small_on_split_cpu_ranks(chip, sharding, size):
    spec, layout = ModelSpec.from_config(large_config()), RankLayout(0, 2, 1, sharding)
    assert validation_cache_bytes(spec, CHIPS[chip], layout, 2) == size
