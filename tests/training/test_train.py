"""Whole runs on one device."""

import json
import logging
import shutil
from unittest.mock import Mock

import pytest
import sacrebleu
import safetensors.numpy

from tests.conftest import LEARNING_RUN
from tests.helpers import (
    TINY_RUN,
    assert_same_weights,
    read_metrics,
    set_flags,
    snapshot,
    write_lines,
)
from transformer import UserError, load_config, train
from transformer.cli.main import main
from transformer.data.prepared import PreparedData
from transformer.data.sample_task import sample_pairs
from transformer.decoding.engines.cpu_engine import CpuEngine
from transformer.model.saved_model import open_model
from transformer.training.checkpoint.folder import Checkpoint, CheckpointFolder
from transformer.training.run_folder import RunFolder
from transformer.training.run_progress import RunProgress
from transformer.training.step.train_step import TrainStep
from transformer.utils.errors import RunError

SHORT = [*TINY_RUN, "training={log_every: 1, max_updates: 10, checkpoint_every: 4}"]


def config_of(run, *overrides):
    return load_config("base.yaml", [*overrides, f"run_dir={run}"])


@pytest.fixture
def copied_run(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "copy")


@pytest.fixture
def small_corpus(tmp_path):
    """Overrides for a corpus whose epoch is a few updates."""
    for side, lines in zip(("source", "target"), zip(*sample_pairs("train")[:120])):
        write_lines(tmp_path / side, lines)
    return [f"data.root={tmp_path}", "data.train.mine={source: source, target: target}"]


def test_the_model_learns_and_the_best_is_kept(trained_run):
    validations = read_metrics(trained_run, "bleu")
    assert [row["update"] for row in validations] == [200, 400]
    best = max(validations, key=lambda row: (row["bleu"], -row["valid_loss"]))
    assert best["bleu"] > 90
    assert open_model(trained_run).description["validation"] == best
    stored = RunFolder(trained_run).checkpoints.load(best["update"]).parts["model"]
    assert_same_weights(
        safetensors.numpy.load_file(trained_run / "model/model.safetensors"), stored
    )


def test_metrics_and_the_resolved_config(trained_run):
    rows = read_metrics(trained_run)
    assert [row["update"] for row in rows] == list(range(20, 401, 20))
    assert rows[0].keys() >= {"grad_norm", "loss_scale", "micro_batches", "skipped"}
    assert rows[0]["learning_rate"] == pytest.approx(0.01 * 20 / 30)
    for total in ("tokens", "seconds"):
        assert all(this[total] < that[total] for this, that in zip(rows, rows[1:]))
    resolved = load_config(trained_run / "config.yaml")
    assert resolved.run_dir == str(trained_run)
    assert load_config(
        write_lines(trained_run.parent / "new.yaml", ["extends: a run/config.yaml"])
    ).run_dir.endswith("runs/new")
    assert resolved.data.row_length % 16 == 0


def test_a_finished_run_says_so_and_is_left_alone(copied_run, caplog):
    before = snapshot(copied_run)
    for config in (config_of(copied_run, *LEARNING_RUN), load_config(copied_run / "config.yaml")):
        caplog.clear()
        with caplog.at_level(logging.INFO):
            assert train(config) == copied_run / "model"
        assert "already finished" in caplog.text and "--run-dir" in caplog.text
        assert "training.max_updates=800" in caplog.text
    assert snapshot(copied_run) == before


@pytest.mark.parametrize(
    "change",
    [
        "model.hidden_size=32",
        "model.heads=2",
        "model.norm_position=post",
        "seed=2",
        "tokenizer.vocab_size=500",
        "data.max_length=30",
        "data.row_length=128",
        "data.clean.duplicates=false",
        "tokenizer.simplify_chinese=true",
        "training.optimizer.name=adam",
    ],
)
def test_a_change_that_breaks_a_resume_is_refused_by_name(copied_run, change):
    before = snapshot(copied_run)
    kept = [key for key in LEARNING_RUN if "optimizer" not in key or "optimizer" not in change]
    with pytest.raises(UserError, match=f"cannot resume.*{change.split('=')[0]}"):
        train(config_of(copied_run, *kept, change))
    assert snapshot(copied_run) == before


