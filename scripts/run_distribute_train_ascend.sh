#!/usr/bin/env bash
# Trains on every visible NPU, or on two CPU ranks where there is none. docs/ascend.md is the guide.
#   bash scripts/run_distribute_train_ascend.sh [--ranks N] [train flags]      --help lists them
# It also takes ModelZoo's DEVICE_NUM EPOCH_SIZE DATA_PATH RANK_TABLE_FILE CONFIG_PATH.
set -euo pipefail
root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)
if [[ ${1:--} != -* ]]; then
  exec bash "$root/scripts/modelzoo.sh" run_distribute_train_ascend.sh "$@"
fi
bash "$root/scripts/setup.sh"
exec "$root/.venv/bin/mindseq" launch "$@"
