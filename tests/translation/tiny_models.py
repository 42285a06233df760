"""Random models that need no training, and an engine that records its sources."""

import functools
import json

import numpy as np

from tests.kernels.cases import variant
from transformer import Translator
from transformer.config.sections.decoding import DecodingConfig
from transformer.data.sample_task import sample_pairs
from transformer.decoding.engines.closed_batch import ClosedBatchEngine, StepOutput
from transformer.model.saved_model import ModelCard, save_model
from transformer.text.tokenizers.pair import Tokenizers
from transformer.text.tokenizers.sentence_piece import train_sentence_piece

TAG = "<2de>"


@functools.cache
def tiny_tokenizer():
    lines = [text for pair in sample_pairs("valid") for text in pair]
    return train_sentence_piece(lines, 400, tags=[TAG])


def tiny_card(family="plain", tokenizer=None, **decoding):
    """Return the card of a model with 48 positions. The family "gpt" has no encoder."""
    tokenizer = tokenizer or tiny_tokenizer()
    spec, _ = variant(family, tokenizer.vocab_size)
    options = DecodingConfig(**{"beam": 1, "max_length": 6, **decoding})
    return ModelCard(spec, Tokenizers(tokenizer, tokenizer), options, None, (TAG,))


def save_tiny_model(folder, family="plain", strips_text=False, scale=1.0):
    card = tiny_card(family)
    _, weights = variant(family, card.spec.vocab_size)
    weights["decoder.norm.beta"] *= scale
    save_model(folder, card, weights)
    description = json.loads((folder / "model.json").read_text())
    (folder / "model.json").write_text(json.dumps({**description, "strips_text": strips_text}))
    return folder


class RecordingEngine(ClosedBatchEngine):
    """Records its sources, and writes the word "am" `length` times before the end token."""

    def __init__(self, tokenizer, length):
        self.sources = []
        self.bos_id = tokenizer.bos_id
        self._tokenizer = tokenizer
        self._length = length

    def start(self, sources, beam, batch_size):
        self.sources += map(list, sources)
        return {"steps": 0}

    def step(self, state, tokens, parents, top_k):
        state["steps"] += 1
        size = self._tokenizer.vocab_size
        word = self._tokenizer.encode("am")[-1]
        log_probs = np.full((*tokens.shape, size), -30.0)
        log_probs[..., self._tokenizer.eos_id if state["steps"] > self._length else word] = -0.01
        all_tokens = np.broadcast_to(np.arange(size), log_probs.shape)
        return StepOutput(all_tokens, log_probs, log_probs[..., :1] * 0)


def recording_translator(card, length=2):
    return Translator(RecordingEngine(card.tokenizers.target, length), card)