@pytest.mark.slow
def test_the_last_epochs_average_becomes_the_model_and_stays_it(tmp_path, small_corpus, capsys):
    run = RunFolder(tmp_path / "run")
    settings = [
        "training={max_epochs: 5, checkpoint_every: 1ep, validate_every: 50%}",
        "training={average_last: 4, keep_checkpoints: 1, tokens_per_update: 256}",
        "data.bleu_tokenizer=none",
    ]
    config = config_of(run.path, *TINY_RUN, *small_corpus, *settings)
    train(config)
    updates, (half, last) = run.checkpoints.updates()[-4:], read_metrics(run.path, "bleu")
    assert updates[-1] == last["update"] == pytest.approx(2 * half["update"], abs=1)
    kept = [run.checkpoints.load(update).parts["model"] for update in updates]
    mean = {name: sum(weights[name] for weights in kept) / 4 for name in kept[0]}
    assert_same_weights(dict(open_model(run.path).read_weights()), mean, 1e-6)

    # The same command mends a run that was killed at its end, and then changes nothing.
    shutil.rmtree(run.model)
    train(config)
    assert_same_weights(dict(open_model(run.path).read_weights()), mean, 1e-6)
    for _ in range(2):
        before = snapshot(run.path)
        train(config)
        assert snapshot(run.path) == before
        run.checkpoints.path(updates[0]).unlink(missing_ok=True)

    files = [f"--source={tmp_path / 'source'}", f"--reference={tmp_path / 'target'}"]
    for flags, tokenizer in (([], "none"), (["--bleu-tokenizer=intl"], "intl")):
        assert main(["eval", f"--model={run.model}", "--beam=1", *files, *flags]) == 0
        assert f"tok:{tokenizer}" in capsys.readouterr().out
    assert "tok:none" in last["signature"]


def test_other_text_is_refused(copied_run, small_corpus):
    with pytest.raises(UserError, match=r"data\.train has changed"):
        train(config_of(copied_run, *LEARNING_RUN, *small_corpus))


