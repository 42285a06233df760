#!/usr/bin/env bash
# Creates or updates .venv in the checkout. The other scripts call this script.
#   bash scripts/setup.sh [--dev] [--wheels FOLDER]
# Set the variable PYTHON to choose the interpreter.
set -euo pipefail
root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)

is_supported() { "$1" -c 'import sys; sys.exit(not (3, 9) <= sys.version_info[:2] <= (3, 12))' 2>/dev/null; }
has_mindspore() { "$1" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("mindspore"))' 2>/dev/null; }

if is_supported "$root/.venv/bin/python"; then
  exec "$root/.venv/bin/python" "$root/scripts/make_venv.py" "$@"
fi

if [ -n "${PYTHON:-}" ]; then
  candidates=("$PYTHON")
else
  candidates=(python3 python python3.12 python3.11 python3.10 python3.9)
fi
if ! is_supported "${candidates[0]}"; then
  version=$("${candidates[0]}" --version 2>&1) || version="not installed"
  echo "MindSpore supports Python 3.9 to 3.12, but ${candidates[0]} is $version." >&2
fi
# Prefer a Python that already has MindSpore. On an Ascend host, that MindSpore matches CANN.
for condition in has_mindspore true; do
  for python in "${candidates[@]}"; do
    if is_supported "$python" && "$condition" "$python"; then
      exec "$python" "$root/scripts/make_venv.py" "$@"
    fi
  done
done
echo "error: no supported Python was found. Install one and set PYTHON, for example PYTHON=python3.11." >&2
exit 2
