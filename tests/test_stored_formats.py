"""What earlier releases stored still opens. Never regenerate a fixture: add one beside it.

Release 0.1.0 gives the results in `format_1/expected.json`, which are those of the run `run` and of
its first three exports, and those in `format_1/expected_variants.json`. Each run there has the
config `NAME.yaml`, except for `run`, which has `config.yaml`. Of `wide`, only an export is kept.

`format_3_weights` holds `format_1/run/model` with each narrow type of weights. Its expected results
are those that release 0.1.0 gives for the same values in an fp32 folder.

`format_3_exports` holds exports of the same model, with a stacked cache.

`format_3_checkpoints` holds the checkpoint that two tensor parallel ranks wrote one update after
the end of `format_1/joint`.
"""

import hashlib
import json
import shutil

import pytest

from tests.helpers import ROOT, read_metrics, snapshot
from transformer import Translator, load_config, train
from transformer.cli.main import main

FIXTURES = ROOT / "tests/fixtures"
FORMAT_1 = FIXTURES / "format_1"
# The SHA-256 of the names and contents of each fixture's files. Add entries, but change none.
FIXTURE_DIGESTS = {
    "format_1": "ea88a9545716ab3f9eacb7bd2b29b76e2f1e7b6bacfcc5b270998efaf599e110",
    "format_3_checkpoints": "324ac811fe60bd6dd0c5d6f233e1bb2df078ae4db0eec616247f937d36251488",
    "format_3_exports": "52e9f8b1a3d2763c5cc8c68a9436c9e6ab93b0b70a119c0d88024876c894a6c3",
    "format_3_weights": "bd7c6563cea7dca1754f72dc80df9c5c412411c0a48627072a9d18974cda755c",
}
CONFIG_OF_RUN = {"run": "config.yaml", "joint": "joint.yaml", "lora": "lora.yaml"}


def expected_results(name):
    results = json.loads((FORMAT_1 / "expected.json").read_bytes())
    variants = json.loads((FORMAT_1 / "expected_variants.json").read_bytes())
    return {**results, **variants.get(name, {})}


def assert_gives_results(model, expected, can_score=True, tolerance=1e-4, precision="auto"):
    translator, sources = Translator.load(model, precision=precision), expected["sources"]
    log_probs = pytest.approx(expected["log_probs"], abs=tolerance)
    best = [ranked[0] for ranked in translator.translate_n_best(sources, 1, tag="<zh>")]
    assert [translation.text for translation in best] == expected["translations"]
    assert [translation.log_prob for translation in best] == log_probs
    if can_score:
        assert translator.score(sources, expected["translations"], tag="<zh>") == log_probs


@pytest.fixture
def copy(tmp_path):
    """A copy of the fixture that a test may change."""
    return shutil.copytree(FORMAT_1, tmp_path / "copy")


def test_no_fixture_is_changed_or_removed():
    digests = {}
    for fixture in FIXTURES.glob("format_*"):
        digest = hashlib.sha256()
        for path, content in snapshot(fixture).items():
            digest.update(f"{path.relative_to(fixture)} {len(content)}\n".encode() + content)
        digests[fixture.name] = digest.hexdigest()
    assert digests == FIXTURE_DIGESTS


@pytest.mark.parametrize(
    "name",
    [
        "run",
        "run/model",
        "joint/model",
        "joint/average",
        "joint/snapshots/update-00000200.safetensors",
        "lora/model",
        "lora/start",
        "joint/export-hf",
        "run/export-onnx",
        "wide-onnx-int8",
        "run/export",
        "run/export-search",
        "run/export-fixed-sizes",
        "run/export-fp16-weights",
        pytest.param("run/export-fp16", marks=pytest.mark.exhaustive),
        pytest.param("run/export-search-fixed-sizes", marks=pytest.mark.exhaustive),
    ],
)
def test_a_stored_model_gives_the_same_results(name):
    # Processors round differently where the products are in fp16 or int8.
    tolerance = 5e-3 if name.endswith(("fp16", "int8")) else 1e-4
    assert_gives_results(FORMAT_1 / name, expected_results(name), "search" not in name, tolerance)


