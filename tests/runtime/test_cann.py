"""Tests of how the host's CANN is found, and of what is installed and checked for it."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT, write_lines
from tests.test_install import write_wheel
from transformer.doctor import host_checks
from transformer.doctor.report import Mismatch
from transformer.runtime import cann


@pytest.fixture
def install_cann(tmp_path, monkeypatch):
    """Return a function that writes the version file of a CANN toolkit."""
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "cann"))

    def install(line, name="compiler/version.info"):
        path = tmp_path / "cann" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        write_lines(path, ["innerversion=V100R001", line])

    return install


@pytest.mark.parametrize(
    ("name", "line", "version", "conflicts"),
    [
        ("compiler/version.info", "Version=8.2.0.0.201", "8.2.0.0.201", True),
        ("aarch64-linux/ascend_toolkit_install.info", "version=8.5.0", "8.5.0", True),
        ("opp/version.info", "Version=9.0.0", "9.0.0", False),
        ("opp/version.info", "Version=", None, False),
    ],
)
def test_only_cann_8_conflicts_with_numpy_2(install_cann, name, line, version, conflicts):
    install_cann(line, name)
    assert cann.installed_version() == version
    assert bool(cann.numpy_conflict("2.1.0")) == conflicts
    assert cann.numpy_conflict("1.26.4") is None


def test_the_doctor_names_each_problem_of_the_packages(install_cann, tmp_path, monkeypatch):
    install_cann("Version=8.5.0")
    (tmp_path / "te").mkdir()
    write_lines(tmp_path / "te/__init__.py", ["import a_missing_dependency"])
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "hccl", None)
    monkeypatch.setattr(host_checks.ms, "get_context", lambda name: "Ascend")
    monkeypatch.setattr(host_checks.np, "__version__", "2.1.0")
    with pytest.raises(Mismatch, match=r"NumPy below 2.* te, .*a_missing_dependency.* hccl, "):
        host_checks.check_cann_packages()


@pytest.mark.slow
def test_setup_installs_what_cann_needs_once_it_is_found(install_cann, tmp_path):
    checkout = tmp_path / "checkout"
    for folder in ("scripts", "transformer/runtime"):
        shutil.copytree(ROOT / folder, checkout / folder)
    shutil.copy(ROOT / "requirements-cann.txt", checkout)
    write_lines(checkout / "requirements.txt", ["numpy"])
    wheels = checkout / "wheels"
    wheels.mkdir()
    for line in (ROOT / "requirements-cann.txt").read_text().splitlines():
        write_wheel(wheels, re.split("[<>=]", line)[0].replace("-", "_"), "99.0")
    for version in ("1.26.4", "2.99"):
        write_wheel(wheels, "numpy", version)
    # This Python has no packages, so that all of them come from the folder of wheels.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "host"], check=True)

    def set_up():
        variables = {**os.environ, "PYTHON": str(tmp_path / "host/bin/python"), "PYTHONPATH": ""}
        subprocess.run(["bash", checkout / "scripts/setup.sh"], env=variables, check=True)
        return {path.stem for path in checkout.glob(".venv/lib/*/site-packages/*.dist-info")}

    assert {"numpy-2.99", "decorator-99.0"} & set_up() == {"numpy-2.99"}
    install_cann("Version=9.0.0")
    assert {"numpy-2.99", "decorator-99.0", "sympy-99.0"} <= set_up()
    install_cann("Version=8.2.RC1")
    assert {"numpy-2.99", "numpy-1.26.4"} & set_up() == {"numpy-1.26.4"}
