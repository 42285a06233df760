"""Real models beside transformers: logits, greedy output, and t5-small's BLEU.

    .venv/bin/python benchmarks/pretrained.py SOURCE REFERENCE [MODEL...]

SOURCE and REFERENCE are newstest2014, English and German. A MODEL may also be a run folder, which
transformers gets through `export --format hf`. Exits with 1 if a figure misses its bound.
"""

from __future__ import annotations

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

import sacrebleu

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.convert.hub_models import Theirs, largest_logit_difference
from transformer.convert.huggingface.writing import export_huggingface
from transformer.convert.open_model import open_any_model
from transformer.decoding.engines.model_engine import ModelEngine, load_transformer
from transformer.runtime.backend import Backend
from transformer.runtime.device import start_device
from transformer.translation.translator import Translator
from transformer.utils.text_files import iter_lines

MODELS = [
    "google-t5/t5-small",
    "google/flan-t5-small",
    "openai-community/gpt2",
    "facebook/bart-large-cnn",
]
TO_GERMAN = "translate English to German: "


def compare(name: str, sources: list[str], references: list[str]) -> bool:
    stored = open_any_model(name).with_prefix(TO_GERMAN if name in MODELS[:2] else None)
    with tempfile.TemporaryDirectory() as scratch:
        if stored.description:  # one of ours
            export_huggingface(stored.card, stored.read_weights(), Path(scratch))
        theirs = Theirs(scratch if stored.description else name)
    tokenizer, target = stored.card.tokenizers
    model = load_transformer(stored, Backend())
    translator = Translator(ModelEngine(model, target.bos_id), stored.card)

    short = sorted(zip(sources, references), key=lambda pair: len(pair[1]))[:4]
    pairs = [theirs.ids(tokenizer.prefix + source, reference) for source, reference in short]
    difference = largest_logit_difference(model, target.bos_id, theirs, pairs, 64)
    # BART summarises, with its own lengths. The others write at most 40 tokens.
    is_bart = "bart" in name
    texts = [" ".join(sources[at : at + 6]) for at in range(0, 30, 6)] if is_bart else sources[:50]
    limit = {} if is_bart else {"max_new_tokens": 40}
    expected = [theirs.generate(tokenizer.prefix + text, num_beams=1, **limit) for text in texts]
    found = translator.translate(texts, 1, max_length=limit.get("max_new_tokens"))
    same = sum(map(str.__eq__, found, expected))
    print(f"{name}: logits differ by {difference:.1e}; same greedy output: {same} of {len(texts)}")
    holds = difference < 1e-3 and same == len(texts)
    if name == MODELS[0]:
        bleu = sacrebleu.corpus_bleu(translator.translate(sources, 4, 32, 128), [references]).score
        print(f"{name}: {bleu:.2f} BLEU on {len(sources)} lines, at beam 4")
        holds = holds and abs(bleu - 22.6) <= 0.3
    return holds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path)
    parser.add_argument("reference", type=Path)
    parser.add_argument("models", nargs="*", default=MODELS)
    options = parser.parse_args()
    sides = [
        list(itertools.islice(iter_lines(path), 200))
        for path in (options.source, options.reference)
    ]
    start_device("cpu")
    results = [compare(name, *sides) for name in options.models]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
