"""Time and memory at real size: preparing, starting and resuming a run, and translating.

    .venv/bin/python benchmarks/large_corpus.py [--pairs 5000000] [--folder D]

Generates distinct pairs of about 25 words a side, and prepares a tenth of them and all. The peer
is SentencePiece alone on all cores, with only its calls timed. Needs an idle machine, and 4 GB
of disk at the full size. Exits with 1 if a figure misses its bound.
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

WORDS, PHRASES = 60_000, 300_000

# Says when the first update's batch is at hand, which is just before the compile.
TRAIN = """
import sys, time
from transformer.cli.main import main
from transformer.training.step.train_step import Trainer
update = Trainer.update
def announce(*arguments):
    print(time.time(), flush=True)
    update(*arguments)
Trainer.update = announce
sys.exit(main(sys.argv[1:]))
"""


class Cost(NamedTuple):
    seconds: float
    gigabytes: float
    output: str


def run(*arguments: object, start: tuple[str, str] = ("-m", "transformer")) -> Cost:
    """GNU time measures the peak: a child of this process would inherit this one's."""
    with tempfile.NamedTemporaryFile("r") as usage:
        command = ["/usr/bin/time", "-f", "%e %M", "-o", usage.name, sys.executable, *start]
        output = subprocess.check_output([*command, *map(str, arguments)], text=True)
        seconds, kilobytes = usage.read().split()
    return Cost(float(seconds), int(kilobytes) * 1024 / 1e9, output)


def generate(stem: Path, pairs: int) -> None:
    """Three to seven phrases of five words, which follow Zipf's law, and a serial number."""
    odds = 1 / np.arange(1, WORDS + 1)
    for suffix, vowels in ((".en", "aeiou"), (".de", "aeiouäöü")):
        spelling, rng = np.random.RandomState(len(vowels)), np.random.RandomState(0)
        syllables = [consonant + vowel for consonant in "bdfghklmnprstvwz" for vowel in vowels]
        sizes = 1 + (np.log10(np.arange(WORDS) + 1) * 0.8).astype(int)
        words = np.array(["".join(spelling.choice(syllables, size)) for size in sizes], object)
        phrases = list(map(" ".join, words[rng.choice(WORDS, (PHRASES, 5), p=odds / odds.sum())]))
        with stem.with_suffix(suffix).open("w", encoding="utf-8") as stream:
            for start in range(0, pairs, 10_000):
                chosen = rng.randint(0, PHRASES, (min(10_000, pairs - start), 7)).tolist()
                counts = rng.randint(3, 8, len(chosen)).tolist()
                stream.writelines(
                    f"{' '.join([phrases[at] for at in own[:count]])} {serial}.\n"
                    for serial, own, count in zip(itertools.count(start), chosen, counts)
                )


def sentencepiece_seconds(stem: Path, model: Path) -> float:
    processor, seconds = sentencepiece.SentencePieceProcessor(str(model)), 0.0
    for suffix in (".en", ".de"):
        with stem.with_suffix(suffix).open(encoding="utf-8") as stream:
            while lines := [line[:-1] for line in itertools.islice(stream, 8192)]:
                started = time.perf_counter()
                processor.encode(lines, num_threads=usable_cores())
                seconds += time.perf_counter() - started
    return seconds


def settings(stem: Path) -> list[str]:
    return [
        *("--run-dir", str(stem), "--set", "data.hold_out.valid=16", "decoding.max_length=8"),
        *(f"data.train.big.source={stem}.en", f"data.train.big.target={stem}.de"),
    ]


def seconds_to_start(stem: Path, updates: int) -> float:
    limits = [f"training.max_updates={updates}", "training.max_epochs=3"]
    started = time.time()
    cost = run("train", *settings(stem), *limits, start=("-c", TRAIN))
    return float(cost.output.split()[0]) - started


def translation_gigabytes(stem: Path, counts: tuple[int, int]) -> list[float]:
    """Memory follows the longest line in tokens, so both inputs have the same one."""
    with stem.with_suffix(".en").open(encoding="utf-8") as stream:
        lines = list(itertools.islice(stream, max(counts)))
    processor = sentencepiece.SentencePieceProcessor(str(stem / "data/tokenizer.model"))
    lines.insert(0, lines.pop(int(np.argmax(list(map(len, processor.encode(lines)))))))
    part, peaks = stem.with_name("input"), []
    for count in counts:
        part.write_text("".join(lines[:count]), "utf-8")
        flags = ("--input", part, "--output", os.devnull, "--beam", 1, "--batch-size", 64)
        peaks.append(run("translate", "--model", stem, *flags).gigabytes)
    return peaks


def check(name: str, value: float, bound: float) -> bool:
    print(
        f"{name}: {value:.2f}, at most {bound:g}{'' if value <= bound else ': MISSED'}", flush=True
    )
    return value <= bound


def measure(folder: Path, pairs: int) -> list[bool]:
    small, large, costs = folder / "small", folder / "large", []
    for stem, count in ((small, pairs // 10), (large, pairs)):
        generate(stem, count)
        costs.append(run("prepare", *settings(stem)))
        seconds, gigabytes, report = costs[-1]
        print(f"{report.splitlines()[0]}: {seconds:.0f} s, {gigabytes:.2f} GB")
    peer = sentencepiece_seconds(large, large / "data/tokenizer.model")
    print(f"SentencePiece alone: {peer:.0f} s")
    results = [
        check("time over the tenth's", costs[1].seconds / costs[0].seconds, 11),
        check("time over SentencePiece's", costs[1].seconds / peer, 2),
        check("peak GB", costs[1].gigabytes, 1.5),
        check("seconds to start, before the compile", seconds_to_start(large, 2), 10),
        check("seconds to resume, before the compile", seconds_to_start(large, 4), 10),
    ]
    few, many = translation_gigabytes(large, (pairs // 500, pairs // 50))
    print(f"translating {pairs // 500:,} lines: {few:.3f} GB; {pairs // 50:,} lines: {many:.3f} GB")
    return [*results, check("their ratio", many / few, 1.02)]  # peaks vary by that much


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pairs", type=int, default=5_000_000)
    parser.add_argument("--folder", help="where the scratch files go")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        return 0 if all(measure(Path(folder), options.pairs)) else 1


if __name__ == "__main__":
    sys.exit(main())
