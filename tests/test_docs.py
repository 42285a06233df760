import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from scripts import config_reference
from tests.helpers import (
    ROOT,
    TINY_RUN,
    blocks,
    environment,
    free_port,
    mindseq,
    read_metrics,
    set_flags,
)
from transformer import load_config

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def test_the_reference_is_that_of_todays_schema():
    assert config_reference.PAGE.read_text() == config_reference.reference(), (
        "Run scripts/config_reference.py"
    )


@pytest.mark.parametrize("page", ["recipes.md", "evaluation.md"])
def test_the_example_configs_load(page, tmp_path):
    (tmp_path / "example.yaml").write_text(blocks(page, "yaml")[0])
    config = load_config(tmp_path / "example.yaml")
    assert config.callbacks or config.evaluation.gauntlet


@pytest.mark.slow
def test_the_example_of_a_users_own_parts_runs_on_two_ranks(tmp_path):
    for name, language in (("my_parts.py", "python"), ("mine.yaml", "yaml")):
        (tmp_path / name).write_text(blocks("extending.md", language)[0])
    others = ["training.moving_average=0.5", "callbacks.optimizer_monitor={every: 10}"]
    others += ["tasks={few: {name: schema, jsonl: few.jsonl}}"]
    (tmp_path / "few.jsonl").write_text(
        '{"context_options": ["one", "two"], "continuation": "eins", "gold": 0}'
    )
    launch = ["launch", "--config", "mine.yaml", "--device", "cpu", "--ranks", 2]
    done = mindseq(*launch, *set_flags([*TINY_RUN, *others]), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    *before, last = read_metrics(tmp_path / "runs/mine", "perplexity")
    assert last["perplexity"] < 200 and all(row["perplexity"] >= 200 for row in before)
    assert last["update"] < 600 and "eval/few/0-shot/accuracy" in last
    rate = read_metrics(tmp_path / "runs/mine")[0]["learning_rate"]
    assert rate == pytest.approx(0.3 * 0.5 ** (4 * 9 / 600))


@pytest.mark.slow
def test_the_tutorial_runs_as_typed(tmp_path):
    script = "".join(blocks("tutorial.md", "bash")).replace("8000", str(free_port()))
    script = f"trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n{script}wait $!"
    programs = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = environment(PATH=programs, no_proxy="127.0.0.1")
    done = subprocess.run(
        ["bash", "-ec", script], cwd=tmp_path, env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    last_two = ["Am Freitag kaufen wir fünf neue Lampen.", *blocks("tutorial.md", "json")]
    assert done.stdout.splitlines()[-2:] == [line.strip() for line in last_two]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        if anchor:
            titles = re.findall("^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in titles]


def test_the_readme_alone_says_what_has_run_on_an_npu():
    having = [page.name for page in PAGES if "## What has run on an NPU" in page.read_text()]
    assert having == ["README.md"]
    assert "README.md#what-has-run-on-an-npu" in (ROOT / "docs/ascend.md").read_text()
