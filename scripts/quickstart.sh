#!/usr/bin/env bash
# Creates .venv, trains a model on the sample task, evaluates and exports the model, and translates
# three sentences with the export.
set -euo pipefail
CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.."
bash scripts/setup.sh
run=runs/quickstart

.venv/bin/mindseq train --config config/base.yaml --run-dir "$run"
.venv/bin/mindseq eval --model "$run"
# With --device auto, the export also works on an NPU that supports only fp16.
.venv/bin/mindseq export --model "$run" --device auto

sentences="We need twenty-one chairs and seven candles.
The train leaves on Friday at half past two.
The concert starts on the third of May at a quarter to nine."
printf '\n%s\n\n' "$sentences"
.venv/bin/mindseq translate --model "$run/export" <<<"$sentences"
