"""What earlier releases stored still opens. Never regenerate a fixture: add one beside it."""

import json
import shutil
from pathlib import Path

import pytest

from tests.helpers import read_metrics
from transformer import Translator, load_config, train

FIXTURES = sorted((Path(__file__).parent / "fixtures").glob("format_*"))

FOLDERS = sorted(
    folder
    for one in FIXTURES
    for name in ("model", "export*")
    for folder in one.glob(f"run/{name}")
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda one: f"{one.parents[1].name} {one.name}")
def test_a_stored_model_gives_the_same_results(folder):
    fixture = folder.parents[1]
    expected = json.loads((fixture / "expected.json").read_text())
    translator = Translator.load(folder)
    assert translator.translate(expected["sources"], tag="<zh>") == expected["translations"]
    if folder.name != "export-search":  # which cannot score
        scores = translator.score(expected["sources"], expected["translations"], tag="<zh>")
        assert scores == pytest.approx(expected["log_probs"], abs=1e-3)


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda one: one.name)
def test_a_stored_run_goes_on_as_it_would_have(fixture, tmp_path):
    folder = shutil.copytree(fixture, tmp_path / "copy")
    expected = json.loads((fixture / "expected.json").read_text())["next_losses"]
    train(load_config(folder / "config.yaml", [f"training.max_updates={200 + len(expected)}"]))
    losses = [row["loss"] for row in read_metrics(folder / "run") if row["update"] > 200]
    assert losses == pytest.approx(expected, rel=1e-4)
