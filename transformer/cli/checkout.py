"""Lets `python train.py` work in a git checkout, even if the dependencies are not installed.

This module must therefore import only the standard library at its top level.
"""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

_REQUIRED_MODULES = (
    "matplotlib",
    "mindspore",
    "psutil",
    "pydantic",
    "sacrebleu",
    "safetensors",
    "sentencepiece",
    "tqdm",
    "yaml",
)


def run_script(command: str, script: str) -> int:
    """Run `mindseq <command>`. If a package is missing, set up `.venv` and run the script there."""
    root = Path(script).resolve().parent
    missing = [name for name in _REQUIRED_MODULES if importlib.util.find_spec(name) is None]
    if not missing:
        from transformer.cli.main import main

        return main([command, *sys.argv[1:]])
    if Path(sys.prefix).resolve() == (root / ".venv").resolve():
        print(
            f"error: .venv lacks {missing[0]}. Delete .venv and run the command again.",
            file=sys.stderr,
        )
        return 2
    # If PYTHON is empty, setup.sh looks for a supported Python.
    is_supported = (3, 9) <= sys.version_info[:2] <= (3, 12)
    environment = {"PYTHON": sys.executable if is_supported else "", **os.environ}
    status = subprocess.call(["bash", str(root / "scripts" / "setup.sh")], env=environment)
    if status:
        return status
    python = str(root / ".venv" / "bin" / "python")
    os.execv(python, [python, script, *sys.argv[1:]])
