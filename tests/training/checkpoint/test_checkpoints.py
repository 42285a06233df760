import errno
import logging
import os
import shutil
import tracemalloc

import numpy as np
import pytest

from tests.conftest import LEARNING_RUN
from tests.helpers import snapshot
from transformer import UserError, load_config, train
from transformer.cli.main import main
from transformer.model.saved_model import open_model
from transformer.training.checkpoint.folder import Checkpoint, CheckpointFolder
from transformer.training.run_folder import RunFolder
from transformer.utils.errors import RunError
from transformer.utils.tensor_files import LazyTensors


def checkpoint(update):
    return Checkpoint({"model": {"table": np.full(999, update, np.float32)}}, {"update": update})


@pytest.fixture
def folder(tmp_path):
    folder = CheckpointFolder(tmp_path, tmp_path / "progress.json")
    for update in (1, 2, 3):
        folder.save(update, checkpoint(update))
    return folder


@pytest.mark.parametrize(
    "damage",
    [
        lambda saved: b"",
        lambda saved: saved[:-100],
        lambda saved: saved[:-1] + b"\x01",
        lambda saved: saved.replace(b'update\\": 3', b'update\\": 4'),
    ],
    ids=["empty", "cut", "a weight", "the state"],
)
def test_a_damaged_newest_checkpoint_is_reported_and_passed_over(folder, damage, caplog):
    folder.path(3).write_bytes(damage(folder.path(3).read_bytes()))
    with caplog.at_level(logging.WARNING):
        assert folder.load_newest().state == {"update": 2}
    assert f"{folder.path(3)} is damaged" in caplog.text


def test_when_all_are_damaged_the_run_does_not_start_over(folder):
    for update in folder.updates():
        folder.path(update).write_bytes(b"junk")
    with pytest.raises(UserError, match="every checkpoint"):
        folder.load_newest()