@pytest.mark.parametrize("weight_type", ["int8", "bf16", "fp16"])
def test_a_model_with_narrow_weights_gives_the_same_results(weight_type):
    folder = FIXTURES / "format_3_weights"
    expected = json.loads((folder / "expected.json").read_bytes())[weight_type]
    assert_gives_results(folder / weight_type, expected, precision="fp32")


@pytest.mark.parametrize("name", ["mindir", "mindir-int8", "onnx-int8"])
def test_an_export_with_a_stacked_cache_gives_the_same_results(name):
    expected = expected_results("run")
    if name.endswith("int8"):
        expected = json.loads((FIXTURES / "format_3_weights/expected.json").read_bytes())["int8"]
    tolerance = 5e-3 if name == "onnx-int8" else 1e-4  # ONNX also rounds the activations.
    assert_gives_results(FIXTURES / "format_3_exports" / name, expected, tolerance=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "last_update"), [("run", 200), ("joint", 200), ("lora", 20)])
def test_a_stored_run_goes_on_as_it_would_have(name, last_update, copy):
    expected, before = expected_results(name), read_metrics(copy / name)
    limit = last_update + len(expected["next_losses"])
    overrides = [f"training.max_updates={limit}", "training.log_every=1"]
    train(load_config(copy / CONFIG_OF_RUN[name], overrides))
    rows = read_metrics(copy / name)
    assert rows[: len(before)] == before  # Training from the start would give other `seconds`.
    losses = [row["loss"] for row in rows[len(before) :]]
    assert losses == pytest.approx(expected["next_losses"], rel=1e-4)
    if name != "run":  # In `joint`, only validation sees the moving average of the weights.
        validation = read_metrics(copy / name, "valid_loss")[-1]
        assert validation["valid_loss"] == pytest.approx(expected["next_valid_loss"], rel=1e-4)


@pytest.mark.slow
def test_a_stored_checkpoint_of_a_split_model_resumes_on_one_rank(copy):
    checkpoints = copy / "joint/checkpoints"
    shutil.copytree(FIXTURES / "format_3_checkpoints", checkpoints, dirs_exist_ok=True)
    before = read_metrics(copy / "joint")
    train(load_config(copy / "joint.yaml", ["training={max_updates: 203, log_every: 1}"]))
    rows = read_metrics(copy / "joint")[len(before) :]
    assert [row["update"] for row in rows] == [202, 203]
    expected = expected_results("joint")["next_losses"][1:]
    assert [row["loss"] for row in rows] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", CONFIG_OF_RUN)
def test_stored_prepared_data_is_used_and_not_made_again(name, copy, capsys):
    def modification_times():
        files = (copy / name / "data").iterdir()
        return {file.name: file.stat().st_mtime_ns for file in files if file.suffix != ".json"}

    before = modification_times()
    assert main(["prepare", "--config", str(copy / CONFIG_OF_RUN[name]), "--json"]) == 0
    stored_report = json.loads((FORMAT_1 / name / "data/report.json").read_bytes())
    assert json.loads(capsys.readouterr().out).items() >= stored_report.items()
    assert modification_times().items() >= before.items()


def test_stored_checkpoints_give_the_same_average(copy, tmp_path):
    arguments = ["--config", copy / "joint.yaml", "--last", 2, "--output", tmp_path / "average"]
    assert main(["average", *map(str, arguments)]) == 0
    assert_gives_results(tmp_path / "average", expected_results("joint/average"))


def test_a_stored_run_has_a_report(tmp_path):
    assert main(["report", str(FORMAT_1 / "run"), "--output", str(tmp_path / "report.html")]) == 0
    assert "two cats" in (tmp_path / "report.html").read_text(encoding="utf-8")
