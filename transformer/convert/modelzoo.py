"""A checkpoint of ModelZoo's Transformer as a stored model."""

from __future__ import annotations

import functools
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from transformer.config.schema import Config
from transformer.convert.weight_names import stacked_names
from transformer.model.saved_model import ModelCard, StoredModel
from transformer.model.spec import ModelSpec
from transformer.model.weight_table import check_shapes
from transformer.text.tokenizers.modelzoo import ModelZooTokenizer
from transformer.text.tokenizers.pair import Tokenizers
from transformer.utils.errors import UserError
from transformer.utils.tensor_files import LazyTensors

_RENAMES = (
    (r"^target_embedding", "embedding_lookup.embedding_table"),
    (r"^(\w+)\.norm", r"\1.layer_preprocess.layernorm"),
    (r"^(encoder.*)self_attention", r"\1attention"),
    (r"\.norm", ".preprocess.layernorm"),
    *((r"\.qkv", ".attention.{query,key,value}_layer"), (r"\.kv", ".attention.{key,value}_layer")),
    *((r"\.query\.", ".attention.query_layer."), (r"\.output", ".attention.out_layer")),
    *(("feed_forward", "feedforward"), (r"\.up", ".conv1"), (r"\.down", ".conv2"), ("^", "tfm_")),
)
# Wrapping cells put prefixes before a name, and the optimizer's copies have prefixes of their own.
_WEIGHT = re.compile(r"(?:(?:network|transformer|_backbone|tfm_decoder\.decoder)\.)*(tfm_.*)")


def open_checkpoint(path: Path, config: Config) -> StoredModel:
    """`config` describes the model, as ModelZoo's own config does once it is loaded."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Name a .ckpt file of ModelZoo's Transformer.")
    if config.model.positions != "sinusoidal_inclusive":
        raise UserError(
            f"{path} needs ModelZoo's own config. For use with one of ours, make a model of it "
            f"first: mindseq import {path} --modelzoo-config F --vocab F --output D"
        )
    spec, options = ModelSpec.from_config(config), config.tokenizer
    tokenizer = ModelZooTokenizer.read(options.vocab, options.codes, spec.vocab_size)
    card = ModelCard(
        spec,
        Tokenizers(tokenizer, tokenizer),
        config.decoding,
        config.data.target_language,
        bleu_tokenizer=config.data.bleu_tokenizer,
    )

    def read_weights() -> LazyTensors:
        arrays, shapes = _load(path), spec.weight_shapes()
        sources = {ours: stacked_names(ours, _RENAMES) for ours in shapes}
        expected = {
            name: (shapes[ours][0] // len(names), *shapes[ours][1:])
            for ours, names in sources.items()
            for name in names
        }
        found = {name: array.shape for name, array in arrays.items()}
        check_shapes(path, found, expected, "Name the config that it was trained with.")
        return LazyTensors(
            shapes, lambda ours: np.concatenate([arrays[one] for one in sources[ours]])
        )

    return StoredModel(path.parent, card, {}, False, functools.cache(read_weights))


def with_vocabulary(stored: StoredModel, vocab: str | None, codes: str | None) -> StoredModel:
    """A model that was trained on ModelZoo's ids, with the pieces that they stand for."""
    if not (vocab or codes):
        return stored
    source, target = stored.card.tokenizers
    if not (vocab and isinstance(target, ModelZooTokenizer)):
        raise UserError("a vocabulary, with or without codes, is for a model of ModelZoo's ids.")
    tokenizer = ModelZooTokenizer.read(vocab, codes, stored.card.spec.vocab_size)
    tokenizers = Tokenizers(tokenizer.with_prefix(source.prefix), tokenizer)
    return replace(stored, card=replace(stored.card, tokenizers=tokenizers))


def _load(path: Path) -> dict[str, np.ndarray]:
    import mindspore as ms

    try:
        stored = ms.load_checkpoint(
            str(path), choice_func=lambda name: bool(_WEIGHT.fullmatch(name))
        )
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"{path} is not a sound checkpoint of ModelZoo's Transformer "
            f"({' '.join(str(error).split())[:200]})."
        ) from error
    return {_WEIGHT.sub(r"\1", name): tensor.asnumpy() for name, tensor in stored.items()}
