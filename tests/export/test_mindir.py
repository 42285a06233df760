"""Test writing, verifying and loading MINDIR exports."""

import json
import shutil
from pathlib import Path

import pytest
from mindspore import Tensor
from mindspore.train import mind_ir_pb2, serialization

from tests.export.variants import assert_same_results, exported, saved_variant
from tests.helpers import mindseq, snapshot
from transformer import Translator, UserError
from transformer.cli.main import main
from transformer.data.sample_task import sample_pairs
from transformer.export import mindir
from transformer.export.folder import ExportWriter
from transformer.export.loading import verified_graph_files
from transformer.model.saved_model import open_model

SOURCES, TARGETS = map(list, zip(*sample_pairs("test")[:200]))
ONE_LAYER = {"encoder_layers": 1, "decoder_layers": 1}


def test_an_export_holds_graphs_and_no_checkpoint(export_folder):
    names = {path.name for path in export_folder.iterdir()}
    graphs = {
        f"{name}.{kind}" for name in ("encoder", "decoder_step") for kind in ("mindir", "cfg")
    }
    assert names == {*graphs, "tokenizer.model", "export.json"}
    step = json.loads((export_folder / "export.json").read_text())["graphs"]["decoder_step"]
    described = [tensor_spec["name"] for tensor_spec in step["inputs"]]
    assert described == ["tokens", "parents", "position", "source_mask", "memory", "cache"]
    stored = mind_ir_pb2.ModelProto.FromString((export_folder / step["file"]).read_bytes())
    assert [graph_input.name for graph_input in stored.graph.input] == described
    for graph in export_folder.glob("*.mindir"):
        content = graph.read_bytes()
        assert b"MatMul" in content and b"Custom" not in content


@pytest.mark.slow
def test_a_moved_export_translates_as_the_model_in_a_fresh_process(export_folder, translator):
    process = mindseq(
        "translate", "--model", export_folder, "--jsonl", stdin="\n".join(SOURCES).encode()
    )
    assert process.returncode == 0, process.stderr
    records = [json.loads(line) for line in process.stdout.splitlines()]
    expected = [best for (best,) in translator.translate_n_best(SOURCES, 1)]
    assert sum(record["text"] == best.text for record, best in zip(records, expected)) >= 199
    assert [record["score"] for record in records] == pytest.approx(
        [best.score for best in expected], abs=1e-3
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

    original = mindir.save_graph

    def write_then_change_the_model(cell, signature, folder, name):
        described = original(cell, signature, folder, name)
        (weight,) = (
            weight for weight in cell.get_parameters() if weight.name == "decoder.norm.gamma"
        )
        weight.set_data(Tensor(weight.asnumpy() * 1.01))
        return described

    monkeypatch.setattr(mindir, "save_graph", write_then_change_the_model)
    assert main(["export", "--model", str(trained_run), "--output", str(folder)]) == 1
    assert "differ from the model" in capsys.readouterr().err
    assert snapshot(folder) == before


@pytest.mark.slow
def test_a_split_fp16_export_with_fixed_sizes_matches_the_model(translator, tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "TOTAL_SAVE", 1)  # MindSpore splits files above 1 kB.
    model = saved_variant("gpt", translator, tmp_path, in_fp16=True)
    folder = exported(
        model, "--weights fp16 --samples 2 --seed 1 --batch-sizes 1 4 --lengths 16 32"
    )
    assert (folder / "decoder_step_variables").is_dir()
    size = sum(path.stat().st_size for path in (folder / "decoder_step_variables").iterdir())
    assert size < 0.6 * (model / "model.safetensors").stat().st_size
    export = assert_same_results(folder, model, beam=2, sample=False)
    with pytest.raises(UserError, match="largest beam is 2, but the request needs 3"):
        export.translate(["a"], samples=3)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["steps", pytest.param("search", marks=pytest.mark.exhaustive)])
def test_an_int8_export_is_small_and_gives_the_results_of_the_rounded_weights(
    translator, tmp_path, form
):
    model = saved_variant("plain", translator, tmp_path, sizes=ONE_LAYER)
    folder = exported(model, f"--precision int8 --form {form}")
    description = open_model(folder).description
    assert (description["format_version"], description["precision"]) == (3, "int8")
    for path in folder.glob("*.mindir"):
        weights = mind_ir_pb2.ModelProto.FromString(path.read_bytes()).graph.parameter
        types = {weight.data_type for weight in weights if len(weight.dims) == 2}
        assert types == {mind_ir_pb2.TensorProto.INT8}
    rounded = tmp_path / "rounded"
    assert main(["import", str(model), "--weights", "int8", "--output", str(rounded)]) == 0
    assert_same_results(folder, rounded)


