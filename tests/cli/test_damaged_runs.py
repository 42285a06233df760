"""Tests the commands on a run whose config or metrics are damaged or unusual."""

import json
import shutil

import pytest

from tests.helpers import ROOT, write_lines
from transformer.cli.main import main
from transformer.config.yaml_files import dump_yaml, read_yaml

FIXTURE = ROOT / "tests/fixtures/format_1"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Return a copy of the stored sample run, and make its parent the current folder."""
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "stored"))
    return tmp_path / "stored/run"


@pytest.mark.parametrize("content", ["", "seed: 1\n"])
@pytest.mark.parametrize(
    "command", ["eval --model run", "average --run-dir run --last 1", "eval --config config.yaml"]
)
def test_the_error_names_an_empty_or_truncated_config(run, capsys, command, content):
    (run / "config.yaml").write_text(content)
    assert main(command.split()) == 2
    assert "config.yaml is empty or incomplete" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["train", "prepare", "eval", "export"])
def test_an_empty_config_of_a_run_is_refused_instead_of_giving_the_defaults(run, capsys, command):
    (run / "config.yaml").write_text("")
    assert main([command, "--config", "run/config.yaml"]) == 2
    assert "config.yaml is empty or incomplete" in capsys.readouterr().err


@pytest.mark.parametrize("bad_value", ["missing", "text", [1], 10**400])
def test_the_report_leaves_out_fields_that_it_cannot_read(run, capsys, bad_value):
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    training = next(row for row in rows if "loss" in row)
    validation = next(row for row in rows if "valid_loss" in row)
    sample = json.loads((run / "samples.jsonl").read_text())

    def damaged(row):
        for field in row:
            other_fields = {key: value for key, value in row.items() if key != field}
            yield other_fields if bad_value == "missing" else {**other_fields, field: bad_value}

    write_lines(
        run / "metrics.jsonl", map(json.dumps, [*rows, *damaged(training), *damaged(validation)])
    )
    groups = [{**sample, "samples": [entry]} for entry in damaged(sample["samples"][0])]
    write_lines(run / "samples.jsonl", map(json.dumps, [sample, *damaged(sample), *groups]))
    (run / "config.yaml").write_text("")
    assert main(["report", "run"]) == 0
    assert "metrics.jsonl has 7 rows in which a field is missing" in capsys.readouterr().err
    assert f">{validation['bleu']:.2f}<" in (run / "report.html").read_text()


def test_a_run_opens_even_if_it_asks_for_a_fused_kernel_that_its_optimizer_lacks(run):
    (config,) = read_yaml(run / "config.yaml")
    config["training"]["optimizer"] = {"name": "lionw"}
    config["runtime"]["optimizer"] = "fused"
    (run / "config.yaml").write_text(dump_yaml(config))
    for command in (
        "eval --config run/config.yaml",
        "average --config run/config.yaml --last 1",
        "report run",
    ):
        assert main(command.split()) == 0
