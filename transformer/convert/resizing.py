"""Give a starting model more tokens or other layers, as the `finetune` section asks."""

from __future__ import annotations

import logging
import re
from collections import Counter
from dataclasses import replace

import numpy as np

from transformer.config.schema import Config
from transformer.config.sections.model import LayerChoice
from transformer.data.corpus import open_split
from transformer.data.prepare.chunks import iter_chunks
from transformer.model.saved_model import StoredModel
from transformer.text.tokenizers.base import Tokenizer
from transformer.text.tokenizers.coverage import count_characters
from transformer.text.tokenizers.new_tokens import unknown_characters, with_new_tokens
from transformer.text.tokenizers.pair import Tokenizers
from transformer.utils.errors import UserError
from transformer.utils.tensor_files import LazyTensors
from transformer.utils.text_files import BAD_BYTES

logger = logging.getLogger(__name__)

_LAYER_NAME = re.compile(r"^(encoder|decoder)\.layers\.(\d+)\.")
# A token that the old tokenizer cannot spell starts as the mean of this many random rows. Such
# tokens differ from each other, and the logit of a mean never exceeds the highest old logit.
_RANDOM_ROWS = 4


def with_layers(stored: StoredModel, choice: LayerChoice) -> StoredModel:
    """Return the model that consists of the chosen layers, in their listed order."""
    chosen: dict[str, list[int]] = choice.model_dump(exclude_none=True)
    if not chosen:
        return stored
    for stack, indices in chosen.items():
        depth = getattr(stored.card.spec, f"{stack}_layers")
        if not depth:
            raise UserError(f"finetune.model has no {stack}. Remove finetune.layers.{stack}.")
        if max(indices) >= depth:
            raise UserError(
                f"finetune.layers.{stack} has {max(indices)}, but the {stack} of finetune.model "
                f"has the layers 0 to {depth - 1}. Choose among those."
            )
    depths = {f"{stack}_layers": len(indices) for stack, indices in chosen.items()}
    spec = stored.card.spec.model_copy(update=depths)

    def old_name(name: str) -> str:
        match = _LAYER_NAME.match(name)
        if not match or match[1] not in chosen:
            return name
        return f"{match[1]}.layers.{chosen[match[1]][int(match[2])]}.{name[match.end() :]}"

    def read_weights() -> LazyTensors:
        weights = stored.read_weights()
        return LazyTensors(spec.weight_table(), lambda name: weights[old_name(name)])

    card = replace(stored.card, spec=spec)
    return replace(stored, card=card, read_weights=read_weights, read_unverified_weights=None)


def with_added_tokens(stored: StoredModel, config: Config) -> StoredModel:
    """Return the model with the tokens of `finetune.add_tokens`, and with embeddings for them."""
    if not config.finetune.add_tokens:
        return stored
    old_spec, old_tokenizers = stored.card.spec, stored.card.tokenizers
    is_shared = old_spec.source_vocab_size is None
    if config.finetune.add_tokens == "auto":
        source_tokens, target_tokens = _missing_characters(config, old_tokenizers)
        if is_shared:
            source_tokens = target_tokens = [*source_tokens, *target_tokens]
    else:
        source_tokens = target_tokens = config.finetune.add_tokens
    try:
        source, source_ids = with_new_tokens(old_tokenizers.source, source_tokens)
        target, target_ids = with_new_tokens(old_tokenizers.target, target_tokens)
        if config.finetune.add_tokens != "auto":
            _check_tokens(source, list(source_ids))
    except UserError as error:
        raise UserError(f"finetune.add_tokens: {error}") from error
    logger.info("finetune.add_tokens adds %d tokens.", len({*source_ids, *target_ids}))
    _warn_of_changed_spaces(target, list(target_ids))
    sizes = {
        "vocab_size": target.vocab_size,
        "source_vocab_size": None if is_shared else source.vocab_size,
    }
    spec = old_spec.model_copy(update=sizes)
    table = spec.weight_table()

    def read_weights() -> LazyTensors:
        weights = stored.read_weights()

        def read(name: str) -> np.ndarray:
            if name not in spec.token_weight_names:
                return weights[name]
            if name == "source_embedding":
                rows = _rows_to_average(old_tokenizers.source, source_ids)
            else:
                rows = _rows_to_average(old_tokenizers.target, target_ids)
            return _grow(weights[name], table[name].shape[0], rows)

        return LazyTensors(table, read)

    return replace(
        stored,
        card=replace(stored.card, spec=spec, tokenizers=Tokenizers(source, target)),
        read_weights=read_weights,
        read_unverified_weights=None,
        weight_type="fp32",  # A narrower type would round the new rows.
    )


