"""The commands of the README and the example of docs/cells.md, run over the NPU emulator."""

import json
import shutil
import sys

import numpy as np
import pytest

from tests.helpers import ROOT, TINY, TINY_RUN, blocks, read_metrics, set_flags, write_lines
from tests.npu_emulator import read_log, run_on_emulator, unavailable_reason
from transformer import Translator
from transformer.data.sample_task import sample_pairs

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(unavailable_reason()), reason=unavailable_reason() or ""),
]

FEW_CORES = 8
SHORT_RUN = [
    *TINY_RUN,
    "model.dropout=0.1",
    "training={log_every: 1, validate_every: 100, schedule: {warmup: 1}}",
    "decoding={max_length: 4, batch_size: 64, beam: 2}",
]
SOURCES = [source for source, _ in sample_pairs("valid")[:3]]


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def run(chip, *command, cwd, **options):
    """Run a command over the emulator, check that it used the NPU, and return the process."""
    process = run_on_emulator(chip, *command, cwd=cwd, log=cwd / "calls", **options)
    assert process.returncode == 0, process.stdout + process.stderr
    assert read_log(cwd / "calls", 0 if (cwd / "calls.rank0").exists() else None).launches
    return process


def train(chip, folder, updates):
    flags = set_flags([*SHORT_RUN, f"training.max_updates={updates}"])
    command = ["python", ROOT / "train.py", "--config", ROOT / "config/base.yaml", *flags]
    return run(chip, *command, cwd=folder, cores=FEW_CORES)


