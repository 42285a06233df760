"""Training and translation speed beside the peers, on an idle machine.

    .venv/bin/python benchmarks/speed.py --newstest FOLDER [--multi30k FOLDER] [CONTEST...]

It installs the peers in an environment of their own, starts each side in its own process, and has
them take turns. docs/performance.md has the method. Exits with 1 if a ratio misses its bound.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import sacrebleu

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.contest import trainers
from benchmarks.contest.turns import Side
from transformer import load_config, train
from transformer.config.schema import Config
from transformer.convert.huggingface.writing import export_huggingface
from transformer.convert.open_model import open_any_model
from transformer.data.find_files import find_shards
from transformer.data.prepare.preparation import Preparation
from transformer.model.spec import ModelSpec
from transformer.runtime.chips import cpu_threads
from transformer.training.resolved_config import resolved
from transformer.utils.files import cache_folder
from transformer.utils.text_files import iter_lines

ROOT = Path(__file__).resolve().parents[1]
PEERS = "torch==2.13.0 ctranslate2==4.9.4 transformers==5.27.1 sentencepiece sacrebleu setuptools"
SOCKEYE = "sockeye==3.1.34"  # it asks for an old PyTorch, and runs on this one
OURS = ("mindseq", "matmul limit")
ONE_TURN = ("transformers",)  # too slow for more


class Contest(NamedTuple):
    bounds: dict[str, float | None]  # the peers, with the least that our speed over theirs may be
    settings: tuple[str, ...] = ()  # of a training contest, over config/multi30k.yaml
    seconds: float = 0  # of a turn


_TRANSLATORS = {
    "CTranslate2 fp32": 1.0,
    "CTranslate2 fp32, one batch": 1.0,
    "CTranslate2 int8": None,
    "transformers": None,
}
CONTESTS = {
    "tiny": Contest(
        {"PyTorch": 1.5, "Sockeye": 1.5, "torch.compile": 1.0, "matmul limit": None},
        ("training.tokens_per_update=4096",),
        5,
    ),
    "base": Contest(
        {"PyTorch": 1.0, "matmul limit": None},
        (
            "model={hidden_size: 512, ffn_size: 2048, heads: 8}",
            "model={encoder_layers: 6, decoder_layers: 6}",
            "training.tokens_per_update=2048",
        ),
        9,
    ),
    "t5-small": Contest(_TRANSLATORS),
    "multi30k": Contest(_TRANSLATORS),
}


def install_peers(folder: Path) -> Path:
    python, done = folder / "bin" / "python", folder / "installed"
    if not done.exists() or done.read_text() != PEERS + SOCKEYE:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for packages in (PEERS.split(), ["--no-deps", SOCKEYE]):
            subprocess.run([python, "-m", "pip", "install", "-q", *packages], check=True)
        done.write_text(PEERS + SOCKEYE)
    return python


def recipe(options: argparse.Namespace, *settings: str) -> Config:
    root = [f"data.root={options.multi30k}"] if options.multi30k else []
    return load_config(ROOT / "config/multi30k.yaml", [*root, *settings])


def training_job(name: str, options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    optimizer = f"training.optimizer={{name: adamw, learning_rate: {trainers.RATE}}}"
    config = recipe(options, optimizer, *CONTESTS[name].settings)
    data = Preparation(config, scratch / "data").finish()
    config = resolved(config, data)
    if name == "base":  # the corpus cannot fill so many, and the work is the same whatever the ids
        config.tokenizer.vocab_size = 32000
    count = len(data.targets.lengths)
    return {
        "config": config.model_dump(mode="json"),
        "spec": ModelSpec.from_config(config).model_dump(),
        "data": str(scratch / "data"),
        "pairs": [[data.sources[at].tolist(), data.targets[at].tolist()] for at in range(count)],
        "tokens_per_update": config.training.tokens_per_update,
        "warm_up": 2 if name == "base" else 6,
        "seconds": CONTESTS[name].seconds,
    }


def translation_job(name: str, options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    if name == "t5-small":
        files = [options.newstest / f"newstest2014.{language}" for language in ("en", "de")]
        lines, references = (list(itertools.islice(iter_lines(file), 200)) for file in files)
        lines = [f"translate English to German: {line}" for line in lines]
        ours = theirs = "google-t5/t5-small"
    else:
        config = recipe(options)
        (files,) = find_shards(config.data.test["test2016"], config.data.root, "data.test.")
        lines, references = (list(iter_lines(file)) for file in files)
        ours, theirs = str(options.model or train(config)), str(scratch / "hf")
        stored = open_any_model(ours)
        export_huggingface(stored.card, stored.read_weights(), Path(theirs))
    models = {"model": ours, "their_model": theirs, "scratch": str(scratch)}
    return {**models, "lines": lines, "references": references}


def hold(name: str, options: argparse.Namespace, their_python: Path, scratch: Path) -> bool:
    contest = CONTESTS[name]
    job = (training_job if contest.settings else translation_job)(name, options, scratch)
    (scratch / "job.json").write_text(json.dumps(job))
    module = f"benchmarks.contest.{'trainers' if contest.settings else 'translators'}"
    pools = ("MINDSEQ_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
    variables = dict.fromkeys(pools, str(cpu_threads()))
    caches = dict.fromkeys(("MINDSEQ_CACHE", "TORCHINDUCTOR_CACHE_DIR"), str(scratch / "cache"))
    variables |= {"PYTHONPATH": str(ROOT), **caches}  # so that both compile from nothing
    if "their_model" in job:
        convert = [
            their_python.with_name("ct2-transformers-converter"),
            "--model",
            job["their_model"],
        ]
        subprocess.run(
            [*convert, "--output_dir", scratch / "ctranslate2"], check=True, capture_output=True
        )
    sides: dict[str, Side] = {}
    with contextlib.ExitStack() as running:
        for side in ("mindseq", *(peer for peer in contest.bounds if peer not in options.without)):
            python = sys.executable if side in OURS else str(their_python)
            command = [python, "-m", module, side, str(scratch / "job.json")]
            sides[side] = Side(command, variables, scratch / f"{side}.log")
            running.callback(sides[side].close)
        for turn, (side, process) in itertools.product(range(options.rounds), sides.items()):
            if not (turn and side in ONE_TURN):
                process.take_turn()
    return report(name, sides, job.get("references"))


def report(name: str, sides: dict[str, Side], references: list[str] | None) -> bool:
    ours, holds = sides["mindseq"], True
    unit = "lines/s" if references else "target tokens/s"
    left_out = ", ".join(peer for peer in CONTESTS[name].bounds if peer not in sides)
    size = f", {len(references)} lines" if references else ""
    print(f"\n{name}{size}{left_out and '; not checked against ' + left_out}")
    print(f"| side | {unit} | ours over it (range) | start, s | peak GB | |")
    for title, side in sides.items():
        ratios = [mine / theirs for mine, theirs in zip(ours.rates, side.rates)]
        ratio, rate, note = statistics.median(ratios), statistics.median(side.rates), ""
        if references:
            note = f"BLEU {sacrebleu.corpus_bleu(side.last['output'], [references]).score:.1f}"
        elif operations := side.last.get("operations_per_token"):
            note = f"{rate * operations / 1e9:.0f} GFLOP/s"
        print(
            f"| {title} | {rate:,.{int(rate < 100)}f} | {ratio:.2f} ({min(ratios):.2f} to "
            f"{max(ratios):.2f}) | {side.start_seconds:.1f} | "
            f"{side.last['gigabytes']:.2f} | {note} |",
            flush=True,
        )
        holds &= ratio >= (CONTESTS[name].bounds.get(title) or 0)
    if name == "base" and "PyTorch" in sides:
        memory = ours.last["gigabytes"] / sides["PyTorch"].last["gigabytes"]
        print(f"peak memory, ours over PyTorch's: {memory:.2f}", flush=True)
        holds &= memory <= 1
    return holds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("contests", nargs="*", default=CONTESTS, help=", ".join(CONTESTS))
    parser.add_argument("--newstest", type=Path, help="holds newstest2014.en and newstest2014.de")
    parser.add_argument("--multi30k", help="holds the raw corpus; by default it is downloaded")
    parser.add_argument("--model", help="a run of config/multi30k.yaml; by default it is trained")
    parser.add_argument("--peers", type=Path, default=cache_folder() / "peers", help="their home")
    parser.add_argument("--without", action="append", default=[], metavar="PEER")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.contests) - set(CONTESTS):
        parser.error(f"{unknown.pop()} is not one of {', '.join(CONTESTS)}")
    if "t5-small" in options.contests and not options.newstest:
        parser.error("t5-small needs --newstest")
    their_python, results = install_peers(options.peers), []
    for name in options.contests:
        with tempfile.TemporaryDirectory() as scratch:
            results.append(hold(name, options, their_python, Path(scratch)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
