"""Compare ONNX exports with the models that they were made from."""

import subprocess
import sys

import onnx
import pytest

from tests.export.variants import SENTENCES, assert_same_results, exported, saved_variant
from tests.helpers import environment
from transformer import Translator

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "name", ["t5", "bart", "rotary", pytest.param("alibi gpt", marks=pytest.mark.exhaustive)]
)
def test_each_family_gives_the_models_results(translator, tmp_path, name):
    model = saved_variant(name, translator, tmp_path)
    folder = exported(model, "--format onnx")
    for graph in ("encoder", "decoder_step"):
        onnx.checker.check_model(folder / f"{graph}.onnx", full_check=True)
    export = assert_same_results(folder, model)
    pairs = ["We", "We meet"], ["Wir treffen uns", "Wir"]
    assert export.score(*pairs) == pytest.approx(Translator.load(model).score(*pairs), abs=1e-3)


def test_int8_weights_are_small_and_run_in_a_process_without_mindspore(
    trained_run, translator, tmp_path
):
    folder = exported(trained_run, "--format onnx --weights int8", tmp_path)
    size = sum(path.stat().st_size for path in folder.glob("*.onnx"))
    assert size < 0.65 * (trained_run / "model/model.safetensors").stat().st_size
    code = (
        "import sys; sys.modules['mindspore'] = None\n"
        "from transformer.cli.main import main; sys.exit(main())"
    )
    process = subprocess.run(
        [sys.executable, "-c", code, "translate", "--model", folder],
        input="\n".join(SENTENCES),
        capture_output=True,
        text=True,
        env=environment(),
    )
    assert process.returncode == 0, process.stderr
    pairs = zip(process.stdout.splitlines(), translator.translate(SENTENCES))
    assert sum(actual == expected for actual, expected in pairs) >= 194
