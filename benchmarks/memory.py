"""Peak memory of loading a model, of recomputation, and of saving and resuming a run.

    .venv/bin/python benchmarks/memory.py [MODEL...]

Each figure comes from a process of its own. Exits with 1 if one misses its bound.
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
STEP = [
    "model={hidden_size: 128, ffn_size: 512, heads: 8, encoder_layers: 6, decoder_layers: 6}",
    "tokenizer.vocab_size=1000",
]
ROWS, LENGTH = 16, 512
LARGE_RUN = [  # 100 million weights, with small batches so that they hide little of a save
    "model={hidden_size: 768, ffn_size: 3072, heads: 12, encoder_layers: 6, decoder_layers: 6}",
    "training={tokens_per_update: 512, log_every: 1, checkpoint_every: 3, validate_every: 3}",
    "decoding.max_length=2",
    "callbacks.peak_memory={}",
]
MOST_OVER_TRAINING = 1.15
PEAKS: dict[int, float] = {}  # after each update, before its checkpoint


def megabytes(field: str) -> float:
    match = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(match[1]) * 1024 / 1e6 if match else math.nan


def loading(name: str) -> tuple[float, float]:
    """The footprint with no model, and the peak once it is loaded."""
    footprint = megabytes("VmHWM")
    Translator.load(name)
    return footprint, megabytes("VmHWM")


def training_step(recomputes: bool) -> float:
    from mindspore import Tensor

    from transformer.runtime.device import start_device
    from transformer.training.step.train_step import TrainStep

    start_device("cpu")
    config = load_config("base.yaml", [*STEP, f"training.recompute={recomputes}"])
    ids, mask = np.random.RandomState(0).randint(1000, size=(ROWS, LENGTH)), np.ones((ROWS, LENGTH))
    trainer = TrainStep(config, micro_batches=1, planned_updates=2)
    for _ in range(2):
        trainer.update([[Tensor(one.astype(np.int32)) for one in (ids, mask) * 3]])
        trainer.cell.report()  # waits for the update to finish
    return megabytes("VmHWM")


@register("callback", "peak_memory")
class PeakMemory(Callback):
    def on_log(self, run: Any, row: dict[str, Any]) -> None:
        PEAKS[run.update] = megabytes("VmHWM")


def whole_run(overrides: list[str]) -> tuple[dict[int, float], float]:
    """Return the peak after each update, and the peak of all of `train`."""
    train(load_config("base.yaml", [*LARGE_RUN, *overrides]))
    return PEAKS, megabytes("VmHWM")


def saving_and_resuming() -> bool:
    """Both runs write a checkpoint, validate, and write the best model."""
    with tempfile.TemporaryDirectory() as folder:
        peaks, saving = apart(whole_run, [f"run_dir={folder}", "training.max_updates=3"])
        _, resuming = apart(whole_run, [f"run_dir={folder}", "training.max_updates=6"])
        weights = sum(map(math.prod, open_any_model(folder).card.spec.weight_shapes().values()))
    training = peaks[3]
    print(
        f"a run of {weights:,} weights: training {training:.0f} MB, saving "
        f"{saving / training:.2f} times that, resuming {resuming / training:.2f} times that"
    )
    return max(saving, resuming) <= MOST_OVER_TRAINING * training


def apart(work: Callable[[Any], Any], argument: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(work, (argument,))


def main() -> int:
    holds = saving_and_resuming()
    for name in sys.argv[1:] or MODELS:
        weights = 4e-6 * sum(
            map(math.prod, open_any_model(name).card.spec.weight_shapes().values())
        )
        footprint, peak = apart(loading, name)
        ratio = (peak - footprint) / weights
        print(
            f"{name}: peak {footprint:.0f} MB + {ratio:.2f} times its {weights:.0f} MB",
            flush=True,
        )
        holds = holds and ratio < 1.5
    plain, recomputed = (apart(training_step, recomputes) for recomputes in (False, True))
    print(f"a step of {ROWS} x {LENGTH} tokens: {plain:.0f} MB, recomputing {recomputed:.0f} MB")
    return 0 if holds and recomputed < plain else 1


if __name__ == "__main__":
    sys.exit(main())
