"""The newer families, new tokens, chosen layers and frozen weights on a model that ranks split."""

import importlib

import mindspore as ms
import numpy as np
import pytest

from tests.distributed.layouts_on_ranks import train_case
from tests.distributed.test_layouts import COMMON, launch
from tests.helpers import ROOT, Job, assert_same_weights, set_flags, write_lines
from tests.translation.test_tensor_parallel import save_random_model
from transformer import UserError, load_config, train
from transformer.data.sample_task import sample_pairs
from transformer.model.saved_model import open_model
from transformer.runtime.rank_layout import RankLayout
from transformer.training import loop
from transformer.training.step.split_update import checked_layout

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive

MODELS = {
    "umt5-like": [
        "model={heads: 4, kv_heads: 2, positions: relative_per_layer, norm: rms}",
        "model={qk_norm: true, qkv_bias: true}",
        "training.recompute=true",
    ],
    "resized": [
        f"finetune.model={ROOT / 'tests/fixtures/format_1/joint/model'}",
        "finetune={lora: {rank: 2}, add_tokens: [好], layers: {decoder: [0, 0]}}",
        "model={hidden_size: 8, ffn_size: 16, decoder_layers: 2}",
        "tokenizer.vocab_size=61",
        "training.optimizer.learning_rate=0.02",
    ],
}


def finetuning(folder, *settings):
    """Return the settings of a short run that starts from a model with two decoder layers."""
    for split, count in (("train", 30), ("valid", 2)):
        write_lines(folder / f"{split}.tsv", map("\t".join, sample_pairs(split)[:count]))
    start = save_random_model(folder / "model", "gpt", decoder_layers=2, max_positions=128)
    return [
        f"finetune.model={start}",
        *(f"data.{split}.a.tsv={folder / split}.tsv" for split in ("train", "valid")),
        "training={max_updates: 2, tokens_per_update: 256, schedule: {warmup: 0}}",
        "decoding.max_length=2",
        f"run_dir={folder / 'run'}",
        "device=cpu",
        *settings,
    ]


@slow
@exhaustive
def test_each_layout_gives_the_losses_and_gradient_norms_of_one_rank(tmp_path):
    layouts = [
        ("umt5-like", "parallel.tensor=2"),
        ("resized", "parallel.tensor=2"),
        ("resized", "parallel.sharding=optimizer"),
    ]
    cases = {f"{model} {layout}": [*COMMON, *MODELS[model], layout] for model, layout in layouts}
    by_rank = launch(tmp_path, 2, cases)
    expected = {model: train_case([*COMMON, *settings]) for model, settings in MODELS.items()}
    for results in by_rank:
        for name, (model, _) in zip(cases, layouts):
            for key in ("losses", "norms"):
                actual = results[name][key]
                np.testing.assert_allclose(actual, expected[model][key], 1e-4, err_msg=name)


@slow
@exhaustive
def test_a_snapshot_does_not_have_the_rounding_of_narrow_frozen_weights(tmp_path):
    settings = finetuning(
        tmp_path,
        "finetune={lora: {rank: 2}, layers: {decoder: [1]}}",
        "training={precision: fp16, loss_scale: {initial: 64}}",
        "parallel.tensor=2",
        "callbacks=[single_file_model]",
    )
    Job("launch", "--ranks=2", *set_flags(settings), cwd=tmp_path).expect(0, timeout=900)
    snapshot, model, start = (
        open_model(tmp_path / "run" / name).read_weights()
        for name in ("snapshots/update-00000002.safetensors", "model", "start")
    )
    assert_same_weights(snapshot, model)
    np.testing.assert_array_equal(snapshot["target_embedding"], start["target_embedding"])
    adapted = "decoder.layers.0.self_attention.qkv.weight"
    assert not np.array_equal(snapshot[adapted], start[adapted])


def test_a_machine_that_mounts_the_run_at_another_path_chooses_the_layers_once(
    tmp_path, monkeypatch
):
    module = importlib.import_module("transformer.training.train")
    plan_training, weights = module.plan_training, {}

    def plan_of_another_machine(*arguments):
        plan = plan_training(*arguments)
        plan["config"]["run_dir"] = str(tmp_path / "other mount" / "run")
        return plan

    monkeypatch.setattr(module, "plan_training", plan_of_another_machine)
    monkeypatch.setattr(
        loop, "run_training", lambda job, _: weights.update(job.train_step.model.export_weights())
    )
    file = write_lines(tmp_path / "config.yaml", ["finetune: {layers: {decoder: [1, 0]}}"])
    train(load_config(file, finetuning(tmp_path)))
    original = open_model(tmp_path / "model").read_weights()
    name = "decoder.layers.{}.feed_forward.up.weight"
    np.testing.assert_array_equal(weights[name.format(0)], original[name.format(1)])


def test_a_broadcast_of_the_parameters_is_refused_only_for_a_split_model():
    whole, split = RankLayout(1, 2), RankLayout(1, 2, sharding="full")
    ms.set_auto_parallel_context(parameter_broadcast=True)
    try:
        assert checked_layout(None, 1, 2) == whole
        with pytest.raises(UserError, match="parameter_broadcast"):
            checked_layout(split, 1, 2)
    finally:
        ms.set_auto_parallel_context(parameter_broadcast=False)
    assert checked_layout(split, 1, 2) == split
