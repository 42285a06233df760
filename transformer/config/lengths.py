"""Parse training durations, given in updates, epochs, tokens or as a fraction of the run."""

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
    """Return the amount and the unit of a length such as `2ep`, or raise a ValueError.

    The unit is "updates", "epochs", "tokens" or "share". A share is a fraction of the whole run,
    between 0 and 1.
    """
    match = re.fullmatch(r"([0-9][0-9_]*(?:\.[0-9]*)?(?:e\+?[0-9]{1,2})?) ?([a-z%]*)", str(length))
    if match and match[2] in _UNITS:
        unit, factor = _UNITS[match[2]]
        amount = float(match[1].replace("_", "")) * factor
        if _is_in_range(amount, unit):
            return amount, unit
    raise ValueError("should be a whole number of updates, or a length such as 2ep, 5e6tok or 10%")


def _is_in_range(amount: float, unit: str) -> bool:
    if unit == "updates":
        return amount < 2**31 and amount.is_integer()
    return amount <= 1 if unit == "share" else amount < 1e18


def _check_length(length: Any) -> Any:
    amount, unit = parse_length(length)
    return int(amount) if unit == "updates" else length


def _check_positive_length(length: Any) -> Any:
    if not parse_length(length)[0]:
        raise ValueError("should be greater than 0")
    return _check_length(length)


Length = Annotated[Union[int, str], BeforeValidator(_check_length)]
PositiveLength = Annotated[Union[int, str], BeforeValidator(_check_positive_length)]


class Units(NamedTuple):
    """The factors that convert epochs and tokens to updates for the data of one run.

    Both factors are means over the corpus, so they do not depend on the number of ranks.
    """

    updates_per_epoch: float
    tokens_per_update: float  # This counts target tokens, without padding.

    def split(self, length: Union[int, str]) -> tuple[float, float]:
        """Return `length` as (updates, fraction of the run). At least one of the two is 0.

        A fraction is not converted to updates, because the length of the run may still change.
        """
        amount, unit = parse_length(length)
        updates_per_unit = {"epochs": self.updates_per_epoch, "tokens": 1 / self.tokens_per_update}
        return (0.0, amount) if unit == "share" else (amount * updates_per_unit.get(unit, 1.0), 0.0)
