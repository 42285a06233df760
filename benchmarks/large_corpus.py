"""Measure the time and memory to prepare, start, resume and translate with a large corpus.

    .venv/bin/python benchmarks/large_corpus.py [--pairs 5000000] [--folder D]

The script generates distinct pairs with about 25 words per side. It prepares a corpus of a tenth of
the size, and then one of the full size. The time is compared with the encoding calls of
SentencePiece alone on all cores. The script needs an idle machine, and 4 GB of disk at the full
size. The exit status is 1 if a figure misses its bound.
"""

from __future__ import annotations

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import sentencepiece

from transformer.runtime.chips import usable_cores

WORDS = 60_000
PHRASES = 300_000

# This script trains, and prints the time before each update. The first time is just before the
# graph is compiled.
TRAIN_SCRIPT = """
import sys, time
from transformer.cli.main import main
from transformer.training.step.train_step import TrainStep
update = TrainStep.update
def announce(*arguments):
    print(time.time(), flush=True)
    update(*arguments)
TrainStep.update = announce
sys.exit(main(sys.argv[1:]))
"""


class Cost(NamedTuple):
    """The time, the peak memory and the standard output of one command."""

    seconds: float
    gigabytes: float
    output: str


def run(*arguments: object, start: tuple[str, str] = ("-m", "transformer")) -> Cost:
    """Run a mindseq command, and return its cost.

    GNU time measures the peak memory, because a direct child would inherit the peak of this
    process.
    """
    with tempfile.NamedTemporaryFile("r") as usage:
        command = ["/usr/bin/time", "-f", "%e %M", "-o", usage.name, sys.executable, *start]
        output = subprocess.check_output([*command, *map(str, arguments)], text=True)
        seconds, kilobytes = usage.read().split()
    return Cost(float(seconds), int(kilobytes) * 1024 / 1e9, output)


def generate(stem: Path, pairs: int) -> None:
    """Write a parallel corpus to `stem`.en and `stem`.de.

    Each line has three to seven phrases of five words, and a serial number. The frequencies of the
    words follow Zipf's law.
    """
    frequencies = 1 / np.arange(1, WORDS + 1)
    for suffix, vowels in ((".en", "aeiou"), (".de", "aeiouäöü")):
        spelling_rng, rng = np.random.RandomState(len(vowels)), np.random.RandomState(0)
        syllables = [consonant + vowel for consonant in "bdfghklmnprstvwz" for vowel in vowels]
        sizes = 1 + (np.log10(np.arange(WORDS) + 1) * 0.8).astype(int)
        words = np.array(["".join(spelling_rng.choice(syllables, size)) for size in sizes], object)
        phrases = list(
            map(" ".join, words[rng.choice(WORDS, (PHRASES, 5), p=frequencies / frequencies.sum())])
        )
        with stem.with_suffix(suffix).open("w", encoding="utf-8") as stream:
            for start in range(0, pairs, 10_000):
                chosen = rng.randint(0, PHRASES, (min(10_000, pairs - start), 7)).tolist()
                counts = rng.randint(3, 8, len(chosen)).tolist()
                stream.writelines(
                    f"{' '.join([phrases[index] for index in indices[:count]])} {serial}.\n"
                    for serial, indices, count in zip(itertools.count(start), chosen, counts)
                )


def sentencepiece_seconds(stem: Path, model: Path) -> float:
    """Return the seconds that SentencePiece alone needs to encode the corpus."""
    processor = sentencepiece.SentencePieceProcessor(str(model))
    seconds = 0.0
    for suffix in (".en", ".de"):
        with stem.with_suffix(suffix).open(encoding="utf-8") as stream:
            while lines := [line[:-1] for line in itertools.islice(stream, 8192)]:
                started = time.perf_counter()
                processor.encode(lines, num_threads=usable_cores())
                seconds += time.perf_counter() - started
    return seconds


def settings(stem: Path) -> list[str]:
    """Return the command-line flags for a run on the corpus `stem`."""
    return [
        *("--run-dir", str(stem), "--set", "data.hold_out.valid=16", "decoding.max_length=8"),
        *(f"data.train.big.source={stem}.en", f"data.train.big.target={stem}.de"),
    ]


def seconds_to_start(stem: Path, updates: int) -> float:
    """Train up to `updates` updates, and return the seconds until the first batch was ready."""
    limits = [f"training.max_updates={updates}", "training.max_epochs=3"]
    started = time.time()
    cost = run("train", *settings(stem), *limits, start=("-c", TRAIN_SCRIPT))
    return float(cost.output.split()[0]) - started


def translation_gigabytes(stem: Path, counts: tuple[int, int]) -> list[float]:
    """Return the peak memory of translating each of the two numbers of lines.

    The peak depends on the line with the most tokens, so both inputs start with that line.
    """
    with stem.with_suffix(".en").open(encoding="utf-8") as stream:
        lines = list(itertools.islice(stream, max(counts)))
    processor = sentencepiece.SentencePieceProcessor(str(stem / "data/tokenizer.model"))
    longest = int(np.argmax([len(ids) for ids in processor.encode(lines)]))
    lines.insert(0, lines.pop(longest))
    input_file = stem.with_name("input")
    peaks = []
    for count in counts:
        input_file.write_text("".join(lines[:count]), "utf-8")
        flags = ("--input", input_file, "--output", os.devnull, "--beam", 1, "--batch-size", 64)
        peaks.append(run("translate", "--model", stem, *flags).gigabytes)
    return peaks


def check(name: str, value: float, bound: float) -> bool:
    """Print a figure with its upper bound, and return whether it is within the bound."""
    print(
        f"{name}: {value:.2f}, at most {bound:g}{'' if value <= bound else ': MISSED'}",
        flush=True,
    )
    return value <= bound


def measure(folder: Path, pairs: int) -> list[bool]:
    """Run all measurements, and return for each whether it is within its bound."""
    small, large = folder / "small", folder / "large"
    costs = []
    for stem, count in ((small, pairs // 10), (large, pairs)):
        generate(stem, count)
        costs.append(run("prepare", *settings(stem)))
        seconds, gigabytes, report = costs[-1]
        print(f"{report.splitlines()[0]}: {seconds:.0f} s, {gigabytes:.2f} GB")
    sentencepiece_time = sentencepiece_seconds(large, large / "data/tokenizer.model")
    print(f"SentencePiece alone: {sentencepiece_time:.0f} s")
    results = [
        check("time / time for a tenth of the pairs", costs[1].seconds / costs[0].seconds, 11),
        check("time / time of SentencePiece", costs[1].seconds / sentencepiece_time, 2),
        check("peak GB", costs[1].gigabytes, 1.5),
        check("seconds to start, before the compile", seconds_to_start(large, 2), 10),
        check("seconds to resume, before the compile", seconds_to_start(large, 4), 10),
    ]
    small_gigabytes, large_gigabytes = translation_gigabytes(large, (pairs // 500, pairs // 50))
    print(
        f"translating {pairs // 500:,} lines: {small_gigabytes:.3f} GB; "
        f"{pairs // 50:,} lines: {large_gigabytes:.3f} GB"
    )
    # The bound allows 2%, because the peak varies by that much between runs.
    return [*results, check("ratio of the two peaks", large_gigabytes / small_gigabytes, 1.02)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pairs", type=int, default=5_000_000)
    parser.add_argument("--folder", help="the folder for temporary files")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        return 0 if all(measure(Path(folder), options.pairs)) else 1


if __name__ == "__main__":
    sys.exit(main())
