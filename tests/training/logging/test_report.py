"""Test `report.html` by reading it with an HTML parser."""

import json
import shutil
from html.parser import HTMLParser

import pytest

from tests.helpers import write_lines
from transformer.cli.main import main
from transformer.training.logging.report.curves import _downsample

HOSTILE = '<script>alert(1)</script> & "</td></pre><img src=x> $\\frac$ 鹰'


class Page(HTMLParser):
    """Collect the tags, the linked addresses and the texts of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.addresses = []
        self.texts = []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.addresses += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture
def hostile_run(trained_run, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "<b>run $x^$")
    sample = {"source": HOSTILE, "translation": HOSTILE, "references": [HOSTILE]}
    write_lines(
        run / "samples.jsonl", [json.dumps({"update": 1, "origin": HOSTILE, "samples": [sample]})]
    )
    config = (run / "config.yaml").read_text().replace("seed: 1", "seed: 2")
    (run / "config.yaml").write_text(f"{config}# {HOSTILE} https://me:secret@example.org\n")
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    for row in rows[5:]:
        row.update({"skipped": 1, "loss": None} if "loss" in row else {f"eval/{HOSTILE}/bleu": 1.0})
    write_lines(run / "metrics.jsonl", [*map(json.dumps, rows), '{"update": 9, "lo'])
    return run


def test_training_writes_a_self_contained_report(trained_run):
    page = Page(trained_run / "report.html")
    assert page.tags.count("svg") == 6
    assert all(address.startswith("#") for address in page.addresses)
    text = " ".join(page.texts)
    sample = json.loads((trained_run / "samples.jsonl").read_text().splitlines()[-1])["samples"][1]
    for expected in (
        "Gradient norm",
        "pairs read",
        "hidden_size: 64",
        sample["translation"],
        *sample["references"],
    ):
        assert expected in text
    assert "finished" in page.texts


def test_several_runs_share_the_charts_and_their_text_is_escaped(
    trained_run, hostile_run, tmp_path
):
    output = tmp_path / "both.html"
    assert main(["report", str(trained_run), str(hostile_run), "--output", str(output)]) == 0
    page = Page(output)
    html = output.read_text()
    assert not {"script", "img", "b"} & set(page.tags) and page.texts.count(HOSTILE) == 3
    assert page.tags.count("svg") == 7 and "secret" not in html
    loss = html.split("<figure>")[1]
    assert "#0072b2" in loss and "#d55e00" in loss
    differing = html.split("Where the configs differ")[1].split("<h2>")[0]
    assert ">seed<" in differing and "hidden_size" not in differing


def test_report_refuses_to_overwrite_another_file_or_to_read_a_non_run(
    trained_run, tmp_path, capsys
):
    notes = write_lines(tmp_path / "notes.html", ["mine"])
    assert main(["report", str(trained_run), "--output", str(notes)]) == 2
    assert main(["report", str(tmp_path)]) == 2
    assert notes.read_text() == "mine\n" and "not a run folder" in capsys.readouterr().err


def test_a_long_curve_keeps_its_spikes():
    points = [(update, 99.0 if update == 54321 else 1.0) for update in range(100_000)]
    updates, values = _downsample(points)
    assert len(updates) < 600 and updates[values.argmax()] == 54321
