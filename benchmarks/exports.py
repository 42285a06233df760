"""Each form of export beside its model: size, speed, BLEU, and how often they agree.

    .venv/bin/python benchmarks/exports.py MODEL SOURCE [REFERENCE] [--lines N] [--forms FORM...]

Other flags go to `mindseq export`. Each export is moved, then run in a process of its own. Exits
with 1 if one that keeps the weights differs on over 1 line in 200, or int8 loses over 0.5 BLEU.
"""

from __future__ import annotations

import argparse
import itertools
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import sacrebleu

from transformer import Translator
from transformer.convert.open_model import open_any_model
from transformer.utils.text_files import iter_lines

FORMS = {
    "steps": "",
    "search": "--form search",
    "fp16": "--weights fp16",
    "onnx": "--format onnx",
    "int8": "--format onnx --weights int8",
}
ROUNDED = ("fp16", "int8")


def translate(
    model: str, lines: list[str], options: dict[str, Any]
) -> tuple[list[str], float, float]:
    """The translations, the seconds until the first could be had, and lines a second."""
    started = time.perf_counter()
    translator = Translator.load(model, "cpu")
    translator.translate(lines[:1], **options)
    warm = time.perf_counter()
    found = translator.translate(lines, **options)
    return found, warm - started, len(lines) / (time.perf_counter() - warm)


def export(model: str, flags: list[str], folder: Path) -> Path:
    command = [sys.executable, "-m", "transformer", "export", "--model", model, *flags]
    done = subprocess.run([*command, "--output", f"{folder}-new"], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return Path(f"{folder}-new").rename(folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("files", nargs="+", type=Path, help="sources, and references if any")
    parser.add_argument("--lines", type=int, default=1000)
    parser.add_argument("--source-prefix", default="", help="before each source")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    options, flags = parser.parse_known_args()
    lines, *references = (
        list(itertools.islice(iter_lines(file), options.lines)) for file in options.files
    )
    lines, holds = [options.source_prefix + line for line in lines], True
    with tempfile.TemporaryDirectory() as scratch:
        folders = {
            form: export(options.model, [*FORMS[form].split(), *flags], Path(scratch, form))
            for form in options.forms
        }
        decoding = json.loads((folders[options.forms[0]] / "export.json").read_text())["decoding"]
        asked = {key: decoding[key] for key in ("beam", "max_length", "batch_size")}
        print("| form | MB | start, s | lines/s | BLEU | lines as the model's |")
        for form, folder in {"model": open_any_model(options.model).folder, **folders}.items():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                found, start, rate = pool.apply(translate, (str(folder), lines, asked))
            bleu = sacrebleu.corpus_bleu(found, references).score if references else 0.0
            if form == "model":
                expected, own_bleu = found, bleu
            same = sum(this == that for this, that in zip(found, expected))
            size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6
            print(
                f"| {form} | {size:.1f} | {start:.1f} | {rate:.1f} | {bleu:.2f} | {same} |",
                flush=True,
            )
            holds &= bleu >= own_bleu - 0.5 if form in ROUNDED else same >= 0.995 * len(lines)
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
