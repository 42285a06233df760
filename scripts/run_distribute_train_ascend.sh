#!/usr/bin/env bash
# Trains on every visible NPU, or on two CPU ranks if there is no NPU. See docs/ascend.md.
#   bash scripts/run_distribute_train_ascend.sh [--ranks N] [flags of mindseq train]
# Pass --help to list the flags. The script also accepts ModelZoo's arguments:
#   bash scripts/run_distribute_train_ascend.sh DEVICE_NUM EPOCH_SIZE DATA_PATH RANK_TABLE_FILE CONFIG_PATH
set -euo pipefail
root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)
# A first argument that is not a flag means that the arguments are ModelZoo's.
if [[ ${1:--} != -* ]]; then
  exec bash "$root/scripts/modelzoo.sh" run_distribute_train_ascend.sh "$@"
fi
bash "$root/scripts/setup.sh"
exec "$root/.venv/bin/mindseq" launch "$@"
