"""Create or update the checkout's `.venv`. `setup.sh` runs this script with a supported Python.

If that Python already has MindSpore, the venv uses that MindSpore and never replaces it. If the
host has CANN, the venv also gets the packages that CANN's Python code imports.
"""

from __future__ import annotations

import argparse
import fcntl
import importlib.util
import os
import runpy
import shlex
import site
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"


def main() -> int:
    parser = argparse.ArgumentParser(prog="setup.sh", description=__doc__)
    parser.add_argument(
        "--dev", action="store_true", help="also install the packages for tests and benchmarks"
    )
    parser.add_argument(
        "--wheels",
        default=os.environ.get("MINDSEQ_WHEELS"),
        help="install offline from this folder of wheels (default: wheels/, if it exists)",
    )
    options = parser.parse_args()
    wheels = options.wheels or (str(ROOT / "wheels") if (ROOT / "wheels").is_dir() else None)
    if wheels and not Path(wheels).is_dir():
        return fail(f"{wheels} is not a folder of wheels.")
    requirements_files = ["requirements.txt"]
    if options.dev:
        requirements_files.append("requirements-dev.txt")
    if all(map(is_installed, requirements_files)):
        return 0
    VENV.mkdir(exist_ok=True)
    with (VENV / "setup.lock").open("w") as lock:  # Several machines may share this checkout.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if Path(sys.prefix).resolve() != VENV.resolve() and not create_venv():
            return fail(f"{sys.executable} cannot create a venv. Install the python3-venv package.")
        for name in requirements_files:
            if not is_installed(name) and not install(name, wheels):
                return fail(
                    f"pip could not install {name}. Its error is shown above. If this machine has "
                    "no network, pass --wheels FOLDER to scripts/setup.sh (see docs/ascend.md)."
                )
    return 0


def create_venv() -> bool:
    """Create the venv, and return whether that succeeded.

    If the host's Python has MindSpore, make the host's packages visible in the venv.
    """
    log(f"Creating {VENV} with Python {sys.version.split()[0]}.")
    if subprocess.call([sys.executable, "-m", "venv", str(VENV)]):
        PYTHON.unlink(missing_ok=True)  # Otherwise the next run would use the broken venv.
        return False
    if (mindspore := importlib.util.find_spec("mindspore")) and mindspore.origin:
        log(f"Using the MindSpore that is installed in {Path(mindspore.origin).parent}.")
        # Unlike --system-site-packages, this also works if the host's Python is in a venv.
        folders = [site.getusersitepackages(), *site.getsitepackages()]
        lines = [
            f"import site; site.addsitedir({folder!r})\n"
            for folder in folders
            if folder in sys.path
        ]
        # Python reads .pth files in alphabetical order. This one comes last, so the checkout is
        # found before any mindseq that is installed on the host.
        (site_packages() / "zz_host_packages.pth").write_text("".join(lines))
    return True


def install(name: str, wheels: str | None) -> bool:
    """Install the requirements file `name` into the venv, and return whether that succeeded."""
    requirements = read_requirements(name)
    if run_in_venv("import importlib.util as u; print(bool(u.find_spec('mindspore')))") == "True":
        requirements = [line for line in requirements if not line.startswith("mindspore")]
    if wheels:
        log(f"Installing {name} from {wheels}.")
    else:
        log(f"Installing {name}. This can take several minutes.")
    offline = ["--no-index", "--find-links", wheels] if wheels else []
    pip = [str(PYTHON), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    if subprocess.call([*pip, *offline, *requirements], stdout=sys.stderr):
        return False
    link_checkout()
    (VENV / name).write_text(stamp(name))
    return True


def read_requirements(name: str) -> list[str]:
    """Return the lines of the requirements file `name`, and the needs of the host's CANN.

    Every call of pip gets CANN's needs, so that no later package can bring NumPy 2 back.
    """
    requirements = (ROOT / name).read_text().splitlines()
    cann = runpy.run_path(str(ROOT / "transformer" / "runtime" / "cann.py"))
    if version := cann["installed_version"]():
        requirements += (ROOT / "requirements-cann.txt").read_text().splitlines()
        if cann["needs_numpy_1"](version):
            requirements.append("numpy<2")
    return requirements


def link_checkout() -> None:
    """Install this checkout as `pip install -e .` would, but without any build tools.

    A host without a network may not have the build tools.
    """
    (site_packages() / "mindseq.pth").write_text(f"{ROOT}\n")
    program = "import sys; del sys.path[0]; from transformer.cli.main import main; sys.exit(main())"
    script = VENV / "bin" / "mindseq"
    script.write_text(f'#!/bin/sh\nexec {shlex.join([str(PYTHON), "-c", program])} "$@"\n')
    script.chmod(0o755)


def is_installed(name: str) -> bool:
    """Return whether an earlier run installed all that the requirements file `name` needs now."""
    if not (PYTHON.exists() and (VENV / name).is_file()):
        return False
    # The record has more lines if it was written in a shell that had sourced CANN's set_env.sh.
    return set(stamp(name).splitlines()) <= set((VENV / name).read_text().splitlines())


def stamp(name: str) -> str:
    """Return the text that records an installation of the requirements file `name`."""
    return "\n".join([f"# {ROOT} {sys.version_info[:2]}", *read_requirements(name), ""])


def site_packages() -> Path:
    """Return the venv's site-packages folder."""
    return Path(run_in_venv("import sysconfig; print(sysconfig.get_path('purelib'))"))


def run_in_venv(code: str) -> str:
    """Run Python code in the venv, and return what it prints."""
    return subprocess.check_output([str(PYTHON), "-c", code], text=True).strip()


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def fail(message: str) -> int:
    """Print an error message, and return the exit status for it."""
    log(f"error: {message}")
    return 2


if __name__ == "__main__":
    sys.exit(main())
