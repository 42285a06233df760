"""Check the references of a test set."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from transformer.data.corpus import Example
from transformer.text.lines import is_blank

logger = logging.getLogger(__name__)


def warn_about_blank_references(name: str, examples: Sequence[Example]) -> None:
    """Log a warning if the test set `name` has blank references.

    A pair that is blank on both sides is not counted, because it changes no score.
    """
    missing = []  # These are the numbers of the sentences whose references are all blank.
    ignored_count = 0
    for number, (source, *references) in enumerate(examples, start=1):
        blank_count = 0 if is_blank(source) else sum(map(is_blank, references))
        if blank_count == len(references):
            missing.append(number)
        else:
            ignored_count += blank_count
    if missing:
        logger.warning(
            "%s has %d blank references in %d sentences, the first in sentence %d. The "
            "translations of those sentences are scored as wrong. Add the references, or remove "
            "those pairs.",
            name,
            len(missing),
            len(examples),
            missing[0],
        )
    if ignored_count:
        logger.warning(
            "%s has %d blank references in sentences that have another reference. BLEU, chrF and "
            "TER ignore the blank references.",
            name,
            ignored_count,
        )