def test_a_folder_with_somebody_elses_files_is_refused(tmp_path):
    (tmp_path / "data").mkdir()
    with pytest.raises(UserError, match="not a run folder"):
        train(config_of(tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


@pytest.mark.slow
def test_three_updates_and_seven_more_equal_ten(tmp_path, small_corpus, caplog):
    """With dropout, Muon, fp16's moving scale and the end of an epoch."""
    settings = [
        *SHORT,
        *small_corpus,
        "model.dropout=0.2",
        "training={precision: fp16, loss_scale: {initial: 1e6, window: 2}}",
        "training={optimizer: {name: muon}, schedule: {name: inverse_sqrt, warmup: 4}}",
    ]
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    train(config_of(whole, *settings))
    train(config_of(parts, *settings, "training.max_updates=3"))
    with caplog.at_level(logging.INFO):
        train(config_of(parts, *settings))
    assert "training.max_updates changes from 3 to 10" in caplog.text
    rows = [[{**row, "seconds": 0} for row in read_metrics(run)] for run in (whole, parts)]
    assert rows[0] == rows[1]
    assert rows[0][-1]["epoch"] >= 1
    assert len({row["loss_scale"] for row in rows[0]}) > 1
    ends = [RunFolder(run).checkpoints.load(10).parts for run in (whole, parts)]
    for part in ends[0]:
        assert_same_weights(ends[1][part], ends[0][part])


@pytest.mark.slow
def test_epochs_end_a_run_and_its_schedule(tmp_path, small_corpus):
    limits = (
        "training={max_updates: null, max_epochs: 2, tokens_per_batch: 200, schedule: {warmup: 1}}"
    )
    train(config_of(tmp_path / "run", *SHORT, *small_corpus, limits))
    rows = read_metrics(tmp_path / "run")
    assert rows[-1]["tokens"] == 2 * (tmp_path / "run/data/target.ids").stat().st_size // 4
    assert rows[-1]["micro_batches"] > 1
    assert rows[-1]["learning_rate"] == pytest.approx(0.003 / (len(rows) - 1))


@pytest.mark.slow
def test_minutes_alone_end_a_run(tmp_path, small_corpus):
    config = config_of(
        tmp_path / "run", *SHORT, *small_corpus, "training={max_updates: null, max_minutes: 1e-4}"
    )
    assert open_model(train(config)).description["validation"]["update"] == 1
    before = snapshot(tmp_path / "run")
    train(config)
    assert snapshot(tmp_path / "run") == before


@pytest.mark.slow
def test_a_schedule_in_minutes_keeps_its_end_over_a_resume(tmp_path, small_corpus):
    def go(minutes):
        limits = f"training={{max_updates: null, max_minutes: {minutes}, log_every: 1}}"
        train(
            config_of(tmp_path / "run", *SHORT, *small_corpus, limits, "training.schedule.warmup=0")
        )
        return [row["learning_rate"] for row in read_metrics(tmp_path / "run")]

    first = go(1e-4)
    checkpoints = RunFolder(tmp_path / "run").checkpoints
    parts, state = vars(checkpoints.load(1)).values()
    assert state["run_length"] > 10**6  # the pace was not known yet
    checkpoints.save(1, Checkpoint(parts, {**state, "run_length": 4}))
    rates = go(state["progress"]["elapsed"] / 60 + 1e-4)
    assert rates == pytest.approx([first[0], 0.75 * first[0]])
    assert main(["average", f"--run-dir={tmp_path / 'run'}", "--last=2"]) == 0
    assert main(["eval", f"--model={tmp_path / 'run'}", "--max-length=2"]) == 0


@pytest.mark.slow
def test_a_run_that_keeps_overflowing_stops_and_keeps_its_last_good_checkpoint(copied_run):
    wild = "training={max_updates: 900, checkpoint_every: 2, optimizer: {learning_rate: 1e30}}"
    good = snapshot(copied_run / "checkpoints"), snapshot(copied_run / "model")
    with pytest.raises(
        RunError, match=r"update 421: the loss overflowed.*up to update 400 are kept"
    ):
        train(config_of(copied_run, *LEARNING_RUN, wild))
    assert (snapshot(copied_run / "checkpoints"), snapshot(copied_run / "model")) == good
    assert read_metrics(copied_run)[-1]["loss"] is None


@pytest.mark.slow
def test_a_resume_goes_back_from_a_checkpoint_that_has_diverged(copied_run, caplog, monkeypatch):
    run, saved = RunFolder(copied_run), []
    settings = [
        *LEARNING_RUN,
        "training={max_updates: 404, checkpoint_every: 1, keep_checkpoints: 1, log_every: 1}",
        "training.max_skips_in_a_row=2",
    ]
    with pytest.raises(RunError, match=r"Lower training\.optimizer\.learning_rate"):
        train(config_of(run.path, *settings, "training.optimizer.learning_rate=1e30"))
    assert run.checkpoints.updates()[-2:] == [400, 401]  # The weights of 401 are finite, and huge.

    def save(folder, update, checkpoint, original=CheckpointFolder.save):
        saved.append(update)
        original(folder, update, checkpoint)

    monkeypatch.setattr(CheckpointFolder, "save", save)
    train(config_of(run.path, *settings, "training.validate_every=2"))
    assert "goes back to the checkpoint of update 400" in caplog.text
    assert run.checkpoints.path(401).with_suffix(".diverged").exists()
    assert all(row["loss"] < 3 and not row["skipped"] for row in read_metrics(run.path)[-4:])
    assert saved == [401, 402, 403, 404]  # A validation does not write its checkpoint again.


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        RuntimeError("#umsg#Memory not enough:#umsg#Device(id:0) memory isn't enough"),
        RuntimeError("Out of Memory!!! Request memory size: 1073741824"),
        RuntimeError("Return value from CPU AOT kernel(a.so)'s function(Loss) is 12. Any return"),
    ],
)
def test_running_out_of_memory_names_the_batch_size(copied_run, monkeypatch, capsys, error):
    monkeypatch.setattr(TrainStep, "__init__", Mock(side_effect=error))
    flags = set_flags([*LEARNING_RUN, "training.max_updates=401"])
    assert main(["train", f"--run-dir={copied_run}", *flags]) == 1
    assert "not enough memory. Lower training.tokens_per_batch" in capsys.readouterr().err


