"""One run with every callback and logger, stopped and resumed, and what each has left behind."""

import gc
import json
import logging
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy

from tests.convert.hub_models import Theirs
from tests.helpers import TINY_RUN, assert_same_weights, read_metrics, snapshot, write_lines
from transformer import (
    Callback,
    Logger,
    MemoryLogger,
    Translator,
    UserError,
    load_config,
    register,
    train,
)
from transformer.cli.main import main
from transformer.config.sections.monitoring import EarlyStoppingConfig
from transformer.data.sample_task import sample_pairs
from transformer.model.saved_model import open_model
from transformer.training.callbacks.control import EarlyStopping
from transformer.training.checkpoint.folder import Checkpoint
from transformer.training.logging import guarded_logger
from transformer.training.run_folder import RunFolder

FROZEN = "encoder.layers.0.feed_forward.up.weight"
CALLBACKS = """callbacks:
  lr_monitor: {}
  speed_monitor: {window_size: 4, peak_flops: 1e11}
  memory_monitor: {}
  optimizer_monitor: {every: 4}
  runtime_estimator: {}
  fdiff_metrics: {diff_train_metrics: true}
  generate_callback: {prompts: ["<script>one</script>"], interval: 6ba, max_length: 5}
  global_lr_scaling: {lr_scale: 0.5}
  layer_freezing: {layer_names: [encoder.*.up], start: 4, end: 50%}
  scheduled_gc: {batch_interval: 5}
  single_file_model: {keep: 3}
  huggingface_folder: {keep: 1}
  witness: {}
loggers: {tensorboard: {}, mlflow: {}, wandb: {mode: offline}, in_memory: {}, faulty: {}}
evaluation:
  every: 12
  tasks:
    few: {name: translation, source: a.en, target: a.de, metrics: [chrf], decoding: {max_length: 8}}
  gauntlet: {categories: [{name: all, benchmarks: [{name: few}]}]}
training:
  {max_updates: 16, log_every: 2, validate_every: 4, checkpoint_every: 4, keep_checkpoints: 9}
"""
TRAINING = [
    "training.moving_average=0.5",
    "training.schedule={name: constant, warmup: 0}",
    "training.optimizer.groups=[{match: '*embedding', learning_rate: 0.001}]",
]


@register("callback", "witness")
class Witness(Callback):
    weights, collections, breaks_at = {}, [], None

    def on_start(self, run):
        self.run = run
        gc.callbacks.append(self.note_collection)

    def note_collection(self, phase, details):
        if phase == "start":
            self.collections.append(self.run.update)

    def on_update(self, run):
        self.weights[run.update] = run.trainable_weights()
        if run.update == Witness.breaks_at:
            Witness.breaks_at = None
            raise InterruptedError

    def on_end(self, run):
        gc.callbacks.remove(self.note_collection)


@register("logger", "faulty")
class Faulty(Logger):
    def log(self, update, metrics):
        raise ConnectionError("the server is away")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    for name, lines in zip(("a.en", "a.de"), zip(*sample_pairs("test")[:5])):
        write_lines(folder / name, lines)
    (folder / "config.yaml").write_text(f"extends: base.yaml\n{CALLBACKS}")
    config = load_config(
        folder / "config.yaml", [*TINY_RUN, *TRAINING, f"run_dir={folder / 'für 你 1%'}"]
    )
    with pytest.MonkeyPatch.context() as patch:
        for variable in ("MLFLOW_TRACKING_URI", "WANDB_MODE"):
            patch.delenv(variable, raising=False)
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        for variable in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
            patch.setenv(variable, str(folder / "wandb"))
        Witness.breaks_at = 11
        with pytest.raises(InterruptedError):
            train(config)
        yield train(config).parent


def by_update(run, key):
    return {row["update"]: row[key] for row in read_metrics(run, key)}


