"""Starting from a model: frozen parts, LoRA, prompts, recomputation, and T5 in fp16."""

import dataclasses

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import Tensor

from tests.convert.hub_models import LogitFactors, TransformersReference, build
from tests.helpers import (
    assert_same_weights,
    lay_out,
    packed_rows,
    random_pairs,
    read_metrics,
    tensors,
    tiny_config,
    write_lines,
)
from tests.training.step.test_loss import LossAndGradients
from transformer import TransformerNetworkWithLoss, UserError, load_config, train
from transformer.cli.main import main
from transformer.convert.open_model import open_any_model
from transformer.data.packing import build_batch
from transformer.data.prepared import PreparedData
from transformer.data.sample_task import sample_pairs
from transformer.model.lora import merge_finetuned_weights, plan_finetuning
from transformer.model.transformer import Transformer
from transformer.runtime.backend import Backend
from transformer.training.run_folder import RunFolder
from transformer.training.step.recompute import RecomputedGradients
from transformer.training.train import prepare_run

PAIRS = [(en, f" {de}") for en, de in sample_pairs("train") if len(de) < 42][:60]


def config_from(start, tmp_path, *overrides):
    write_lines(tmp_path / "a.tsv", map("\t".join, PAIRS))
    settings = [f"finetune.model={start}", f"data.train.a.tsv={tmp_path / 'a.tsv'}"]
    training = (
        "training={tokens_per_update: 256, max_updates: 8, log_every: 1, schedule: {warmup: 1}}"
    )
    return load_config(
        "base.yaml", [*settings, training, f"run_dir={tmp_path / 'run'}", *overrides]
    )


@pytest.mark.slow
def test_the_loss_of_packed_prompts_and_its_lora_gradients_match_pytorch(tmp_path):
    folder = build("gpt2", tmp_path / "gpt2")
    settings = ["training.label_smoothing=0", "finetune.lora={rank: 2, alpha: 6, targets: [qkv]}"]
    network = TransformerNetworkWithLoss(
        config_from(folder, tmp_path, *settings), is_training=False
    )
    adapters = network.transformer.trainable_weights()
    stem = "decoder.layers.1.self_attention.qkv"
    assert len(adapters) == 4 and adapters[f"{stem}.lora_a"].shape == (2, 32)
    adapters[f"{stem}.lora_b"].set_data(
        Tensor(np.random.RandomState(0).randn(96, 2).astype("f") / 9)
    )
    trained = {name: weight.asnumpy() for name, weight in adapters.items()}
    merged = merge_finetuned_weights(open_any_model(folder).read_weights(), trained, 3.0)

    theirs = TransformersReference(folder)
    matrix = theirs.model.transformer.h[1].attn.c_attn.weight
    matrix.data = torch.tensor(merged[f"{stem}.weight"].T)
    ids = [theirs.ids(*pair) for pair in [*PAIRS[:2], ("We", " Wir"), ("One", " eins")]]
    logits = torch.cat([theirs.forward(*pair) for pair in ids])
    expected = torch.nn.functional.cross_entropy(
        logits, torch.tensor([token for _, target in ids for token in target])
    )
    expected.backward()

    batch = build_batch([[0, 2], [3, 1]], *zip(*ids), (3, 64), 0, is_decoder_only=True)
    loss, gradients = LossAndGradients(network)(*tensors(batch))
    assert loss.asnumpy() == pytest.approx(expected.item(), abs=1e-4)
    wanted = 3.0 * matrix.grad.numpy().T @ trained[f"{stem}.lora_a"].T
    found = dict(zip(adapters, gradients))[f"{stem}.lora_b"].asnumpy()
    np.testing.assert_allclose(found, wanted, 1e-3, 1e-5)


@pytest.mark.slow
def test_lora_with_a_prefix_resumes_without_its_origin_and_is_merged(tmp_path):
    start = build("t5", tmp_path / "t5")
    before = dict(open_any_model(start).read_weights())
    settings = ["finetune={lora: {rank: 2}, freeze: [encoder]}", "data.source_prefix=We: "]
    settings += ["training={recompute: true, optimizer: {name: muon, learning_rate: 0.03}}"]
    train(config_from(start, tmp_path, *settings, "training.max_updates=4"))
    with pytest.raises(UserError, match="not the model that the run started from"):
        train(config_from(tmp_path / "run/model", tmp_path, *settings))
    moved = start.rename(tmp_path / "moved")
    prepare_run(config_from(moved, tmp_path, *settings))  # which is no change
    run = RunFolder(train(config_from(start, tmp_path, *settings)).parent)
    assert train(run.config) == run.model  # the resolved config is no change
    first, last = read_metrics(run.path, "valid_loss")
    assert last["valid_loss"] < first["valid_loss"]
    assert all(".lora_" in name for name in run.checkpoints.load(8).parts["model"])
    after = open_any_model(run.path).read_weights()
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {
        name for name in before if "decoder.layers" in name and name.endswith("weight")
    }

    assert main(["export", "--model", str(run.path), "--format", "hf"]) == 0
    theirs = TransformersReference(run.path / "export-hf")
    best = open_any_model(run.path).description["validation"]
    ids = [theirs.ids(f"We: {en}", de) for en, de in PreparedData.open(run.data).held_out["valid"]]
    logits = torch.cat([theirs.forward(*pair) for pair in ids])
    loss = torch.nn.functional.cross_entropy(
        logits, torch.tensor([token for _, target in ids for token in target])
    )
    assert best["valid_loss"] == pytest.approx(loss.item(), abs=1e-3)
    with pytest.raises(UserError, match=r"cannot resume.*finetune\.lora\.rank"):
        train(config_from(start, tmp_path, *settings, "finetune.lora.rank=3"))


