"""A test cannot stop running without anyone noticing."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests import skips
from tests.helpers import ROOT, environment

SKIPPED_TESTS = """
import pytest

@pytest.fixture
def absent():
    pytest.skip("no reason")

def test_call():
    pytest.skip("no reason")

@pytest.mark.skipif(True, reason="no reason")
def test_mark(): ...

def test_fixture(absent): ...

def test_import():
    pytest.importorskip("a_module_that_does_not_exist")

@pytest.mark.xfail(run=False)
def test_xfail(): ...

@pytest.mark.skipif(True, reason="this host may have an NPU")
def test_hardware(): ...

def test_shared_data():
    pytest.skip("needs a copy of the corpus in ../shared/data/multi30k")
"""


def run_pytest(folder, source, *arguments, ci="true"):
    """Run `source` with the project's settings. Return the process and each test's outcome."""
    (folder / "test_sample.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-c", ROOT / "pyproject.toml", "--rootdir", folder]
    command += ["-p", "tests.skips", "-p", "xdist.plugin", "--junitxml", "results.xml"]
    done = subprocess.run(
        [*command, *arguments, "test_sample.py"],
        cwd=folder,
        env=environment(CI=ci, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"),
        capture_output=True,
        text=True,
    )
    cases = ElementTree.parse(folder / "results.xml").iter("testcase")
    return done, {case.get("name"): case[0].tag for case in cases}


def test_the_rule_is_active_in_this_suite(pytestconfig):
    assert pytestconfig.pluginmanager.is_registered(skips)


@pytest.mark.slow
@pytest.mark.parametrize(("ci", "workers"), [("true", "0"), ("true", "1"), ("", "0")])
def test_only_a_listed_skip_is_allowed(ci, workers, tmp_path):
    done, outcomes = run_pytest(tmp_path, SKIPPED_TESTS, "-n", workers, ci=ci)
    assert done.returncode == pytest.ExitCode.TESTS_FAILED
    assert outcomes == {
        "test_call": "failure",
        "test_mark": "error",
        "test_fixture": "error",
        "test_import": "failure",
        "test_xfail": "error",
        "test_hardware": "skipped",
        "test_shared_data": "failure" if ci else "skipped",
    }


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["0", "1"])
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("pytest.importorskip('a_module_that_does_not_exist')", "This skip is not allowed"),
        ("@pytest.mark.parametrize('case', [])\ndef test_empty(case): ...", "Empty parameter set"),
    ],
    ids=["skipped module", "empty parameter set"],
)
def test_a_test_that_is_lost_at_collection_is_an_error(source, message, workers, tmp_path):
    done, outcomes = run_pytest(tmp_path, f"import pytest\n{source}\n", "-n", workers)
    assert done.returncode in (pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.INTERRUPTED)
    assert list(outcomes.values()) == ["error"]
    assert message in done.stdout
