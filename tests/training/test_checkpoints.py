import errno
import logging
import os
import shutil

import numpy as np
import pytest

from tests.conftest import LEARNING_RUN
from tests.helpers import snapshot
from transformer import UserError, load_config, train
from transformer.errors import RunError
from transformer.training import checkpoints
from transformer.training.checkpoints import Checkpoint, CheckpointFolder
from transformer.training.run_folder import RunFolder


def checkpoint(update):
    return Checkpoint({"model": {"table": np.full(999, update, np.float32)}}, {"update": update})


@pytest.fixture
def folder(tmp_path):
    folder = CheckpointFolder(tmp_path)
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
        patch.setattr(checkpoints, "FORMAT_VERSION", 99)
        folder.save(4, checkpoint(4))
    with pytest.raises(UserError, match="Upgrade"):
        folder.load_newest()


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


def test_a_lost_model_folder_comes_back_from_the_best_checkpoint(trained_run, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run")
    before = snapshot(run / "model")
    shutil.rmtree(run / "model")
    train(load_config("base.yaml", [*LEARNING_RUN, f"run_dir={run}"]))
    assert snapshot(run / "model") == before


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

    monkeypatch.setattr(checkpoints.safetensors, "safe_open", stale)
    with pytest.raises(RunError, match="could not read"):
        folder.load_newest()
