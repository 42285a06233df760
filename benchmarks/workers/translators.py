"""A worker that translates the same lines repeatedly, including their tokenization.

Usage: python -m benchmarks.workers.translators SYSTEM JOB_FILE
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks.workers.protocol import RoundTimer

BEAM = 4
BATCH_SIZE = 32
MAX_LENGTH = 128

Translate = Callable[[list[str]], list[str]]


def mindseq(job: Any) -> Translate:
    from transformer import Translator

    translator = Translator.load(job.model, "cpu", job.precision, source_prefix="")
    return lambda lines: translator.translate(lines, BEAM, BATCH_SIZE, MAX_LENGTH)


def configure_ctranslate2(batch_per_thread: bool, uses_mkl: bool) -> dict[str, int]:
    """Prepare the import of CTranslate2, and return its thread options.

    With `batch_per_thread`, each thread decodes a separate batch. Otherwise all threads work on the
    same batch. `uses_mkl` selects MKL with packed weights, which is not its default.
    """
    if uses_mkl:
        os.environ.update(
            CT2_USE_MKL="1", CT2_PACKED_GEMM="1", CT2_USE_EXPERIMENTAL_PACKED_GEMM="1"
        )
    # Block these imports, because only the converters of CTranslate2 need them.
    sys.modules["torch"] = sys.modules["transformers"] = None
    threads = int(os.environ["OMP_NUM_THREADS"])
    inter, intra = (threads, 1) if batch_per_thread else (1, threads)
    return {"inter_threads": inter, "intra_threads": intra}


def ctranslate2(job: Any, batch_per_thread: bool = True, uses_mkl: bool = False) -> Translate:
    """Return a function that translates with CTranslate2. See `configure_ctranslate2`."""
    import tokenizers

    threads = configure_ctranslate2(batch_per_thread, uses_mkl)
    from ctranslate2 import Translator

    file = Path(job.huggingface_model) / "tokenizer.json"
    tokenizer = (
        tokenizers.Tokenizer.from_file(str(file))
        if file.exists()
        else tokenizers.Tokenizer.from_pretrained(job.huggingface_model)
    )
    compute_type = {"fp32": "float32", "int8": "int8"}[job.precision]
    converted = Path(job.scratch) / "ctranslate2"
    translator = Translator(str(converted), compute_type=compute_type, **threads)

    def translate(lines: list[str]) -> list[str]:
        results = translator.translate_batch(  # This call sorts the lines by length.
            [encoded.tokens for encoded in tokenizer.encode_batch(lines)],
            beam_size=BEAM,
            max_batch_size=BATCH_SIZE,
            max_decoding_length=MAX_LENGTH,
        )
        return tokenizer.decode_batch(
            [[tokenizer.token_to_id(piece) for piece in result.hypotheses[0]] for result in results]
        )

    return translate


def transformers(job: Any) -> Translate:
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(job.huggingface_model)
    model = AutoModelForSeq2SeqLM.from_pretrained(job.huggingface_model).eval()

    def translate(lines: list[str]) -> list[str]:
        sorted_lines = sorted(lines, key=lambda line: len(tokenizer.encode(line)))
        translations = {}
        for start in range(0, len(sorted_lines), BATCH_SIZE):
            batch = sorted_lines[start : start + BATCH_SIZE]
            inputs = tokenizer(batch, padding=True, return_tensors="pt")
            ids = model.generate(**inputs, num_beams=BEAM, max_new_tokens=MAX_LENGTH)
            translations.update(zip(batch, tokenizer.batch_decode(ids, skip_special_tokens=True)))
        return [translations[line] for line in lines]

    return translate


SYSTEMS = {
    "mindseq": mindseq,
    "CTranslate2": ctranslate2,
    "CTranslate2, one batch": partial(ctranslate2, batch_per_thread=False),
    "CTranslate2, MKL": partial(ctranslate2, uses_mkl=True),
    "transformers": transformers,
}

if __name__ == "__main__":
    timer = RoundTimer(warm_up=1, seconds=0)
    job = SimpleNamespace(**json.loads(Path(sys.argv[2]).read_text()))
    translate_lines = SYSTEMS[sys.argv[1]](job)
    translate_lines(job.lines[:8])
    timer.record(0)
    calls = [[line] for line in job.lines] if job.one_at_a_time else [job.lines]
    while True:
        output = [translation for lines in calls for translation in translate_lines(lines)]
        timer.record(len(job.lines), output=output)