def _missing_characters(config: Config, tokenizers: Tokenizers) -> list[list[str]]:
    """Return the characters of the training text that each side's tokenizer does not know."""
    source_counts = Counter(tokenizers.source.prefix + "".join(config.data.tags))
    target_counts: Counter[str] = Counter()
    for chunk in iter_chunks(open_split(config.data, "train", tokenizers)):
        for counts, texts in ((source_counts, chunk.sources), (target_counts, chunk.targets)):
            counts.update(count_characters([text for text in texts if BAD_BYTES not in text]))
    return list(map(unknown_characters, tokenizers, (source_counts, target_counts)))


def _check_tokens(tokenizer: Tokenizer, tokens: list[str]) -> None:
    """Raise a UserError for a token that is still split, or that the tokenizer changes."""
    for token in tokens:
        # A token may be preceded by the mark for the start of a word.
        ids = tokenizer.encode(token)
        is_whole = (
            bool(ids) and ids[-1] != tokenizer.unk_id and not tokenizer.decode(ids[:-1]).strip()
        )
        if not is_whole or tokenizer.decode(ids).strip() not in ("", tokenizer.normalise(token)):
            raise UserError(
                f"{token[:100]!r} cannot be one token, because the tokenizer splits or changes it "
                f"to {[tokenizer.decode([piece]) for piece in ids[:10]]}. Remove that token."
            )


def _warn_of_changed_spaces(tokenizer: Tokenizer, tokens: list[str]) -> None:
    def keeps_spaces(token: str) -> bool:
        if not tokenizer.decode(tokenizer.encode(token)).strip():
            return True  # The token is never part of an output. A language code is an example.
        text = f"a {token} a{token}a"
        return tokenizer.decode(tokenizer.encode(text)) == text

    if changed := [token for token in tokens if not keeps_spaces(token)]:
        logger.warning(
            "The tokenizer adds or drops a space beside %d of the new tokens, such as %r. The "
            "model's output will have the same fault.",
            len(changed),
            changed[0][:100],
        )


def _rows_to_average(old: Tokenizer, new_ids: dict[str, int]) -> dict[int, list[int]]:
    """Map each new id to the old ids whose embeddings it starts from."""
    first_new_id = min([old.vocab_size, *new_ids.values()])
    rows = {}
    for token, new_id in new_ids.items():
        spelling = old.encode(token)
        if not spelling or old.unk_id in spelling:
            rng = np.random.RandomState(new_id)
            spelling = rng.randint(first_new_id, size=_RANDOM_ROWS).tolist()
        rows[new_id] = spelling
    return rows


def _grow(old: np.ndarray, size: int, rows_to_average: dict[int, list[int]]) -> np.ndarray:
    """Return a table or a bias with `size` rows, in which each new row is a mean of old rows."""
    grown = np.empty((size, *old.shape[1:]), old.dtype)
    grown[: len(old)] = old
    grown[len(old) :] = old.mean(axis=0)  # The tokenizer may have had ids that the table lacked.
    for new_id, old_ids in rows_to_average.items():
        grown[new_id] = old[old_ids].mean(axis=0)
    return grown
