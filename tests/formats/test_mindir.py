import json
import shutil

import pytest
from mindspore import Tensor

from tests.helpers import mindseq, snapshot
from transformer import Translator, UserError
from transformer.cli.main import main
from transformer.data.sample_task import sample_pairs
from transformer.formats import mindir

SOURCES, TARGETS = map(list, zip(*sample_pairs("test")[:200]))


def test_an_export_holds_graphs_and_no_checkpoint(export_folder):
    names = {path.name for path in export_folder.iterdir()}
    assert names == {"encoder.mindir", "decoder_step.mindir", "tokenizer.model", "export.json"}
    step = json.loads((export_folder / "export.json").read_text())["graphs"]["decoder_step"]
    assert [port["name"] for port in step["inputs"][:3]] == ["tokens", "parents", "position"]
    assert len({port["name_in_graph"] for port in step["inputs"]}) == 4 + 2 * 2 * 2
    for graph in export_folder.glob("*.mindir"):
        content = graph.read_bytes()
        assert b"MatMul" in content and b"Custom" not in content


@pytest.mark.slow
def test_a_moved_export_translates_as_the_model_in_a_fresh_process(export_folder, translator):
    done = mindseq(
        "translate", "--model", export_folder, "--jsonl", stdin="\n".join(SOURCES).encode()
    )
    assert done.returncode == 0, done.stderr
    exported = [json.loads(line) for line in done.stdout.splitlines()]
    expected = [best for (best,) in translator.translate_n_best(SOURCES, 1)]
    assert sum(one["text"] == to.text for one, to in zip(exported, expected)) >= 199
    assert [one["score"] for one in exported] == pytest.approx(
        [to.score for to in expected], abs=1e-3
    )


def test_an_export_scores_as_the_training_graph(export_folder, translator):
    sources, targets = SOURCES[:40], TARGETS[:20] + TARGETS[100:120]
    expected = translator.score(sources, targets)
    assert Translator.load(export_folder).score(sources, targets) == pytest.approx(
        expected, abs=1e-3
    )


@pytest.mark.slow
def test_graphs_that_disagree_with_the_model_replace_nothing(
    trained_run, export_folder, tmp_path, monkeypatch, capsys
):
    folder = shutil.copytree(export_folder, tmp_path / "export")
    before = snapshot(folder)

    original = mindir._write_graph

    def write_then_change_the_model(cell, signature, folder, name):
        described = original(cell, signature, folder, name)
        weight = cell.model.decoder.norm.gamma
        weight.set_data(Tensor(weight.asnumpy() * 1.01))
        return described

    monkeypatch.setattr(mindir, "_write_graph", write_then_change_the_model)
    assert main(["export", "--model", str(trained_run), "--output", str(folder)]) == 1
    assert "differ from the model" in capsys.readouterr().err
    assert snapshot(folder) == before


def test_a_damaged_graph_is_named(export_folder, tmp_path):
    folder = shutil.copytree(export_folder, tmp_path / "export")
    (folder / "encoder.mindir").write_bytes((folder / "encoder.mindir").read_bytes()[:-9])
    with pytest.raises(UserError, match=r"encoder\.mindir is missing or damaged"):
        Translator.load(folder)
