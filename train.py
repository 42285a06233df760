"""Runs `mindseq train` from a checkout, and sets up `.venv` first if a package is missing."""

import sys

from transformer.cli.checkout import run_script

if __name__ == "__main__":
    sys.exit(run_script("train", __file__))