class TestAWatchedRun:
    pytestmark = pytest.mark.slow

    def test_rates_are_scaled_and_logged_by_group(self, run):
        for key, rate in {
            "learning_rate": 0.0015,
            "lr/default": 0.0015,
            "lr/*embedding": 0.0005,
        }.items():
            assert [*by_update(run, key).values()] == pytest.approx([rate] * 8)
        bias = Witness.weights[1][FROZEN.replace("weight", "bias")]
        assert np.median(np.abs(bias)) == pytest.approx(0.0015, rel=1e-3)  # Adam's first step

    def test_layers_are_frozen_for_their_stretch(self, run):
        weights = Witness.weights
        still = [
            at
            for at in range(2, 17)
            if np.array_equal(weights[at][FROZEN], weights[at - 1][FROZEN])
        ]
        assert still == [5, 6, 7, 8]
        assert not np.array_equal(weights[6]["target_embedding"], weights[5]["target_embedding"])

    def test_speed_time_left_and_memory(self, run):
        rows = {row["update"]: row for row in read_metrics(run)}
        now, then = rows[16], rows[12]
        speed = (now["tokens"] - then["tokens"]) / (now["seconds"] - then["seconds"])
        assert now["speed/tokens_per_second"] == pytest.approx(speed, rel=0.1)
        weights = sum(one.size for one in Witness.weights[1].values())
        assert now["speed/flops_per_second"] / now["speed/tokens_per_second"] == pytest.approx(
            6 * weights, rel=0.25
        )
        assert now["speed/utilisation"] == pytest.approx(now["speed/flops_per_second"] / 1e11)
        assert (
            now["seconds_left"] == 0
            and rows[14]["seconds_left"] > 2 / rows[14]["speed/updates_per_second"] * 0.99
        )
        assert 100 < now["memory/host_mb"] <= now["memory/host_peak_mb"]

    def test_the_optimizers_norms(self, run):
        rows = read_metrics(run, f"norm/step/{FROZEN}")
        assert [row["update"] for row in rows] == [4, 8, 12, 16]
        for row in rows:
            before, now = (Witness.weights[row["update"] - back][FROZEN] for back in (1, 0))
            assert row[f"norm/step/{FROZEN}"] == pytest.approx(np.linalg.norm(now - before))
            assert row[f"norm/weight/{FROZEN}"] == pytest.approx(np.linalg.norm(now))
            norms = [value for key, value in row.items() if key.startswith("norm/gradient/")]
            assert np.linalg.norm(norms) == pytest.approx(row["grad_norm"], rel=1e-4)

    def test_differences_carry_over_the_resume(self, run):
        for key in ("loss", "valid_loss"):
            assert [*by_update(run, f"{key}_fdiff").values()] == pytest.approx(
                np.diff([*by_update(run, key).values()])
            )

    def test_samples_and_the_suite_come_at_their_intervals(self, run):
        rows = [json.loads(line) for line in (run / "samples.jsonl").read_text().splitlines()]
        own = {
            row["update"]: row["samples"] for row in rows if row["origin"] == "sample_translations"
        }
        assert list(own) == [6, 12] and len(rows) == 2 + 4
        then = Translator.load(run / "snapshots/update-00000012.safetensors")
        assert [own[12][0]["translation"]] == then.translate([own[12][0]["source"]], max_length=5)
        chrf = by_update(run, "eval/few/chrf")
        assert list(chrf) == [12, 16]
        assert by_update(run, "gauntlet/overall") == pytest.approx(
            {at: one / 100 for at, one in chrf.items()}
        )

    def test_garbage_is_collected_on_schedule_alone(self, run):
        starts = {0, 1, 8, 9}  # up to each compile's end, libraries may collect of their own accord
        assert set(Witness.collections) - starts == {5, 10, 15} and gc.isenabled()

    def test_snapshots_and_the_model_hold_the_moving_average(self, run, tmp_path):
        names = [*(f"update-{at:08d}.safetensors" for at in (8, 12, 16)), "update-00000016-hf"]
        assert sorted(path.name for path in (run / "snapshots").iterdir()) == sorted(names)
        averages = {1: Witness.weights[1]}
        for at in range(2, 17):
            averages[at] = {
                name: (one + averages[at - 1][name]) / 2
                for name, one in Witness.weights[at].items()
            }
        moved = shutil.copy(run / "snapshots" / names[2], tmp_path / "alone.safetensors")
        assert_same_weights(safetensors.numpy.load_file(moved), averages[16], 1e-6)
        best = open_model(run)
        assert_same_weights(
            dict(best.read_weights()), averages[best.description["validation"]["update"]], 1e-6
        )
        theirs = Theirs(run / "snapshots" / names[3]).generate("one", num_beams=1, max_new_tokens=6)
        assert Translator.load(moved).translate(["one"], 1, max_length=6) == [theirs]

    def test_tensorboard_reads_it_back(self, run):
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        events = EventAccumulator(str(run / "tensorboard")).Reload()
        for key in ("loss", "bleu", "lr/*embedding"):
            found = [(one.step, one.value) for one in events.Scalars(key)]
            np.testing.assert_allclose(found, [*by_update(run, key).items()], 1e-6)
        text = events.Tensors("sample_translations")[-1].tensor_proto.string_val[0]
        assert text.startswith(b'    {"source": "<script>')

    def test_mlflow_reads_it_back(self, run, tmp_path):
        import mlflow

        client = mlflow.MlflowClient(f"sqlite:///{shutil.copy(run / 'mlflow/mlflow.db', tmp_path)}")
        (theirs,) = client.search_runs([client.get_experiment_by_name("mindseq").experiment_id])
        assert (theirs.info.status, theirs.data.params["model.hidden_size"]) == ("FINISHED", "32")
        for key in ("loss", "bleu"):
            history = client.get_metric_history(theirs.info.run_id, key)
            assert {one.step: one.value for one in history} == by_update(run, key)
        assert len(client.list_artifacts(theirs.info.run_id, "validation")) == 4

    def test_weights_and_biases_reads_it_back(self, run):
        rows, files = [], sorted(run.glob("wandb/offline-run-*/*.wandb"))
        for file in files:
            command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", file]
            records = map(json.loads, subprocess.check_output(command).splitlines())
            rows += [one["history"]["item"] for one in records if one["type"] == "history"]
        assert len(files) == 2 and files[0].name == files[1].name  # which holds the run's id
        for key in ("loss", "bleu"):
            assert {row["update"]: row[key] for row in rows if key in row} == by_update(run, key)

    def test_the_logger_in_memory_has_each_row_once(self, run):
        found = [(one["update"], one["loss"]) for one in MemoryLogger.records(run) if "loss" in one]
        assert found == [*by_update(run, "loss").items()]

    def test_eval_and_report_need_none_of_the_runs_plugins(self, run, tmp_path):
        copy = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("wandb"))
        config = (copy / "config.yaml").read_text().replace("witness", "unknown")
        (copy / "config.yaml").write_text(
            config.replace("plugins: []", "plugins: [no_such_module]")
        )
        assert main(["eval", "--model", str(copy), "--max-length=3"]) == 0
        assert main(["report", str(copy)]) == 0
        assert "gauntlet/overall" in (copy / "report.html").read_text()