@pytest.mark.parametrize(
    ("int8", "message"),
    [
        ({"matmul": "w8a8", "kernel": "ascend", "activations": "fp16"}, "NPU's w8a8 int8 matmul"),
        ({"matmul": "weight_only", "kernel": "portable", "activations": "bf16"}, "uses bf16"),
    ],
)
def test_an_int8_export_for_another_chip_is_refused(export_folder, tmp_path, int8, message):
    index = shutil.copytree(export_folder, tmp_path / "export") / "export.json"
    description = {**json.loads(index.read_text()), "precision": "int8", "int8": int8}
    index.write_text(json.dumps(description))
    with pytest.raises(UserError, match=f"{message}.*--precision int8 --device cpu"):
        Translator.load(index.parent)


def test_the_folder_holds_a_complete_export_at_every_moment_of_a_replacement(
    export_folder, tmp_path, monkeypatch
):
    folder = shutil.copytree(export_folder, tmp_path / "export")
    folder_copies = []
    for name in ("encoder_lite.cpp", "encoder_lite_0123abcd.mindir", ".new.0123abcd.partial"):
        (folder / name).touch()

    def copy_folder_after(change):
        def changed(*arguments, **keywords):
            result = change(*arguments, **keywords)
            folder_copies.append(shutil.copytree(folder, tmp_path / str(len(folder_copies))))
            return result

        return changed

    with ExportWriter(folder, open_model(folder).card) as export:
        (export.staging / "search.mindir").write_text("new")
        export.write_description(form="search", graphs={"search": {"file": "search.mindir"}})
        for name in ("unlink", "replace"):
            monkeypatch.setattr(Path, name, copy_folder_after(getattr(Path, name)))
    monkeypatch.undo()
    counts = [len(verified_graph_files(open_model(folder_copy))) for folder_copy in folder_copies]
    assert len(counts) > 5 and counts == [2] * (len(counts) - 1) + [1]
    remaining = {path.name for path in folder.iterdir()}
    assert remaining == {"search.mindir", "tokenizer.model", "export.json", "encoder_lite.cpp"}


def test_a_damaged_graph_is_named(export_folder, tmp_path):
    folder = shutil.copytree(export_folder, tmp_path / "export")
    (folder / "encoder.mindir").write_bytes((folder / "encoder.mindir").read_bytes()[:-9])
    with pytest.raises(UserError, match=r"encoder\.mindir is (missing or )?damaged"):
        Translator.load(folder)


def test_a_changed_tokenizer_file_is_detected(export_folder, tmp_path):
    file = shutil.copytree(export_folder, tmp_path / "export") / "tokenizer.model"
    file.write_bytes(file.read_bytes().replace(b"Montag", b"Mantog"))
    with pytest.raises(UserError, match=r"tokenizer\.model is damaged.*checksum"):
        Translator.load(file.parent)


def test_an_export_in_another_format_is_not_replaced(trained_run, export_folder, capsys):
    assert main(["export", f"--model={trained_run}", "--format=onnx", f"--output={export_folder}"])
    assert "not an export in this format" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "version 99.*Upgrade"),
        ({"format": "air"}, "format 'air'.*Upgrade"),
        ({"form": "sampling"}, "form: 'sampling'.*Upgrade"),
        ({"graphs": {}}, "missing or invalid field: 'encoder'"),
        ({"sizes": {"beam": 1}}, "missing or invalid field: 'batches'"),
    ],
)
def test_a_newer_or_damaged_description_is_explained(export_folder, tmp_path, change, message):
    index = shutil.copytree(export_folder, tmp_path / "export") / "export.json"
    index.write_text(json.dumps({**json.loads(index.read_text()), **change}))
    with pytest.raises(UserError, match=message):
        Translator.load(index.parent)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--weights int8", "takes --weights fp32 or fp16"),
        ("--format hf --precision int8", "--format hf cannot use --precision int8"),
        ("--format onnx --precision fp16", "takes --precision fp32 or int8"),
        ("--format onnx --precision int8 --weights fp32", "Remove --weights fp32"),
        ("--format onnx --device ascend", "always written on the CPU"),
        ("--format onnx --form search", "for --format mindir"),
        ("--lengths 32", "go together"),
        ("--lengths 32 --batch-sizes 0", "batch sizes must be from 1"),
        ("--form search --temperature 2", "exports a beam search"),
    ],
)
def test_conflicting_export_flags_are_refused(trained_run, tmp_path, capsys, flags, message):
    command = ["export", "--model", str(trained_run), "--output", str(tmp_path / "export")]
    assert main([*command, *flags.split()]) == 2
    assert message in capsys.readouterr().err and not any(tmp_path.iterdir())
