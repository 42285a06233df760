#!/usr/bin/env bash
# Sets up, then runs the linters and the tests. Other arguments go to pytest.
#   bash scripts/test.sh [--quick | --all]      without the slow tests, or with the exhaustive ones
set -euo pipefail
CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.."
# The tests import little of what is installed, and do so often: compile that part, once.
unset PYTHONDONTWRITEBYTECODE
PIP_COMPILE=false bash scripts/setup.sh --dev
case "${1:-}" in
  --quick) set -- -m "not slow and not exhaustive" "${@:2}" ;;
  --all) shift ;;
  *) set -- -m "not exhaustive" "$@" ;;
esac

.venv/bin/python -m ruff check .
.venv/bin/python -m ruff format --check .
PATH="$PWD/.venv/bin:$PATH" clang-format --dry-run --Werror transformer/kernels/csrc/*
.venv/bin/python -m mypy
.venv/bin/python -c 'from importlinter.cli import lint_imports_command as lint; lint()'
# A compile uses one core, so two files run at a time. Each gets one thread, as MindSpore's spin.
MINDSEQ_THREADS=1 OMP_NUM_THREADS=1 .venv/bin/python -m pytest -n 2 --dist loadfile \
  --no-loadscope-reorder "$@"
