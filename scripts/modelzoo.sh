#!/usr/bin/env bash
# What the scripts with ModelZoo's arguments share. The first argument is the script's name.
set -euo pipefail
root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)
bash "$root/scripts/setup.sh"
# The working folder, which may be ModelZoo's own, stays off the module path.
start='import sys; del sys.path[0]; from transformer.cli.modelzoo_scripts import main; sys.exit(main())'
exec "$root/.venv/bin/python" -c "$start" "$@"
