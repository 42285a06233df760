"""Checks the less common model options in exports, in low precision and with micro-batches."""

import mindspore as ms
import numpy as np
import pytest
import torch

from tests.helpers import (
    assert_same_weights,
    lay_out,
    packed_rows,
    random_pairs,
    tensors,
    tiny_config,
)
from tests.kernels.cases import random, variant
from transformer import Translator, UserError
from transformer.cli.main import main
from transformer.config.sections.decoding import DecodingConfig
from transformer.kernels.norm import Norm
from transformer.model.saved_model import ModelCard, save_model
from transformer.text.tokenizers.modelzoo import ModelZooTokenizer
from transformer.text.tokenizers.pair import Tokenizers
from transformer.training.step.train_step import TrainStep


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("rotary", "fp32"),
        ("alibi", "fp32"),
        pytest.param("rotary gpt", "fp16", marks=pytest.mark.exhaustive),
    ],
)
def test_an_export_gives_the_models_scores(name, precision, tmp_path):
    spec, weights = variant(name)
    spec = spec.model_copy(update={"low_precision_norm": True})
    ids = ModelZooTokenizer.read(None, None, spec.vocab_size)
    save_model(
        tmp_path / "model", ModelCard(spec, Tokenizers(ids, ids), DecodingConfig(), None), weights
    )
    assert main(["export", f"--model={tmp_path / 'model'}", f"--precision={precision}"]) == 0
    pairs = ["5 6 7 8 9 10 11 12", "9"], ["20 21", "22 23 24 25 26 27 28 29 30 31 32 33"]
    actual, expected = (
        Translator.load(tmp_path / folder).score(*pairs) for folder in ("model-export", "model")
    )
    assert actual == pytest.approx(expected, abs=1e-3 if precision == "fp32" else 0.1)
    assert main(["export", f"--model={tmp_path / 'model'}", "--format=hf"]) == 2


@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_a_low_precision_norm_matches_pytorch_on_half_precision_inputs(kind):
    x = 300 * random(9, 32)  # The squares of these values would overflow in fp16.
    gamma = 1 + random(32) / 7
    norm = Norm(32, kind, 1e-5, "portable", ms.float16)
    norm.gamma.set_data(ms.Tensor(gamma))
    rounded = [torch.tensor(array).half().float() for array in (x, gamma)]
    expected = getattr(torch.nn.functional, f"{kind}_norm")(rounded[0], (32,), rounded[1], eps=1e-5)
    assert (norm(ms.Tensor(x)).asnumpy() == expected.half().numpy()).mean() > 0.98


@pytest.mark.slow
def test_r_drop_does_not_depend_on_micro_batches_or_recomputation():
    pairs = random_pairs(8)
    results = []
    rows = packed_rows(pairs)
    for micro_batches, recomputes in ((1, False), (2, True)):
        settings = ["model={dropout: 0.3, positions: rotary}", "training.optimizer.epsilon=1"]
        settings += [f"training={{r_drop: 50, recompute: {recomputes}, schedule: {{warmup: 0}}}}"]
        trainer = TrainStep(tiny_config(*settings), micro_batches, 9)
        row_groups = [rows[index::micro_batches] for index in range(micro_batches)]
        trainer.update(
            [
                tensors(lay_out(pairs, row_group, (4 // micro_batches, 16)))
                for row_group in row_groups
            ]
        )
        results.append((trainer.cell.report()[:2], trainer.model.export_weights()))
    np.testing.assert_allclose(results[0][0], results[1][0], 1e-5)
    assert_same_weights(results[0][1], results[1][1], 1e-6)
    batch = tensors(lay_out(pairs, rows, (4, 16)))
    assert float(trainer.network(*batch)) > float(trainer.network.set_train(False)(*batch))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.kv_heads=3", "must divide"),
        ("model={positions: rotary, attention_size: 6}", "even head size"),
        ("model.rotary_base=500", "needs model.positions"),
        ("model.rotary_scaling={name: linear, factor: 2}", "needs model.positions"),
        ("model.rotary_scaling.factor=2", "factor has no effect"),
        ("model.rotary_scaling.name=yarn", "needs original_positions"),
        ("model.qk_norm=true", "needs model.norm: rms"),
        ("model.sliding_window=8", "does not slide"),
        ("model={activation: swiglu, gated_ffn: false}", "needs model.gated_ffn"),
        ("training.r_drop=5", "needs model.dropout"),
    ],
)
def test_contradictory_options_are_refused(setting, message):
    with pytest.raises(UserError, match=message):
        tiny_config(setting)
