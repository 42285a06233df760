"""Model folders whose matmul weights are stored in int8, bf16 or fp16."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.translation.tiny_models import save_tiny_model
from transformer import UserError
from transformer.cli.main import main
from transformer.model.saved_model import open_model, save_model

TORCH_TYPES = {"int8": torch.int8, "bf16": torch.bfloat16, "fp16": torch.float16}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("original") / "model")


def imported(source, folder, *flags):
    assert main(["import", str(source), "--output", str(folder), *flags]) == 0
    return folder


def description_of(folder):
    return json.loads((folder / "model.json").read_text())


@pytest.mark.parametrize("weight_type", TORCH_TYPES)
def test_the_safetensors_library_reads_the_same_narrow_weights(original, tmp_path, weight_type):
    folder = imported(original, tmp_path / "narrow", "--weights", weight_type)
    stored = open_model(folder)
    assert (stored.weight_type, stored.description["format_version"]) == (weight_type, 3)
    tensors = load_file(folder / "model.safetensors")
    for name, weight in load_file(original / "model.safetensors").items():
        is_narrow = weight.ndim == 2 and name.endswith(("weight", "_embedding"))
        assert tensors[name].dtype == (TORCH_TYPES[weight_type] if is_narrow else torch.float32)
        if tensors[name].dtype == torch.int8:
            scales = tensors[f"{name}.scales"][:, None]
            expected = tensors[name] * scales
            assert ((expected - weight).abs() <= 0.501 * scales).all()
        else:
            expected = weight.to(tensors[name].dtype).float()
        assert stored.read_weights()[name].dtype == np.float32
        np.testing.assert_array_equal(stored.read_weights()[name], expected.numpy())


@pytest.mark.parametrize("weight_type", TORCH_TYPES)
def test_widening_and_narrowing_again_gives_the_same_file(original, tmp_path, weight_type):
    narrow = imported(original, tmp_path / "narrow", "--weights", weight_type)
    wide = imported(narrow, tmp_path / "wide", "--weights", "fp32")
    assert description_of(wide)["format_version"] == 1
    assert "weight_type" not in description_of(wide)
    again = imported(wide, tmp_path / "again", "--weights", weight_type)
    unchanged = imported(narrow, tmp_path / "unchanged")
    assert description_of(again) == description_of(unchanged) == description_of(narrow)


def test_a_value_that_is_too_large_for_fp16_is_named(original, tmp_path, capsys):
    stored = open_model(original)
    weights = dict(stored.read_weights())
    weights["decoder.layers.0.feed_forward.down.weight"][3, 1] = -70000
    save_model(tmp_path / "large", stored.card, weights)
    output = tmp_path / "fp16"
    assert main(["import", str(tmp_path / "large"), "--weights=fp16", f"--output={output}"]) == 2
    assert (
        "decoder.layers.0.feed_forward.down.weight has the value -70000" in capsys.readouterr().err
    )
    imported(tmp_path / "large", output, "--weights", "bf16")  # The failure left no files there.


@pytest.mark.parametrize(
    ("actual", "claimed", "message"),
    [
        ("fp16", "bf16", "is F16, but the model's description says bf16"),
        ("fp32", "int8", r"\.scales is missing"),
        ("int8", "fp32", r"\.scales does not belong"),
        ("int8", "int4", "damaged.*weight_type"),
    ],
)
def test_a_description_with_the_wrong_type_is_refused(original, tmp_path, actual, claimed, message):
    folder = imported(original, tmp_path / "model", "--weights", actual)
    (folder / "model.json").write_text(
        json.dumps({**description_of(folder), "weight_type": claimed})
    )
    with pytest.raises(UserError, match=message):
        open_model(folder).read_weights()


@pytest.mark.parametrize("flags", [["--precision=int8"], ["--set=training.precision=int8"]])
def test_training_refuses_int8(flags, tmp_path, capsys):
    assert main(["train", "--run-dir", str(tmp_path), *flags]) == 2
    assert "int8 is only for inference" in capsys.readouterr().err
