#!/usr/bin/env bash
# Trains on one device, with ModelZoo's arguments. See docs/from-modelzoo.md.
#   bash scripts/run_standalone_train.sh DEVICE_TARGET DEVICE_ID EPOCH_SIZE GRADIENT_ACCUMULATE_STEP DATA_PATH
[ -n "${BASH_VERSION:-}" ] || exec bash "$0" "$@"
exec bash "$(dirname -- "${BASH_SOURCE[0]}")/modelzoo.sh" run_standalone_train.sh "$@"
