"""Compare real models with transformers: their logits, their greedy output, and t5-small's BLEU.

    .venv/bin/python benchmarks/pretrained.py SOURCE REFERENCE [MODEL...]

SOURCE and REFERENCE are the English and German files of newstest2014. A MODEL may also be a run
folder, which is converted for transformers as by `export --format hf`. The exit status is 1 if a
figure misses its bound.
"""

from __future__ import annotations

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

import sacrebleu

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.convert.hub_models import TransformersReference, largest_logit_difference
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
    """Print how a model compares with transformers, and return whether it meets the bounds."""
    stored = open_any_model(name).with_prefix(TO_GERMAN if name in MODELS[:2] else None)
    with tempfile.TemporaryDirectory() as scratch:
        if stored.description:  # The model is in mindseq's format.
            export_huggingface(stored.card, stored.read_weights(), Path(scratch))
        reference_model = TransformersReference(scratch if stored.description else name)
    tokenizer, target = stored.card.tokenizers
    model = load_transformer(stored, Backend())
    translator = Translator(ModelEngine(model, target.bos_id), stored.card)

    shortest = sorted(zip(sources, references), key=lambda pair: len(pair[1]))[:4]
    pairs = [
        reference_model.ids(tokenizer.prefix + source, reference) for source, reference in shortest
    ]
    difference = largest_logit_difference(model, target.bos_id, reference_model, pairs, 64)
    # BART writes summaries, with the length limits of its config. The others get 40 tokens.
    is_bart = "bart" in name
    texts = (
        [" ".join(sources[start : start + 6]) for start in range(0, 30, 6)]
        if is_bart
        else sources[:50]
    )
    limit = {} if is_bart else {"max_new_tokens": 40}
    expected = [
        reference_model.generate(tokenizer.prefix + text, num_beams=1, **limit) for text in texts
    ]
    translations = translator.translate(texts, 1, max_length=limit.get("max_new_tokens"))
    same = sum(map(str.__eq__, translations, expected))
    print(f"{name}: logits differ by {difference:.1e}; same greedy output: {same} of {len(texts)}")
    meets_bounds = difference < 1e-3 and same == len(texts)
    if name == MODELS[0]:
        bleu = sacrebleu.corpus_bleu(translator.translate(sources, 4, 32, 128), [references]).score
        print(f"{name}: {bleu:.2f} BLEU on {len(sources)} lines, at beam 4")
        meets_bounds = meets_bounds and abs(bleu - 22.6) <= 0.3
    return meets_bounds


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
