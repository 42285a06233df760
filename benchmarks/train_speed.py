"""Real target tokens a second in training, beside the PyTorch reference, on an idle machine.

    .venv/bin/python benchmarks/train_speed.py --config config/multi30k.yaml [--set key=value]

Both sides train the same model with the same optimizer, dropout, smoothing and clipping, on as
many real tokens an update. PyTorch gets batches of like length, its best case. Each side runs in
a process of its own, in turns, and compiling and warming up are not timed.
"""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from transformer.config.loading import load_config
from transformer.config.schema import Config
from transformer.data.prepare import Preparation
from transformer.data.prepared import PreparedData
from transformer.data.sampler import Cursor
from transformer.model.spec import ModelSpec
from transformer.training.best_model import resolved

WARM_UP = 3

Step = Callable[[], int]  # does one update and returns its real target tokens


def mindseq_step(config: Config, data: PreparedData) -> Step:
    from transformer.runtime.device import start_device
    from transformer.training.batches import BatchSource
    from transformer.training.trainer import Trainer

    start_device("cpu")
    source = BatchSource(config, data, rank=0, ranks=1, most_rows=None)
    trainer = Trainer(config, source.layout.micro_batches, planned_updates=1000)
    updates = source.updates_from(Cursor())

    def step() -> int:
        batches = next(updates)
        trainer.update(batches.micro_batches)
        trainer.cell.report()  # waits for the update to finish
        return batches.tokens

    return step


def pytorch_step(config: Config, data: PreparedData) -> Step:
    import torch

    from tests.reference import ReferenceTransformer, reference_optimizers

    model = ReferenceTransformer(ModelSpec.from_config(config))
    optimizers = reference_optimizers(model, config.training.optimizer)
    by_length = np.lexsort((data.sources.lengths, data.targets.lengths))
    batch_of = np.cumsum(data.targets.lengths[by_length]) // config.training.tokens_per_update
    rng = np.random.RandomState(0)

    def step() -> int:
        chosen = by_length[batch_of == rng.randint(batch_of[-1] + 1)]
        pairs = [(data.sources[at].tolist(), data.targets[at].tolist()) for at in chosen]
        model.zero_grad()
        model.loss(pairs, config.training.label_smoothing).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.training.clip.limit)
        for optimizer in optimizers:
            optimizer.step()
        return int(data.targets.lengths[chosen].sum())

    return step


def measure(
    make_step: Callable[[Config, PreparedData], Step], config: Config, folder: Path, updates: int
) -> tuple[float, float]:
    """Tokens a second, and the process's peak memory in GB."""
    data = PreparedData.open(folder)
    step = make_step(resolved(config, data), data)
    for _ in range(WARM_UP):
        step()
    start = time.perf_counter()
    rate = sum(step() for _ in range(updates)) / (time.perf_counter() - start)
    return rate, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--config", default="config/multi30k.yaml")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--updates", type=int, default=40, help="timed in each round")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    config = load_config(options.config, options.set)

    sides = {"mindseq": mindseq_step, "PyTorch": pytorch_step}
    rates: dict[str, list[float]] = {name: [] for name in sides}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "data"
        Preparation(config, folder).finish()
        for _ in range(options.rounds):
            for name, make_step in sides.items():
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    rate, memory = pool.apply(measure, (make_step, config, folder, options.updates))
                rates[name].append(rate)
                print(f"{name:8} {rate:8,.0f} target tokens/s  {memory:.2f} GB at most", flush=True)
    ratio = statistics.median(rates["mindseq"]) / statistics.median(rates["PyTorch"])
    print(f"mindseq / PyTorch: {ratio:.2f}")


if __name__ == "__main__":
    main()
