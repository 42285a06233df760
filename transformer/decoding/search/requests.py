"""The input and the output of a search. This module does not import MindSpore."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

Ids = Sequence[int]  # The token ids of a sentence, including its end token.


class SearchRequest(NamedTuple):
    """One source sentence for which the search must find outputs."""

    source: Ids
    prefix: Ids = ()  # The output must start with these ids. They include any `forced_first_id`.
    line_number: int = 0  # Together with the seed, this fixes the random draws of sampling.
    cut_from: int = 0  # The source's original length if it was too long and was cut, or else 0.


class Hypothesis(NamedTuple):
    """One finished output of a search."""

    ids: list[int]  # The last id is the end token, unless the length limit cut the output.
    log_prob: float
    score: float  # The log-probability after the length penalty.
