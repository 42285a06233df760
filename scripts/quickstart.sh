#!/usr/bin/env bash
# Sets up, trains the sample task, evaluates, exports, and translates with the export.
set -euo pipefail
CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.."
bash scripts/setup.sh
run=runs/quickstart

.venv/bin/mindseq train --config config/base.yaml --run-dir "$run"
.venv/bin/mindseq eval --model "$run"
.venv/bin/mindseq export --model "$run" --device auto  # so that it suits an NPU that takes only fp16

sentences="We need twenty-one chairs and seven candles.
The train leaves on Friday at half past two.
The concert starts on the third of May at a quarter to nine."
printf '\n%s\n\n' "$sentences"
.venv/bin/mindseq translate --model "$run/export" <<<"$sentences"
