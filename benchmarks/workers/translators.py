"""`python -m benchmarks.contest.translators SIDE JOB` translates text to text, again and again."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks.contest.turns import RotaryCosSin

BEAM, BATCH, LONGEST = 4, 32, 128

Translate = Callable[[list[str]], list[str]]


def mindseq(job: Any) -> Translate:
    from transformer import Translator

    translator = Translator.load(job.model, "cpu", source_prefix="")
    return lambda lines: translator.translate(lines, BEAM, BATCH, LONGEST)


def ctranslate2(job: Any, compute_type: str, by_batch: bool = True) -> Translate:
    """Its threads take a batch each, or else all work on one."""
    import tokenizers

    converted = Path(job.scratch) / "ctranslate2"
    sys.modules["torch"] = sys.modules["transformers"] = None  # which only its converters need
    from ctranslate2 import Translator

    file = Path(job.their_model) / "tokenizer.json"
    tokenizer = (
        tokenizers.Tokenizer.from_file(str(file))
        if file.exists()
        else tokenizers.Tokenizer.from_pretrained(job.their_model)
    )
    threads = int(os.environ["OMP_NUM_THREADS"])
    inter, intra = (threads, 1) if by_batch else (1, threads)
    translator = Translator(
        str(converted), compute_type=compute_type, inter_threads=inter, intra_threads=intra
    )

    def translate(lines: list[str]) -> list[str]:
        found = translator.translate_batch(  # it sorts by length itself
            [encoded.tokens for encoded in tokenizer.encode_batch(lines)],
            beam_size=BEAM,
            max_batch_size=BATCH,
            max_decoding_length=LONGEST,
        )
        return tokenizer.decode_batch(
            [[tokenizer.token_to_id(piece) for piece in one.hypotheses[0]] for one in found]
        )

    return translate


def transformers(job: Any) -> Translate:
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(job.their_model)
    model = AutoModelForSeq2SeqLM.from_pretrained(job.their_model).eval()

    def translate(lines: list[str]) -> list[str]:
        order, found = sorted(lines, key=lambda line: len(tokenizer.encode(line))), {}
        for start in range(0, len(order), BATCH):
            batch = order[start : start + BATCH]
            inputs = tokenizer(batch, padding=True, return_tensors="pt")
            ids = model.generate(**inputs, num_beams=BEAM, max_new_tokens=LONGEST)
            found.update(zip(batch, tokenizer.batch_decode(ids, skip_special_tokens=True)))
        return [found[line] for line in lines]

    return translate


SIDES = {
    "mindseq": mindseq,
    "CTranslate2 fp32": partial(ctranslate2, compute_type="float32"),
    "CTranslate2 fp32, one batch": partial(ctranslate2, compute_type="float32", by_batch=False),
    "CTranslate2 int8": partial(ctranslate2, compute_type="int8"),
    "transformers": transformers,
}

if __name__ == "__main__":
    turns = RotaryCosSin(warm_up=1, seconds=0)
    given = SimpleNamespace(**json.loads(Path(sys.argv[2]).read_text()))
    translate_lines = SIDES[sys.argv[1]](given)
    translate_lines(given.lines[:8])
    turns.record(0)
    while True:
        turns.record(len(given.lines), output=translate_lines(given.lines))
