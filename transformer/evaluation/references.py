"""Checking the references of a test set."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from transformer.data.corpus import Example
from transformer.text.lines import is_blank

logger = logging.getLogger(__name__)


def warn_about_blank_references(name: str, examples: Sequence[Example]) -> None:
    """A pair that is blank on both sides changes no score, and is not counted."""
    missing, replaced = [], 0
    for number, (source, *references) in enumerate(examples, start=1):
        blanks = 0 if is_blank(source) else sum(map(is_blank, references))
        if blanks == len(references):
            missing.append(number)
        else:
            replaced += blanks
    if missing:
        logger.warning(
            "%s has %d blank references in %d sentences, the first in sentence %d. Their "
            "translations count as wrong. Fill them in, or remove those pairs.",
            name,
            len(missing),
            len(examples),
            missing[0],
        )
    if replaced:
        logger.warning(
            "%s has %d blank references in sentences that have another reference. BLEU, chrF and "
            "TER leave the blank ones out.",
            name,
            replaced,
        )
