#!/usr/bin/env bash
# The shared part of the scripts that take ModelZoo's arguments. The first argument is the name of
# the calling script.
set -euo pipefail
root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)
bash "$root/scripts/setup.sh"
# Remove the working folder from the module path, because it may hold ModelZoo's code.
start='import sys; del sys.path[0]; from transformer.cli.modelzoo_scripts import main; sys.exit(main())'
exec "$root/.venv/bin/python" -c "$start" "$@"
