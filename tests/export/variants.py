"""Small models of each family as folders, and their exports beside them."""

from dataclasses import replace

import numpy as np
import pytest

from tests.kernels.cases import variant
from transformer import Translator
from transformer.cli.main import main
from transformer.data.sample_task import sample_pairs
from transformer.model.saved_model import save_model

SENTENCES = [source for source, _ in sample_pairs("test")[:200]]
_SHORT = [" ".join(line.split()[: 1 + at % 4]) for at, line in enumerate(SENTENCES[:22])]


def saved_variant(name, translator, folder, in_fp16=False, **decoding):
    """With `translator`'s tokenizer. `in_fp16` gives weights that lose nothing in that type."""
    tokenizer = translator.card.tokenizers.target
    spec, weights = variant(name, tokenizer.vocab_size)
    table = weights.get("output_embedding", weights["target_embedding"])
    table[tokenizer.eos_id] *= 4  # so that some outputs end early
    if in_fp16:
        weights = {key: one.astype(np.float16).astype(np.float32) for key, one in weights.items()}
    decoding = translator.card.decoding.with_options({"max_length": 11, **decoding})
    save_model(folder / "model", replace(translator.card, spec=spec, decoding=decoding), weights)
    return folder / "model"


def exported(model, flags, folder=None):
    """It has moved since it was written."""
    folder = folder or model.parent
    assert main(["export", "--model", str(model), "--output", f"{folder}/a", *flags.split()]) == 0
    return (folder / "a").rename(folder / "moved")


def assert_same_results(folder, model, lines=_SHORT, **options):
    export, own = Translator.load(folder), Translator.load(model)
    found, expected = (
        [best for (best,) in one.translate_n_best(lines, 1, **options)] for one in (export, own)
    )
    assert [one.text for one in found] == [one.text for one in expected]
    assert np.array([one[1:] for one in found]) == pytest.approx(
        np.array([one[1:] for one in expected]), abs=2e-3
    )
    return export
