#!/usr/bin/env bash
# Evaluates a ModelZoo checkpoint. See docs/from-modelzoo.md.
#   bash scripts/run_eval.sh DEVICE_TARGET DEVICE_ID MINDRECORD_DATA CKPT_PATH CONFIG_PATH
[ -n "${BASH_VERSION:-}" ] || exec bash "$0" "$@"
exec bash "$(dirname -- "${BASH_SOURCE[0]}")/modelzoo.sh" run_eval.sh "$@"
