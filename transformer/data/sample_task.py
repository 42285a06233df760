"""The built-in sample task translates numbers, dates and times from English to German.

The task needs no download, and a small model learns it in minutes. The model must still learn
reordering ("twenty-one" is "einundzwanzig") and arithmetic ("half past two" is "halb drei").
"""

# ruff: noqa: SIM905

from __future__ import annotations

import functools
import random

Pair = tuple[str, str]

_SIZES = {"test": 300, "valid": 200, "train": 12000}

_SMALL_EN = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
).split()
_SMALL_DE = (
    "null eins zwei drei vier fünf sechs sieben acht neun zehn elf zwölf dreizehn vierzehn "
    "fünfzehn sechzehn siebzehn achtzehn neunzehn"
).split()
_TENS_EN = "twenty thirty forty fifty sixty seventy eighty ninety".split()
_TENS_DE = "zwanzig dreißig vierzig fünfzig sechzig siebzig achtzig neunzig".split()
_ORDINALS_EN = {
    "one": "first",
    "two": "second",
    "three": "third",
    "five": "fifth",
    "eight": "eighth",
    "nine": "ninth",
    "twelve": "twelfth",
    "twenty": "twentieth",
    "thirty": "thirtieth",
}
_ORDINALS_DE = {1: "ersten", 3: "dritten", 7: "siebten", 8: "achten"}
_MONTHS_EN = (
    "January February March April May June July August September October November December"
).split()
_MONTHS_DE = (
    "Januar Februar März April Mai Juni Juli August September Oktober November Dezember"
).split()
_WEEKDAYS_EN = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()
_WEEKDAYS_DE = "Montag Dienstag Mittwoch Donnerstag Freitag Samstag Sonntag".split()
_EVENTS = (
    ("The train leaves", "Der Zug fährt"),
    ("The concert starts", "Das Konzert beginnt"),
    ("The shop opens", "Der Laden öffnet"),
    ("The course ends", "Der Kurs endet"),
    ("We meet", "Wir treffen uns"),
)
_SUBJECTS = (("We need", "Wir brauchen"), ("She buys", "Sie kauft"), ("I have", "Ich habe"))
_THINGS = (
    ("apples", "Äpfel"),
    ("books", "Bücher"),
    ("chairs", "Stühle"),
    ("tickets", "Karten"),
    ("candles", "Kerzen"),
)


def sample_pairs(split: str) -> list[Pair]:
    """Return the pairs of `train`, `valid` or `test`. No sentence is in two splits."""
    return list(_generate_splits()[split])


@functools.cache
def _generate_splits() -> dict[str, list[Pair]]:
    rng = random.Random(0)  # the test pairs must not depend on the seed of a run
    target_of: dict[str, str] = {}
    while len(target_of) < sum(_SIZES.values()):
        source, target = rng.choice((_random_purchase, _random_appointment, _random_appointment))(
            rng
        )
        target_of[source] = target
    pairs = list(target_of.items())
    rng.shuffle(pairs)
    return {split: [pairs.pop() for _ in range(size)] for split, size in _SIZES.items()}


def _random_purchase(rng: random.Random) -> Pair:
    parts = [rng.choice(_SUBJECTS)]
    for index, thing in enumerate(rng.sample(_THINGS, rng.randint(1, 2))):
        if index > 0:
            parts.append(("and", "und"))
        parts += [_spell_number(rng.randint(2, 99)), thing]
    return _join_sentence(parts)


def _random_appointment(rng: random.Random) -> Pair:
    day = rng.randrange(7)
    weekday = (f"on {_WEEKDAYS_EN[day]}", f"am {_WEEKDAYS_DE[day]}")
    date = _random_date(rng)
    time = _random_time(rng)
    when = rng.choice(([date], [time], [weekday, time], [date, time]))
    return _join_sentence([rng.choice(_EVENTS), *when])


def _join_sentence(parts: list[Pair]) -> Pair:
    return " ".join(en for en, _ in parts) + ".", " ".join(de for _, de in parts) + "."


def _spell_number(value: int) -> Pair:
    if value < 20:
        return _SMALL_EN[value], _SMALL_DE[value]
    tens, units = divmod(value, 10)
    en, de = _TENS_EN[tens - 2], _TENS_DE[tens - 2]
    if not units:
        return en, de
    return f"{en}-{_SMALL_EN[units]}", f"{'ein' if units == 1 else _SMALL_DE[units]}und{de}"


def _random_date(rng: random.Random) -> Pair:
    month = rng.randrange(12)
    day = rng.randint(1, 28 if month == 1 else 30)
    en, de = _spell_number(day)
    tens, hyphen, last = en.rpartition("-")
    en = tens + hyphen + _ORDINALS_EN.get(last, last + "th")
    de = _ORDINALS_DE.get(day, de + ("ten" if day < 20 else "sten"))
    return f"on the {en} of {_MONTHS_EN[month]}", f"am {de} {_MONTHS_DE[month]}"


def _random_time(rng: random.Random) -> Pair:
    hour = rng.randint(1, 12)
    en, de = _spell_number(hour)
    next_hour_de = _SMALL_DE[hour % 12 + 1]
    before_uhr = "ein" if hour == 1 else de
    minutes_en, minutes_de = _spell_number(rng.randint(10, 59))
    return rng.choice(
        (
            (f"at {en} o'clock", f"um {before_uhr} Uhr"),
            (f"at half past {en}", f"um halb {next_hour_de}"),
            (f"at a quarter past {en}", f"um Viertel nach {de}"),
            (f"at a quarter to {en}", f"um Viertel vor {de}"),
            (f"at {en} {minutes_en}", f"um {before_uhr} Uhr {minutes_de}"),
        )
    )
