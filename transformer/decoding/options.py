"""Combine a model's decoding defaults with the caller's options into the options of a search.

This module does not import MindSpore.
"""

# Pydantic evaluates these annotations, and Python 3.9 cannot evaluate `X | None`.

from typing import Any, Optional

from pydantic import ConfigDict, ValidationError

from transformer.config.error_messages import complaint
from transformer.config.sections.decoding import DecodingConfig
from transformer.decoding.search.requests import Ids
from transformer.model.saved_model import ModelCard
from transformer.utils.errors import UserError

_SAMPLES_FOR_MBR = 16


class SearchOptions(DecodingConfig):
    """The decoding options of one search, and the facts about the model that the search needs.

    `DecodingConfig` declares and explains the options. In sampling, `beam` holds the number of
    samples, and `samples` is not used.
    """

    model_config = ConfigDict(frozen=True)

    max_length: int  # Here the limit is always known. It includes the end token.
    bos_id: int
    eos_id: int
    other_eos_ids: tuple[int, ...] = ()  # These also end an output. Only `eos_id` is ever forced.
    # For a decoder-only model, the number of positions that the prompt and the output share.
    prompt_window: Optional[int] = None

    @property
    def eos_ids(self) -> tuple[int, ...]:
        return (self.eos_id, *self.other_eos_ids)

    def is_eos(self, tokens: Any) -> Any:
        """Return whether each id of an array ends an output."""
        result = tokens == self.eos_id
        for eos_id in self.other_eos_ids:
            result |= tokens == eos_id
        return result

    @property
    def renormalizes(self) -> bool:
        """Whether `renormalize` can change this search. It changes no single choice of a token."""
        changes_probabilities = (
            self.banned_ids
            or self.min_length
            or self.no_repeat_ngram
            or self.repetition_penalty != 1
        )
        return (
            self.renormalize and self.beam > 1 and not self.sample and bool(changes_probabilities)
        )

    def apply_length_penalty(self, log_prob: Any, length: Any) -> Any:
        """Return the score of an output. The arguments may be numbers or arrays."""
        measure = (5 + length) / 6 if self.length_measure == "gnmt" else length
        return log_prob / measure**self.length_penalty

    def output_limit(self, source: Ids) -> int:
        """Return the maximum length of the output for `source`, including its end token."""
        if not self.prompt_window:
            return self.max_length
        return min(self.max_length, self.prompt_window + 1 - len(source))

    def is_cut(self, source: Ids, output: Ids) -> bool:
        """Return whether the length limit ended `output`. A forced end token also gives True."""
        reached_limit = len(output) >= self.output_limit(source)
        return reached_limit and (self.forced_end or output[-1] not in self.eos_ids)


def search_options(
    card: ModelCard, /, n_best: int = 1, beam: Optional[int] = None, **options: Any
) -> SearchOptions:
    """Return the model's decoding defaults, overridden by each option that is not None.

    Raise a UserError if an option is invalid or if two options conflict.
    """
    if n_best < 1:
        raise UserError(f"n_best should be at least 1, not {n_best}.")
    options = {"beam": beam, **options}
    overrides = {name: value for name, value in options.items() if value is not None}
    config = _with_overrides(card.decoding, overrides)
    if config.sample and (beam or 1) > 1:
        raise UserError("sampling has no beam. Set samples instead of beam, or turn sampling off.")
    if beam is None or config.sample:
        config = _with_overrides(config, {"beam": _hypothesis_count(config, n_best)})

    tokenizer = card.tokenizers.target
    max_positions = card.spec.max_positions
    if overrides.get("min_length", 0) > (config.max_length or max_positions):
        raise UserError(
            f"min_length is {config.min_length}, which is over max_length "
            f"({config.max_length or max_positions} tokens). Lower min_length."
        )
    if n_best > config.beam:
        needed = f"at least {n_best} samples" if config.sample else f"a beam of at least {n_best}"
        raise UserError(f"the {n_best} best translations need {needed}, not {config.beam}.")
    if config.mbr and config.beam < 2:
        raise UserError("mbr needs several hypotheses. Set beam or samples to at least 2.")
    if (config.forced_first_id or 0) >= tokenizer.vocab_size:
        raise UserError(
            f"forced_first_id should be below the vocabulary size, {tokenizer.vocab_size}."
        )
    banned_ids = {*tokenizer.suppressed_ids(), *config.banned_ids}
    return SearchOptions(
        **config.model_dump(exclude={"max_length", "banned_ids", "samples"}),
        max_length=min(config.max_length or max_positions, max_positions),
        banned_ids=sorted(
            token for token in banned_ids if token is not None and token < tokenizer.vocab_size
        ),
        bos_id=tokenizer.bos_id,
        eos_id=tokenizer.eos_id,
        other_eos_ids=tokenizer.other_eos_ids,
        prompt_window=None if card.spec.has_encoder else max_positions,
    )


def _hypothesis_count(config: DecodingConfig, n_best: int) -> int:
    """Return the number of beams or samples to use when the caller has not set a beam."""
    if not config.sample:
        return max(config.beam, n_best)
    return config.samples or max(_SAMPLES_FOR_MBR if config.mbr else 1, n_best)


def _with_overrides(defaults: DecodingConfig, overrides: dict[str, Any]) -> DecodingConfig:
    """Apply `overrides` to `defaults`. Raise a UserError for an unknown name or a bad value."""
    for name in overrides:
        if name not in DecodingConfig.model_fields:
            raise UserError(
                f"there is no decoding option {name!r}. The options are "
                f"{', '.join(DecodingConfig.model_fields)}."
            )
    try:
        return defaults.with_options(overrides)
    except ValidationError as error:
        problem = error.errors()[0]
        if not problem["loc"]:
            raise UserError(f"{complaint(problem)}.") from None
        raise UserError(
            f"{problem['loc'][0]} {complaint(problem)}, not {problem['input']!r}."
        ) from None
