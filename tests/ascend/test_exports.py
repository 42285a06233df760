"""Make and run step exports over the NPU emulator, and compare them with the CPU."""

import pytest

from tests.ascend.test_commands import SOURCES, run, translate
from tests.export.variants import exported
from tests.npu_emulator import read_log, unavailable_reason
from transformer import Translator, UserError
from transformer.model.saved_model import open_model

pytestmark = [
    pytest.mark.slow,
    pytest.mark.exhaustive,
    pytest.mark.skipif(bool(unavailable_reason()), reason=unavailable_reason() or ""),
]


def export_on(chip, precision, model, folder):
    flags = ["--model", model, "--device", "ascend", "--precision", precision, "--batch-size", "4"]
    run(chip, "mindseq", "export", *flags, "--output", folder / "export", cwd=folder)
    return folder / "export"


@pytest.mark.parametrize(("chip", "precision"), [("a2", "bf16"), ("910a", "int8")])
def test_an_export_from_a_chip_translates_there(trained_run, translator, tmp_path, chip, precision):
    folder = export_on(chip, precision, trained_run, tmp_path)
    assert open_model(folder).description["precision"] == precision
    assert translate(chip, folder, tmp_path) == translator.translate(SOURCES)


@pytest.mark.parametrize(
    ("chip", "operator"), [("a2", "aclnnQuantMatmulV4"), ("310p", "aclnnWeightQuantBatchMatmulV2")]
)
def test_an_int8_export_uses_the_operator_of_its_chip(
    trained_run, translator, tmp_path, chip, operator
):
    folder = export_on(chip, "int8", trained_run, tmp_path)
    assert translate(chip, folder, tmp_path) == translator.translate(SOURCES)
    assert operator in {launch["name"] for launch in read_log(tmp_path / "calls").launches}
    with pytest.raises(UserError, match="int8 matmul, which does not run on"):
        Translator.load(folder)


def test_an_int8_export_from_the_cpu_translates_on_an_a2(trained_run, translator, tmp_path):
    folder = exported(trained_run, "--precision int8 --batch-size 4", tmp_path)
    assert translate("a2", folder, tmp_path) == translator.translate(SOURCES)
