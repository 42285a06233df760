#!/usr/bin/env bash
# Trains on several machines, with ModelZoo's arguments. See docs/from-modelzoo.md.
#   bash scripts/run_distribute_train_ascend_multi_machines.sh DEVICE_NUM SERVER_ID EPOCH_SIZE DATA_PATH RANK_TABLE_FILE CONFIG_PATH
[ -n "${BASH_VERSION:-}" ] || exec bash "$0" "$@"
exec bash "$(dirname -- "${BASH_SOURCE[0]}")/modelzoo.sh" run_distribute_train_ascend_multi_machines.sh "$@"
