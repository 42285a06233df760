"""Inference on two tensor parallel ranks, each of which has its own card of the NPU emulator."""

import json

import numpy as np
import pytest

from tests.npu_emulator import read_log, run_on_emulator, unavailable_reason
from tests.translation.test_tensor_parallel import SOURCES, TWO_RANKS, save_random_model
from transformer import Translator

pytestmark = [
    pytest.mark.slow,
    pytest.mark.exhaustive,
    pytest.mark.skipif(bool(unavailable_reason()), reason=unavailable_reason() or ""),
]


@pytest.mark.parametrize(("precision", "weight_type"), [("fp16", "fp32"), ("int8", "int8")])
def test_two_cards_translate_as_the_cpu_does(precision, weight_type, tmp_path):
    model = save_random_model(
        tmp_path / "model", weight_type=weight_type, encoder_layers=1, hidden_size=64, ffn_size=64
    )
    flags = ["--model", model, "--precision", precision, "--max-length", 4, "--jsonl", *TWO_RANKS]
    stdin, log = "\n".join(SOURCES[:2]), tmp_path / "calls"
    done = run_on_emulator("a2", "mindseq", "translate", *flags, stdin=stdin, cwd=tmp_path, log=log)
    assert done.returncode == 0, done.stderr

    actual = [json.loads(line) for line in done.stdout.splitlines()]
    whole = Translator.load(model, "cpu", "fp32")
    expected = [n_best[0] for n_best in whole.translate_n_best(SOURCES[:2], 1, max_length=4)]
    assert [entry["text"] for entry in actual] == [entry.text for entry in expected]
    scores = [entry["score"] for entry in actual]
    np.testing.assert_allclose(scores, [entry.score for entry in expected], 2e-2)
    for rank in range(2):
        calls = read_log(log, rank)
        assert any("AllReduce" in call["name"] for call in calls.collectives)
        assert {call["ranks"] for call in calls.collectives} == {2}
        assert any("Quant" in name for name in calls.histogram()) == (precision == "int8")
