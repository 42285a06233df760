"""Lets `python train.py` work in a checkout with any Python. Only the standard library here."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

_NEEDED = (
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
    """Run `mindseq <command>`, in the checkout's `.venv` if this Python lacks a package."""
    root = Path(script).resolve().parent
    missing = [name for name in _NEEDED if importlib.util.find_spec(name) is None]
    if not missing:
        from transformer.cli.main import main

        return main([command, *sys.argv[1:]])
    if Path(sys.prefix).resolve() == (root / ".venv").resolve():
        print(f"error: .venv lacks {missing[0]}. Delete it and start again.", file=sys.stderr)
        return 2
    is_supported = (3, 9) <= sys.version_info[:2] <= (3, 12)  # if not, the script looks for one
    environment = {"PYTHON": sys.executable if is_supported else "", **os.environ}
    status = subprocess.call(["bash", str(root / "scripts" / "setup.sh")], env=environment)
    if status:
        return status
    python = str(root / ".venv" / "bin" / "python")
    os.execv(python, [python, script, *sys.argv[1:]])
