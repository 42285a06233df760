"""Measure the peak memory of loading a model, of recomputation, and of saving and resuming.

    .venv/bin/python benchmarks/memory.py [MODEL...]

Each figure is measured in a separate process. The exit status is 1 if a figure misses its bound.
"""

from __future__ import annotations

import math
import multiprocessing
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from transformer import Callback, Translator, load_config, register, train
from transformer.convert.open_model import open_any_model

MODELS = ["google-t5/t5-small", "openai-community/gpt2", "facebook/bart-large-cnn"]
STEP_SETTINGS = [
    "model={hidden_size: 128, ffn_size: 512, heads: 8, encoder_layers: 6, decoder_layers: 6}",
    "tokenizer.vocab_size=1000",
]
ROWS, LENGTH = 16, 512
# This model has 100 million weights. The batches are small, so that their memory does not hide the
# memory that saving needs.
LARGE_RUN_SETTINGS = [
    "model={hidden_size: 768, ffn_size: 3072, heads: 12, encoder_layers: 6, decoder_layers: 6}",
    "training={tokens_per_update: 512, log_every: 1, checkpoint_every: 3, validate_every: 3}",
    "decoding.max_length=2",
    "callbacks.peak_memory={}",
]
MAX_RATIO_TO_TRAINING = 1.15
PEAKS: dict[int, float] = {}  # The peak is read after each update, before its checkpoint.


def megabytes(field: str) -> float:
    """Return a field of /proc/self/status in MB. The field VmHWM is the peak memory."""
    match = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(match[1]) * 1024 / 1e6 if match else math.nan


def loading(name: str) -> tuple[float, float]:
    """Return the peak memory in MB before and after loading the model."""
    footprint = megabytes("VmHWM")
    Translator.load(name)
    return footprint, megabytes("VmHWM")


def training_step(recomputes: bool) -> float:
    """Return the peak memory in MB of two updates, with or without recomputation."""
    from mindspore import Tensor

    from transformer.runtime.device import start_device
    from transformer.training.step.train_step import TrainStep

    start_device("cpu")
    config = load_config("base.yaml", [*STEP_SETTINGS, f"training.recompute={recomputes}"])
    ids = np.random.RandomState(0).randint(1000, size=(ROWS, LENGTH))
    mask = np.ones((ROWS, LENGTH))
    trainer = TrainStep(config, micro_batches=1, planned_updates=2)
    for _ in range(2):
        trainer.update([[Tensor(array.astype(np.int32)) for array in (ids, mask) * 3]])
        trainer.cell.report()  # This waits for the update to finish.
    return megabytes("VmHWM")


@register("callback", "peak_memory")
class PeakMemory(Callback):
    """Records the peak memory in PEAKS after each update."""

    def on_log(self, run: Any, row: dict[str, Any]) -> None:
        PEAKS[run.update] = megabytes("VmHWM")


def whole_run(overrides: list[str]) -> tuple[dict[int, float], float]:
    """Return the peak after each update, and the peak of the whole call of `train`."""
    train(load_config("base.yaml", [*LARGE_RUN_SETTINGS, *overrides]))
    return PEAKS, megabytes("VmHWM")


def saving_and_resuming() -> bool:
    """Return whether saving and resuming need little more memory than training.

    The first run and the resumed run each write a checkpoint, validate, and write the best model.
    """
    with tempfile.TemporaryDirectory() as folder:
        peaks, saving = run_in_new_process(
            whole_run, [f"run_dir={folder}", "training.max_updates=3"]
        )
        _, resuming = run_in_new_process(whole_run, [f"run_dir={folder}", "training.max_updates=6"])
        weights = sum(map(math.prod, open_any_model(folder).card.spec.weight_shapes().values()))
    training = peaks[3]
    print(
        f"a run of {weights:,} weights: training {training:.0f} MB, saving "
        f"{saving / training:.2f} times that, resuming {resuming / training:.2f} times that"
    )
    return max(saving, resuming) <= MAX_RATIO_TO_TRAINING * training


def run_in_new_process(work: Callable[[Any], Any], argument: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(work, (argument,))


def main() -> int:
    meets_bounds = saving_and_resuming()
    for name in sys.argv[1:] or MODELS:
        weights = 4e-6 * sum(
            map(math.prod, open_any_model(name).card.spec.weight_shapes().values())
        )
        footprint, peak = run_in_new_process(loading, name)
        ratio = (peak - footprint) / weights
        print(
            f"{name}: peak {footprint:.0f} MB + {ratio:.2f} times its {weights:.0f} MB",
            flush=True,
        )
        meets_bounds = meets_bounds and ratio < 1.5
    plain, recomputed = (
        run_in_new_process(training_step, recomputes) for recomputes in (False, True)
    )
    print(f"a step of {ROWS} x {LENGTH} tokens: {plain:.0f} MB, recomputing {recomputed:.0f} MB")
    return 0 if meets_bounds and recomputed < plain else 1


if __name__ == "__main__":
    sys.exit(main())
