"""Stretches of training: in updates, epochs, tokens, or a share of the run."""

import re
from typing import Annotated, Any, NamedTuple, Union

from pydantic import BeforeValidator

_UNITS = {
    **dict.fromkeys(("", "ba", "update", "updates"), ("updates", 1.0)),
    **dict.fromkeys(("ep", "epoch", "epochs"), ("epochs", 1.0)),
    **dict.fromkeys(("tok", "token", "tokens"), ("tokens", 1.0)),
    "dur": ("share", 1.0),
    "%": ("share", 0.01),
}


def parse_length(length: Any) -> tuple[float, str]:
    """The amount, and its unit: updates, epochs, tokens or share."""
    match = re.fullmatch(r"([0-9][0-9_]*(?:\.[0-9]*)?(?:e\+?[0-9]{1,2})?) ?([a-z%]*)", str(length))
    if match and match[2] in _UNITS:
        unit, factor = _UNITS[match[2]]
        amount = float(match[1].replace("_", "")) * factor
        is_whole = amount < 2**31 and amount.is_integer()
        if {"updates": is_whole, "share": amount <= 1}.get(unit, amount < 1e18):
            return amount, unit
    raise ValueError("should be a whole number of updates, or such as 2ep, 5e6tok or 10%")


def _checked(length: Any) -> Any:
    amount, unit = parse_length(length)
    return int(amount) if unit == "updates" else length


def _positive(length: Any) -> Any:
    if not parse_length(length)[0]:
        raise ValueError("should be greater than 0")
    return _checked(length)


Length = Annotated[Union[int, str], BeforeValidator(_checked)]
PositiveLength = Annotated[Union[int, str], BeforeValidator(_positive)]


class Units(NamedTuple):
    """What a run's data makes of epochs and tokens. Both are means, the same on any ranks."""

    updates_per_epoch: float
    tokens_per_update: float  # real target tokens

    def split(self, length: Union[int, str]) -> tuple[float, float]:
        """As a number of updates plus a share of the run, whose length may yet change."""
        amount, unit = parse_length(length)
        each = {"epochs": self.updates_per_epoch, "tokens": 1 / self.tokens_per_update}
        return (0.0, amount) if unit == "share" else (amount * each.get(unit, 1.0), 0.0)
