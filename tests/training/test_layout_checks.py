"""A layout that cannot work is refused before any rank starts."""

import json
from unittest.mock import Mock

import pytest

from tests.helpers import ROOT, set_flags, tiny_config
from transformer.cli.commands import launch
from transformer.cli.main import main
from transformer.convert.open_model import open_any_model
from transformer.training.layout_checks import warn_of_idle_sharding
from transformer.utils import hub

STORED_MODEL = ROOT / "tests/fixtures/format_1/run/model"
SECOND_MACHINE = ["--nodes=2", "--node-rank=1", "--master-addr=127.0.0.1"]


@pytest.fixture
def run_job(monkeypatch):
    """Replace the function that starts the ranks."""
    monkeypatch.setattr(launch, "run_job", Mock(return_value=(0, "")))
    return launch.run_job


@pytest.fixture
def run_launch(run_job, tmp_path):
    def run(flags, *settings):
        folder = f"--run-dir={tmp_path / 'run'}"
        return main(["launch", "--device=cpu", folder, *flags, *set_flags(settings)])

    return run


@pytest.mark.parametrize(
    ("flags", "settings", "message"),
    [
        (["--ranks=3"], ["parallel.tensor=2"], "does not divide the 3 rank(s)"),
        (["--ranks=3", *SECOND_MACHINE], ["parallel.tensor=4"], "does not divide the 6 rank(s)"),
        (["--ranks=3"], ["parallel.tensor=3"], "4 attention heads. Choose from 1, 2, 4."),
        (["--ranks=4"], ["parallel.tensor=4", "model.kv_heads=2"], "2 key and value heads"),
    ],
)
def test_launch_starts_no_rank_for_a_bad_layout(
    run_launch, run_job, capsys, tmp_path, flags, settings, message
):
    assert run_launch(flags, *settings) == 2
    assert message in capsys.readouterr().err
    assert not run_job.called and not (tmp_path / "run").exists()


def test_the_ranks_of_all_machines_count(run_launch):
    assert run_launch(["--ranks=1", *SECOND_MACHINE], "parallel.tensor=2") == 0


@pytest.mark.parametrize("machine", [[], SECOND_MACHINE])
def test_the_heads_come_from_the_starting_model(run_launch, run_job, capsys, machine):
    heads = open_any_model(STORED_MODEL).card.spec.heads
    flags = ["--ranks=7", *machine]
    assert run_launch(flags, "parallel.tensor=7", f"finetune.model={STORED_MODEL}") == 2
    assert f"the model's {heads} attention heads" in capsys.readouterr().err
    assert not run_job.called


def test_another_machine_does_not_need_the_starting_model(run_launch, tmp_path):
    settings = ["parallel.tensor=6", f"finetune.model={tmp_path / 'absent'}"]
    assert run_launch(["--ranks=3", *SECOND_MACHINE], *settings) == 0


def test_the_heads_of_a_hub_model_need_no_weights(run_launch, monkeypatch, tmp_path, capsys):
    config = {"model_type": "gpt2", "n_embd": 48, "n_head": 6, "n_layer": 1, "vocab_size": 50}
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(hub, "download", Mock(return_value=tmp_path))
    assert run_launch(["--ranks=3"], "parallel.tensor=3", "finetune.model=some/model") == 0
    assert run_launch(["--ranks=4"], "parallel.tensor=4", "finetune.model=some/model") == 2
    assert "the model's 6 attention heads" in capsys.readouterr().err
    assert {call.args[1] for call in hub.download.call_args_list} == {hub.SETTINGS}


def test_train_refuses_tensor_ranks_that_it_does_not_have(tmp_path, capsys):
    assert main(["train", f"--run-dir={tmp_path / 'run'}", "--set", "parallel.tensor=2"]) == 2
    assert "Start a multiple of 2 ranks with `mindseq launch`" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("ranks", "tensor", "warns"), [(1, 1, True), (2, 2, True), (2, 1, False)])
def test_sharding_says_when_it_has_no_effect(caplog, ranks, tensor, warns):
    warn_of_idle_sharding(tiny_config(f"parallel={{sharding: full, tensor: {tensor}}}"), ranks)
    assert ("parallel.sharding has no effect" in caplog.text) == warns