def test_a_logger_that_fails_or_hangs_is_reported_once(caplog, monkeypatch):
    release = threading.Event()

    class Hanging(Logger):
        def log(self, update, metrics):
            release.wait()

    for kind, patience in ((Faulty, 60), (Hanging, 0.01)):
        monkeypatch.setattr(guarded_logger, "PATIENCE_SECONDS", patience)
        guarded = guarded_logger.GuardedLogger(kind.__name__, lambda kind=kind: kind(None))
        for update in range(3):
            guarded.send("log", update, {})
        guarded.close(True)
    release.set()
    first, total, hung = caplog.messages
    assert (
        "the server is away" in first and "3 times" in total and "Hanging does not answer" in hung
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("monitor", "stops"),
    [("valid_loss", True), ("eval/news/ter", True), ("eval/glossary/bleu", False)],
)
def test_early_stopping_knows_whether_a_rise_is_a_gain(monitor, stops):
    reasons, stopper = [], EarlyStopping(EarlyStoppingConfig(monitor=monitor, patience=1))
    for value in (1.0, 2.0):
        stopper.on_validation(SimpleNamespace(update=value, stop=reasons.append), {monitor: value})
    assert bool(reasons) == stops


@pytest.mark.slow
def test_early_stopping_finishes_the_run_until_it_is_changed(tmp_path, caplog):
    def go(patience):
        stopper = (
            f"callbacks.early_stopper={{monitor: valid_loss, min_delta: 9, patience: {patience}}}"
        )
        settings = ["training={max_updates: 99, validate_every: 3}", f"run_dir={tmp_path}", stopper]
        train(load_config("base.yaml", [*TINY_RUN, *settings]))
        return list(by_update(tmp_path, "valid_loss"))

    with caplog.at_level(logging.INFO, "transformer"):
        assert go(2) == go(2) == [3, 6, 9]
    assert "already finished" in caplog.messages[-1] and "has not improved" in caplog.messages[-1]
    assert go("12ba") == [3, 6, 9, 12, 15]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["decoding={mbr: true, beam: 1}"], "several hypotheses"),
        (["callbacks.early_stopping.monitor=blue"], "one of valid_loss, bleu, chrf"),
        (["callbacks.layer_freezing.layer_names=encodr"], "matches no weight"),
        (["callbacks=[hf_checkpointer]", "model.positions=alibi"], "single_file_model"),
        (["training.optimizer.groups=[{match: '*'}, {match: bias}]"], "earlier groups"),
        (["tasks=[{label: a, name: schema, jsonl: missing.jsonl}]"], "missing.jsonl"),
    ],
)
def test_a_part_that_cannot_work_is_refused_before_training(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        train(load_config("base.yaml", [*TINY_RUN, f"run_dir={tmp_path}", *settings]))
    assert not (tmp_path / "metrics.jsonl").exists()


def test_averaging_takes_only_weights_and_changes_no_input(trained_run, tmp_path, capsys):
    run = shutil.copytree(trained_run, tmp_path / "run")
    checkpoints = RunFolder(run).checkpoints
    newest = checkpoints.load_newest()
    for update, value in ((500, 1), (600, 2), (700, 6)):
        model = {name: np.full_like(one, value) for name, one in newest.parts["model"].items()}
        checkpoints.save(update, Checkpoint({**newest.parts, "model": model}, newest.state))
    before, flags = snapshot(run), ["average", f"--run-dir={run}", f"--output={tmp_path / 'mean'}"]
    for last, mean in ((1, 6), (3, 3)):
        assert main([*flags, f"--last={last}"]) == 0
        stored = open_model(tmp_path / "mean")
        assert {value for one in stored.read_weights().values() for value in np.unique(one)} == {
            mean
        }
    assert stored.description["averaged"] == [500, 600, 700]
    assert (
        main([*flags, "--last=9"]) == main([*flags, "--last=2", f"--output={run / 'model'}"]) == 2
    )
    assert "keep_checkpoints" in capsys.readouterr().err and snapshot(run) == before