@pytest.mark.slow
def test_gpt2_learns_completions_with_its_frozen_parts_unchanged(tmp_path):
    start = build("gpt2", tmp_path / "gpt2")
    settings = ["finetune.freeze=['*embedding', layers.0]", "data.clean.strip=false"]
    run = train(
        config_from(start, tmp_path, *settings, "training.max_epochs=1", "training.max_updates=99")
    ).parent
    before, after = (open_any_model(model).read_weights() for model in (start, run))
    same = {name for name in before if np.array_equal(before[name], after[name])}
    assert same == {name for name in before if "embedding" in name or "layers.0" in name}
    rows, data = read_metrics(run), PreparedData.open(run / "data")
    assert rows[-1]["loss"] < rows[0]["loss"]
    assert rows[-1]["tokens"] == data.targets.lengths.sum()


def test_a_model_of_ours_brings_its_shape_tokenizer_and_defaults(trained_run, tmp_path):
    card = open_any_model(trained_run).card
    config = config_from(trained_run, tmp_path, "model.dropout=0.3", "decoding.beam=2")
    assert prepare_run(config).tokenizers.target.serialized == card.tokenizers.target.serialized
    model = TransformerNetworkWithLoss(config).transformer
    assert model.spec == card.spec.model_copy(update={"dropout": 0.3})
    assert_same_weights(model.export_weights(), dict(open_any_model(trained_run).read_weights()))


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("model.hidden_size=128", r"model\.hidden_size is 128, but finetune\.model has 64"),
        ("tokenizer.vocab_size=8000", r"tokenizer\.vocab_size is 8000"),
        ("tokenizer.algorithm=unigram", r"tokenizer\.algorithm has no effect"),
        ("finetune.freeze=[encodr]", "'encodr' matches no weight"),
        ("finetune.freeze=['*']", "nothing to train"),
        ("finetune.lora.alpha=4", "needs a rank"),
        ("finetune.model=./gone", r"finetune\.model: .*gone is not a model"),
    ],
)
def test_mistakes_are_named(trained_run, tmp_path, setting, named):
    with pytest.raises(UserError, match=named):
        train(config_from(trained_run, tmp_path, setting))


def test_a_pattern_matches_whole_parts_of_a_name(trained_run, tmp_path):
    spec = open_any_model(trained_run).card.spec.model_copy(update={"decoder_layers": 12})
    finetune = config_from(trained_run, tmp_path, "finetune.freeze=[decoder.layers.1]").finetune
    assert {name.split(".")[2] for name in plan_finetuning(spec, finetune).frozen} == {"1"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape",
    [
        "model={positions: relative, decoder_layers: 2, attention_dropout: 0.2}",
        *(
            pytest.param(shape, marks=pytest.mark.exhaustive)
            for shape in (
                "model={norm_position: post, share_embeddings: false, tie_output: false}",
                "model={positions: relative_per_layer, decoder_layers: 2}",
                "model={encoder_layers: 0, positions: learned, output_bias: true}",
            )
        ),
    ],
)
def test_recomputation_changes_no_gradient_with_dropout_on(shape):
    pairs = random_pairs(7)
    batch = tensors(lay_out(pairs, packed_rows(pairs), (8, 16)))
    settings = [
        "model={dropout: 0.3, ffn_dropout: 0.1}",
        "training={recompute: true, precision: fp32}",
    ]
    network = TransformerNetworkWithLoss(tiny_config(shape, *settings))
    weights = ms.ParameterTuple(network.transformer.trainable_weights().values())
    loss, expected = LossAndGradients(network)(*batch)
    network.dropout_seeds.state.set_data(Tensor([0, 0, 1], ms.int32))
    (_, again), found = RecomputedGradients(network, weights)(Tensor(1.0, ms.float32), *batch)
    for plain, recomputed in zip((loss, *expected), (again, *found)):
        np.testing.assert_allclose(recomputed.asnumpy(), plain.asnumpy(), 1e-4, 1e-6)


@pytest.mark.slow
def test_t5_keeps_its_large_activations_out_of_fp16(tmp_path):
    stored = open_any_model(build("t5", tmp_path / "t5"))
    spec = stored.card.spec.model_copy(update={"encoder_layers": 1, "decoder_layers": 1})
    weights = {name: stored.read_weights()[name] for name in spec.weight_shapes()}
    for name in weights:
        weights[name] = weights[name] * (
            150 if "feed_forward.gate" in name or "forward.up" in name else 1
        )
    pairs = random_pairs(3)
    batch = tensors(lay_out(pairs, packed_rows(pairs), (2, 16))[:4])

    def states(backend, **changes):
        model = Transformer(spec.model_copy(update=changes), backend, weights=weights)
        return LogitFactors(model)(*batch)[0].asnumpy()

    exact, narrow = states(Backend()), Backend("fp16")
    assert not np.isfinite(states(narrow, wide_outputs=False)).all()
    for backend in (narrow, dataclasses.replace(narrow, has_fp32_matmul=False)):
        np.testing.assert_allclose(states(backend), exact, atol=0.03)
