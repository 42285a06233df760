"""The large recipe fits an Atlas A2. One rank of eight runs, with random weights of its shape."""

import json

import pytest

from tests.npu_emulator import unavailable_reason
from tests.npu_emulator.update_counts import count_update
from transformer.config.loading import load_config, recipes_folder
from transformer.convert.huggingface.families.t5 import T5

pytestmark = [
    pytest.mark.slow,
    pytest.mark.exhaustive,
    pytest.mark.skipif(bool(unavailable_reason()), reason=unavailable_reason() or ""),
]

RANKS = 8
# These are the keys of the config.json of google/flan-t5-xl that differ from T5's defaults.
FLAN_T5_XL = {
    "d_model": 2048,
    "d_ff": 5120,
    "num_heads": 32,
    "num_layers": 24,
    "feed_forward_proj": "gated-gelu",
    "tie_word_embeddings": False,
}


def without_download():
    """Return the overrides that give the recipe the shape of its model, and no weights to read."""
    fields = {**T5.preset, **T5().read_config(FLAN_T5_XL), "tie_output": False}
    fields["activation"] = "gelu_tanh"
    vocabulary = f"tokenizer.vocab_size={fields.pop('vocab_size')}"
    del fields["max_positions"]
    return ["finetune.model=null", f"model={json.dumps(fields)}", vocabulary]


def test_a_card_plans_less_than_60_gigabytes():
    config = load_config(recipes_folder() / "finetune_large.yaml")
    length = config.data.row_length
    rows = config.training.tokens_per_batch // length
    assert config.training.tokens_per_update == RANKS * rows * length  # one micro-batch
    counts = count_update(
        "a2", without_download(), recipe="finetune_large", rows=rows, length=length, ranks=RANKS
    )
    # A card keeps at least its share of the fp32 weights and of Adam's two moments.
    assert 12 * 2.8e9 / RANKS < counts.planned_bytes < 60e9
