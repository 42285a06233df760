"""Measure how much memory full sharding saves on CPU ranks, and check the logged estimate.

    .venv/bin/python benchmarks/sharding.py
    .venv/bin/python benchmarks/sharding.py --jobs 2:none 2:optimizer --set model.hidden_size=512

Each job is a run of `mindseq launch` that trains, saves a checkpoint, validates and writes
`model/`, followed by a second run that resumes it and does the same. A job's figure is the highest
peak of resident memory of any rank in either run, minus that of an idle rank. The first job is the
baseline. The default model has 400 million weights, and needs 16 GB of memory and 15 GB of disk.
The exit status is 1 if a figure misses its bound.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

SETTINGS = [
    "model={hidden_size: 2048, ffn_size: 8192, heads: 16, encoder_layers: 4, decoder_layers: 3}",
    "training={tokens_per_update: 512, log_every: 1, keep_checkpoints: 1}",
    "training.optimizer.learning_rate=1e-4",
    "data.row_length=64",
    "decoding={beam: 1, max_length: 2}",
]
MAX_RATIOS = {"2:full": 0.65, "4:full": 0.4}
MAX_ESTIMATE_ERROR = 0.2
PEAKS_VARIABLE = "SHARDING_BENCHMARK_PEAKS"


class Job(NamedTuple):
    """The memory of a job's largest rank, in bytes."""

    idle: float
    peak: float
    estimate: float

    @property
    def used(self) -> float:
        return self.peak - self.idle


def peak_bytes() -> int:
    """Return the highest resident memory that this process has had."""
    match = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) * 1024


def record_peaks(folder: Path) -> None:
    """Make this rank write its peak once it has joined the job, and again when it has finished."""
    from transformer.training import train as module

    plan_and_train = module._plan_and_train

    def measured(*arguments: Any) -> None:
        idle = peak_bytes()
        plan_and_train(*arguments)
        (folder / str(os.getpid())).write_text(f"{idle} {peak_bytes()}")

    module._plan_and_train = measured


def measure(job: str, overrides: list[str], stops: list[int]) -> Job:
    """Run a job such as "2:full" in a temporary folder, up to each update in `stops`."""
    from transformer.data.sample_task import sample_pairs

    ranks, sharding = job.split(":")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "peaks").mkdir()
        settings = [
            *SETTINGS,
            f"parallel.sharding={sharding}",
            f"plugins=[{Path(__file__).resolve()}]",
        ]
        for split, count in (("train", 2000), ("valid", 4)):
            pairs = list(sample_pairs(split))[:count]
            (folder / f"{split}.tsv").write_text("".join(f"{en}\t{de}\n" for en, de in pairs))
            settings.append(f"data.{split}.sample.tsv={folder / split}.tsv")
        command = [sys.executable, "-m", "transformer", "launch", "--device=cpu"]
        command += [f"--ranks={ranks}", f"--run-dir={folder / 'run'}", "--set", *settings]
        for updates in stops:
            process = subprocess.run(
                [*command, *overrides, f"training.max_updates={updates}"],
                env={**os.environ, PEAKS_VARIABLE: str(folder / "peaks")},
                capture_output=True,
                text=True,
            )
            if process.returncode:
                sys.exit(f"The job {job} failed:\n{process.stderr[-4000:]}")
            print(
                *re.findall(r".*(?:need about|Training \d).*", process.stderr),
                sep="\n",
                file=sys.stderr,
            )
        peaks = [tuple(map(int, file.read_text().split())) for file in (folder / "peaks").iterdir()]
    match = re.search(r"will need about ([\d.]+) ([GM])B", process.stderr)
    assert match
    estimate = float(match[1]) * (1e9 if match[2] == "G" else 1e6)
    return Job(min(idle for idle, _ in peaks), max(peak for _, peak in peaks), estimate)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--jobs", nargs="+", default=["2:none", *MAX_RATIOS], metavar="RANKS:SHARDING"
    )
    parser.add_argument(
        "--stops", nargs="+", type=int, default=[2, 3], help="the last update of each run"
    )
    parser.add_argument(
        "--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", dest="overrides"
    )
    options = parser.parse_args()
    baseline = None
    meets_bounds = True
    for name in options.jobs:
        job = measure(name, options.overrides, options.stops)
        baseline = baseline or job
        ratio, error = job.used / baseline.used, job.estimate / job.used - 1
        print(
            f"{name}: {job.used / 1e9:.2f} GB above the {job.idle / 1e9:.2f} GB of an idle rank, "
            f"{ratio:.2f} times the baseline; the estimate is {job.estimate / 1e9:.2f} GB "
            f"({error:+.0%})",
            flush=True,
        )
        max_ratio = MAX_RATIOS.get(name, 1) if options.jobs[0] == "2:none" else 1
        meets_bounds = meets_bounds and ratio <= max_ratio and abs(error) <= MAX_ESTIMATE_ERROR
    return 0 if meets_bounds else 1


if __name__ == "__main__":
    sys.exit(main())
elif PEAKS_VARIABLE in os.environ:  # The ranks import this file as a plugin.
    record_peaks(Path(os.environ[PEAKS_VARIABLE]))