@pytest.mark.parametrize("config", [None, 3, {"seed": 1}])
def test_train_refuses_what_is_no_config(config):
    with pytest.raises(UserError, match="the path of a config"):
        train(config)


@pytest.mark.slow
def test_two_vocabularies_a_tag_and_a_held_out_test_set_from_text_to_export(tmp_path, capsys):
    write_lines(
        tmp_path / "a", (f"We say {number} in this way.\t我們說{number}。" for number in range(99))
    )
    settings = [
        *SHORT,
        f"data={{root: {tmp_path}, hold_out: {{test: 9}}, train: {{a: {{tsv: a, tag: <2zh>}}}}}}",
        "tokenizer={joint: false, source_vocab_size: 350, vocab_size: 285, simplify_chinese: true}",
        "training={max_updates: 60, log_every: 10, checkpoint_every: 60, schedule: {warmup: 5}}",
        "training.optimizer.learning_rate=0.02",
    ]
    run = train(config_of(tmp_path / "run", *settings)).parent
    assert train(run / "config.yaml") == run / "model"  # the resolved config is no change
    weights = open_model(run).read_weights()
    assert [len(weights[f"{side}_embedding"]) for side in ("source", "target")] == [350, 285]
    assert main(["export", "--model", str(run)]) == 0
    assert main(["eval", "--model", str(run), "--json", "--output", str(tmp_path / "out")]) == 0
    scores = json.loads(capsys.readouterr().out.split("\n", 1)[1])
    assert scores["sentences"] == 9 and "tok:zh" in scores["signature"]
    references = [
        f"我们说{pair[0].split()[3]}。" for pair in PreparedData.open(run / "data").held_out["test"]
    ]
    hypotheses = (tmp_path / "out").read_text().splitlines()
    assert scores["chrf"] == sacrebleu.corpus_chrf(hypotheses, [references]).score > 0
    assert (tmp_path / "out").read_text().startswith("我们说")
    card = open_model(run / "export").card
    assert card.tags == ("<2zh>",) and card.tokenizers.target.simplify_chinese


def test_scores_on_another_validation_set_start_the_ranking_afresh():
    progress = RunProgress()
    scores = [(50, 1.0, "a"), (40, 0.5, "a"), (50, 0.9, "a"), (None, None, "a"), (10, 3.0, "b")]
    rows = [dict(zip(("bleu", "valid_loss", "valid_set"), values)) for values in scores]
    assert [progress.record_validation(row) for row in rows] == [True, False, True, False, True]


@pytest.mark.slow
def test_a_failure_in_validation_loses_no_update_and_a_last_overflow_is_only_skipped(
    tmp_path, small_corpus, monkeypatch
):
    settings = [*SHORT, *small_corpus, "training={validate_every: 4, max_updates: 6}"]
    config = config_of(
        tmp_path / "a run", *settings, "runtime.profile={first_update: 2, updates: 1}"
    )
    with monkeypatch.context() as patch, pytest.raises(RunError, match="an operator failed"):
        patch.setattr(CpuEngine, "encode", Mock(side_effect=RunError("an operator failed")))
        train(config)  # The failure is reported as it is, and not as a score that is NaN.
    assert RunFolder(config.run_dir).checkpoints.updates() == [4]
    assert any(path.is_file() for path in (tmp_path / "a run/profile").rglob("*"))

    def overflow_in_the_last(trainer, batches, update=TrainStep.update):
        trainer.cell.set_sens(3e38 if trainer.cell.updates.asnumpy() == 5 else 1.0)
        update(trainer, batches)

    monkeypatch.setattr(TrainStep, "update", overflow_in_the_last)
    train(config)
    assert [row["update"] for row in read_metrics(config.run_dir, "bleu")] == [4, 6]
    assert [row["skipped"] for row in read_metrics(config.run_dir)] == [0] * 5 + [1]
