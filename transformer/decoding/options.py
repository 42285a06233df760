"""From a model's defaults and what is asked for to the options of a search. No MindSpore."""

from __future__ import annotations

from typing import Any

from pydantic import ValidationError

from transformer.config.error_messages import complaint
from transformer.config.sections.decoding import DecodingConfig
from transformer.decoding.search.logits_processors import SearchOptions
from transformer.model.saved_model import ModelCard
from transformer.utils.errors import UserError

_SAMPLES_FOR_MBR = 16


def search_options(
    card: ModelCard, /, n_best: int = 1, beam: int | None = None, **others: Any
) -> SearchOptions:
    """The model's defaults with the given options over them, checked."""
    if n_best < 1:
        raise UserError(f"n_best should be at least 1, not {n_best}.")
    given = {name: value for name, value in {"beam": beam, **others}.items() if value is not None}
    options = checked_decoding(card.decoding, given)
    if options.sample and (beam or 1) > 1:
        raise UserError("sampling has no beam. Ask for a number of samples, or turn sampling off.")
    if beam is None or options.sample:
        usual = (_SAMPLES_FOR_MBR if options.mbr else 1) if options.sample else options.beam
        options = checked_decoding(options, {"beam": options.samples or max(usual, n_best)})
    if given.get("min_length", 0) > (options.max_length or card.spec.max_positions):
        raise UserError(f"min_length is {options.min_length}, which is over max_length.")
    if n_best > options.beam:
        needed = f"at least {n_best} samples" if options.sample else f"a beam of at least {n_best}"
        raise UserError(f"the {n_best} best need {needed}, not {options.beam}.")
    if options.mbr and options.beam < 2:
        raise UserError("mbr chooses among several hypotheses. Raise the beam or the samples.")
    tokenizer, limit = card.tokenizers.target, card.spec.max_positions
    if (options.forced_first_id or 0) >= tokenizer.vocab_size:
        raise UserError(f"forced_first_id should be below {tokenizer.vocab_size}.")
    banned = {*tokenizer.suppressed_ids(), *options.banned_ids}
    return SearchOptions(
        **options.model_dump(exclude={"max_length", "banned_ids", "samples"}),
        max_length=min(options.max_length or limit, limit),
        bos_id=tokenizer.bos_id,
        eos_id=tokenizer.eos_id,
        banned_ids=tuple(sorted(token for token in banned if token is not None)),
        prompt_window=None if card.spec.has_encoder else limit,
    )


def checked_decoding(defaults: DecodingConfig, given: dict[str, Any]) -> DecodingConfig:
    for unknown in given.keys() - DecodingConfig.model_fields.keys():
        raise UserError(
            f"there is no decoding option {unknown!r}, only "
            f"{', '.join(DecodingConfig.model_fields)}."
        )
    try:
        return defaults.with_options(given)
    except ValidationError as error:
        finding = error.errors()[0]
        if not finding["loc"]:
            raise UserError(f"{complaint(finding)}.") from None
        raise UserError(
            f"{finding['loc'][0]} {complaint(finding)}, not {finding['input']!r}."
        ) from None
