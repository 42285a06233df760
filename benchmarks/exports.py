"""Compare each form of export with its model: size, speed, BLEU and identical lines.

    .venv/bin/python benchmarks/exports.py MODEL SOURCE [REFERENCE] [--lines N] [--forms FORM...]

Other flags are passed to `mindseq export`. Each export is moved to another folder, and then runs in
a separate process. The exit status is 1 if an export with unchanged weights differs from the model
on more than 1 line in 200, or if an fp16 or int8 export loses more than 0.5 BLEU.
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
    "int8-matmuls": "--format onnx --precision int8",
    "mindir-int8": "--precision int8",
}
ROUNDED_FORMS = ("fp16", "int8", "int8-matmuls", "mindir-int8")


def translate(
    model: str, lines: list[str], options: dict[str, Any]
) -> tuple[list[str], float, float]:
    """Return the translations, the seconds until the first one, and the lines per second."""
    started = time.perf_counter()
    translator = Translator.load(model, "cpu")
    translator.translate(lines[:1], **options)
    warm_time = time.perf_counter()
    translations = translator.translate(lines, **options)
    return translations, warm_time - started, len(lines) / (time.perf_counter() - warm_time)


def export(model: str, flags: list[str], folder: Path) -> Path:
    """Export the model, and then move the export to `folder`, to prove that it can be moved."""
    command = [sys.executable, "-m", "transformer", "export", "--model", model, *flags]
    process = subprocess.run(
        [*command, "--output", f"{folder}-new"], capture_output=True, text=True
    )
    if process.returncode:
        sys.exit(process.stderr)
    return Path(f"{folder}-new").rename(folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument(
        "files", nargs="+", type=Path, help="the source file, then any reference files"
    )
    parser.add_argument("--lines", type=int, default=1000)
    parser.add_argument("--source-prefix", default="", help="text to put before each source")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    options, flags = parser.parse_known_args()
    lines, *references = (
        list(itertools.islice(iter_lines(file), options.lines)) for file in options.files
    )
    lines = [options.source_prefix + line for line in lines]
    meets_bounds = True
    with tempfile.TemporaryDirectory() as scratch:
        folders = {
            form: export(options.model, [*FORMS[form].split(), *flags], Path(scratch, form))
            for form in options.forms
        }
        decoding = json.loads((folders[options.forms[0]] / "export.json").read_text())["decoding"]
        decoding_options = {key: decoding[key] for key in ("beam", "max_length", "batch_size")}
        print("| form | MB | start, s | lines/s | BLEU | lines equal to the model's |")
        for form, folder in {"model": open_any_model(options.model).folder, **folders}.items():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                translations, start_seconds, rate = pool.apply(
                    translate, (str(folder), lines, decoding_options)
                )
            bleu = sacrebleu.corpus_bleu(translations, references).score if references else 0.0
            if form == "model":
                expected = translations
                model_bleu = bleu
            same = sum(map(str.__eq__, translations, expected))
            size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6
            print(
                f"| {form} | {size:.1f} | {start_seconds:.1f} | {rate:.1f} | {bleu:.2f} | {same} |",
                flush=True,
            )
            if form in ROUNDED_FORMS:
                meets_bounds &= bleu >= model_bleu - 0.5
            else:
                meets_bounds &= same >= 0.995 * len(lines)
    return 0 if meets_bounds else 1


if __name__ == "__main__":
    sys.exit(main())