def translate(chip, model, folder):
    output = folder / "translations.txt"
    flags = ["--model", model, "--input", write_lines(folder / "sources.txt", SOURCES)]
    run(chip, "mindseq", "translate", *flags, "--output", output, cwd=folder)
    return output.read_text().splitlines()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Return a function that gives the folder where `train.py` made two updates on a chip."""
    folders = {}

    def folder_for(chip):
        if chip not in folders:
            folders[chip] = tmp_path_factory.mktemp(chip)
            train(chip, folders[chip], 2)
        return folders[chip]

    return folder_for


@pytest.mark.parametrize("chip", ["910a", exhaustive("a2")])
def test_training_learns_and_validates_on_a_host_with_few_cores(trained, chip):
    folder = trained(chip) / "runs/base"
    first, second = (row["loss"] for row in read_metrics(folder))
    (validation,) = read_metrics(folder, "valid_loss")
    assert validation["valid_loss"] < first and second < first


@pytest.mark.exhaustive
@pytest.mark.parametrize("chip", ["910a", "a2"])
def test_a_run_resumes(trained, chip, tmp_path):
    shutil.copytree(trained(chip) / "runs", tmp_path / "runs")
    assert "Resuming after update 2" in train(chip, tmp_path, 4).stderr
    rows = read_metrics(tmp_path / "runs/base")
    assert [row["update"] for row in rows] == [1, 2, 3, 4]
    assert rows[2]["loss"] < rows[1]["loss"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("chip", ["910a", "a2"])
def test_the_script_trains_on_two_ranks_with_a_suite(chip, tmp_path):
    # The script sets up a .venv, so it runs in a copy. That venv sees the packages of this Python.
    ignored = shutil.ignore_patterns(".*", "runs", "wheels", "tests", "__pycache__")
    checkout = shutil.copytree(ROOT, tmp_path / "checkout", ignore=ignored)
    (checkout / "wheels").mkdir()
    pairs = write_lines(tmp_path / "pairs.tsv", map("\t".join, sample_pairs("valid")[:3]))
    suite = f"evaluation.tasks={{mine: {{name: translation, tsv: {pairs}}}}}"
    flags = set_flags([*SHORT_RUN, "training.max_updates=2", suite])
    script = checkout / "scripts/run_distribute_train_ascend.sh"
    process = run(chip, "bash", script, *flags, cwd=tmp_path, variables={"PYTHON": sys.executable})
    assert "2 of 2 rank(s) on ascend" in process.stderr
    (validation,) = read_metrics(tmp_path / "runs/base", "valid_loss")
    assert any("mine" in name for name in validation)
    first, second = (read_log(tmp_path / "calls", rank).collectives for rank in range(2))
    assert first and [call["bytes"] for call in first] == [call["bytes"] for call in second]


@pytest.mark.exhaustive
@pytest.mark.parametrize("chip", ["910a", "a2"])
def test_eval_and_translate_agree_with_the_cpu(trained_run, translator, chip, tmp_path):
    expected = translator.translate(SOURCES)
    assert translate(chip, trained_run, tmp_path) == expected
    pairs = write_lines(tmp_path / "pairs.tsv", map("\t".join, zip(SOURCES, expected)))
    flags = ["--model", trained_run, "--tsv", pairs]
    assert "100.0" in run(chip, "python", ROOT / "eval.py", *flags, cwd=tmp_path).stdout


@pytest.mark.parametrize(
    ("chip", "flags"),
    [
        ("910a", ["--precision", "fp16"]),
        exhaustive("a2", ["--precision", "fp16"]),
        exhaustive("910a", ["--device", "ascend"]),
    ],
)
def test_an_export_translates_on_a_310p(trained, chip, flags, tmp_path):
    shutil.copytree(trained(chip) / "runs", tmp_path / "runs")
    # Without --device, the export is made on the CPU, so the log has no launches to check.
    process = run_on_emulator(chip, "python", ROOT / "export.py", *flags, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    expected = Translator.load(tmp_path / "runs/base").translate(SOURCES)
    assert translate("310p", tmp_path / "runs/base/export", tmp_path) == expected


@pytest.mark.exhaustive
@pytest.mark.parametrize(("chip", "ranks"), [("910a", []), ("a2", ["--ranks", "2"])])
def test_the_doctor_passes(chip, ranks, tmp_path):
    flags = ["--device", "ascend", "--json", *ranks]
    printed = run(chip, "mindseq", "doctor", *flags, cwd=tmp_path, variables={"TMPDIR": tmp_path})
    report, _ = json.JSONDecoder().raw_decode(printed.stdout[printed.stdout.index("{\n") :])
    passed = {check["name"] for check in report["checks"] if check["status"] == "passed"}
    assert {"CANN's Python packages", "hashed dropout", "updates", "overflow"} <= passed
    assert ({"weight-only int8 matmul", "W8A8 int8 matmul"} <= passed) == (chip == "a2")
    assert ("data parallel updates" in passed) == bool(ranks)
    assert ("all-gather and reduce-scatter" in passed) == bool(ranks)


BEFORE_THE_EXAMPLE = """
import mindspore as ms
from tests.helpers import lay_out, packed_rows, random_pairs

ms.set_context(mode=ms.{mode})
pairs = random_pairs(4)
columns = [[array] * 8 for array in lay_out(pairs, packed_rows(pairs), (4, 16))]
dataset = ms.dataset.NumpySlicesDataset(tuple(columns), shuffle=False)
"""
AFTER_THE_EXAMPLE = """
import numpy as np

before = transformer.TransformerNetworkWithLoss(config).transformer.export_weights()
after = network.transformer.export_weights()
np.save("changes.npy", [np.abs(after[name] - before[name]).max() for name in before])
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", ["GRAPH_MODE", "PYNATIVE_MODE"])
@pytest.mark.parametrize("chip", ["910a", "a2"])
def test_the_example_of_the_cells_trains_on_a_host_with_few_cores(chip, mode, tmp_path):
    example = blocks("cells.md", "python")[0]
    example = example.replace('"config/base.yaml"', f"{str(ROOT / 'config/base.yaml')!r}, {TINY}")
    script = tmp_path / "script.py"
    script.write_text(BEFORE_THE_EXAMPLE.format(mode=mode) + example + AFTER_THE_EXAMPLE)
    run(chip, "python", script, cwd=tmp_path, cores=FEW_CORES)
    # The eight batches make two updates, and Adam moves a weight by up to 1e-3 in each.
    assert np.load(tmp_path / "changes.npy").max() == pytest.approx(2e-3, rel=0.05)