def test_a_later_format_is_refused_and_not_taken_for_damage(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("transformer.training.checkpoint.folder.FORMAT_VERSION", 99)
        folder.save(4, checkpoint(4))
    with pytest.raises(UserError, match="Upgrade"):
        folder.load_newest()


def test_an_amendment_replaces_the_state_of_its_own_checkpoint_only(folder):
    before = folder.path(3).read_bytes()
    folder.amend(3, {"update": 3, "validated": True})
    assert folder.path(3).read_bytes() == before
    assert [folder.load(update).state.get("validated") for update in (2, 3)] == [None, True]
    folder.amendment.write_text(folder.amendment.read_text().replace("true", "false"))
    assert folder.load(3).state == {"update": 3}


def test_saving_and_loading_hold_one_tensor_at_a_time(folder):
    size = 2**22
    tensors = LazyTensors(map(str, range(16)), lambda name: np.full(size, int(name), np.uint8))
    tracemalloc.start()
    try:
        folder.save(4, Checkpoint({"model": tensors}, {}))
        maxima = {name: array.max() for name, array in folder.load(4).parts["model"].items()}
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert maxima == {name: int(name) for name in tensors}
    assert peak < 3 * size


def save_like(run, update, state):
    newest = run.checkpoints.load(400)
    model = {name: np.full_like(array, update) for name, array in newest.parts["model"].items()}
    run.checkpoints.save(update, Checkpoint({"model": model}, state))


@pytest.mark.parametrize("is_released", [False, True])
def test_an_old_best_checkpoint_is_not_among_the_last(trained_run, tmp_path, capsys, is_released):
    run = RunFolder(shutil.copytree(trained_run, tmp_path / "run"))
    state = run.checkpoints.load(400).state
    state["progress"]["best"]["update"] = 400
    state["identity"]["config"].update({"training.keep_checkpoints": 2})
    del state["previous_checkpoint"]
    for update in (2000, 2500):
        save_like(
            run, update, state if is_released else {**state, "previous_checkpoint": update - 500}
        )
    run.checkpoints.prune(keep=2, best=400)
    assert main(["average", f"--run-dir={run.path}", "--last=3"]) == 2
    assert "update 400 was kept only as the best" in capsys.readouterr().err
    assert main(["average", f"--run-dir={run.path}", "--last=2"]) == 0
    assert open_model(run.path / "average").read_weights()["target_embedding"][0, 0] == 2250


def test_the_last_and_the_best_are_kept(folder):
    folder.save(4, checkpoint(4))
    folder.prune(keep=2, best=1)
    assert folder.updates() == [1, 3, 4]


def test_a_save_is_written_then_synced_then_renamed(folder, monkeypatch):
    seen = []
    monkeypatch.setattr(os, "fsync", lambda _: seen.append(folder.path(4).exists()))
    folder.save(4, checkpoint(4))
    assert seen == [False, True]  # the file before its rename, the folder after


@pytest.mark.parametrize("update", [3, 4])
def test_a_full_disk_harms_no_earlier_checkpoint(folder, monkeypatch, update):
    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = snapshot(folder.folder)
    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(RunError, match="No space left"):
        folder.save(update, checkpoint(9))
    assert snapshot(folder.folder) == before


def test_rewinding_leaves_each_update_once_and_no_torn_row(tmp_path):
    run = RunFolder(tmp_path)
    run.metrics.write_text(
        '{"update": 1}\n{"update": 2}\n{"update": 2, "valid_loss": 0}\n{"update": 3}\n{"upd'
    )
    run.rewind(2, validated_at=1)
    run.append(run.metrics, {"update": 3, "loss": float("nan")})
    assert run.metrics.read_text() == '{"update": 1}\n{"update": 2}\n{"update": 3, "loss": null}\n'


def test_a_live_run_folder_is_refused_and_a_lock_left_behind_is_not(tmp_path):
    with RunFolder(tmp_path).claim(), pytest.raises(UserError, match=f"process {os.getpid()}"):
        train(load_config("base.yaml", [f"run_dir={tmp_path}"]))
    (tmp_path / ".x.partial").touch()
    with RunFolder(tmp_path).claim():
        assert sorted(path.name for path in tmp_path.iterdir()) == [".lock", "run.json"]


def zero_second_half(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


MODEL_DAMAGES = {
    "no folder": shutil.rmtree,
    "no weights": lambda model: (model / "model.safetensors").unlink(),
    "cut weights": lambda model: os.truncate(model / "model.safetensors", 50_000),
    "zeroed weights": lambda model: zero_second_half(model / "model.safetensors"),
    "no tokenizer": lambda model: (model / "tokenizer.model").unlink(),
    "no description": lambda model: (model / "model.json").write_text(""),
}


@pytest.mark.parametrize("damage", MODEL_DAMAGES)
def test_a_finished_run_mends_its_model_from_the_best_checkpoint(trained_run, tmp_path, damage):
    run = shutil.copytree(trained_run, tmp_path / "run")
    before = snapshot(run / "model")
    MODEL_DAMAGES[damage](run / "model")
    train(load_config("base.yaml", [*LEARNING_RUN, f"run_dir={run}"]))
    assert snapshot(run / "model") == before


def test_a_damaged_model_that_cannot_be_mended_is_not_called_finished(trained_run, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run")
    shutil.rmtree(run / "checkpoints")
    MODEL_DAMAGES["cut weights"](run / "model")
    with pytest.raises(UserError, match="no checkpoint from which to restore"):
        train(load_config("base.yaml", [*LEARNING_RUN, f"run_dir={run}"]))


def test_a_model_outlives_the_damage_of_its_checkpoint(trained_run, tmp_path):
    run = RunFolder(shutil.copytree(trained_run, tmp_path / "run"))
    before = snapshot(run.model)
    assert run.checkpoints.updates() == [200, 400]
    run.checkpoints.path(400).write_bytes(b"junk")
    train(
        load_config("base.yaml", [*LEARNING_RUN, f"run_dir={run.path}", "training.max_updates=200"])
    )
    assert snapshot(run.model) == before
    assert run.checkpoints.updates() == [200]


def test_a_model_whose_checkpoints_were_deleted_is_never_replaced(trained_run, tmp_path):
    run = RunFolder(shutil.copytree(trained_run, tmp_path / "run"))
    shutil.rmtree(run.checkpoints.folder)
    config, before = (
        load_config("base.yaml", [*LEARNING_RUN, f"run_dir={run.path}"]),
        snapshot(run.model),
    )
    assert train(config) == run.model
    run.mark(finished=False)
    with pytest.raises(UserError, match="no checkpoint"):
        train(config)
    assert snapshot(run.model) == before


def test_a_storage_error_is_not_taken_for_damage(folder, monkeypatch):
    def stale(*_):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    monkeypatch.setattr(os, "preadv", stale)
    with pytest.raises(RunError, match="could not read"):
        folder.load_newest()
