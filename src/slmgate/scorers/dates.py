"""Dates as people write them."""

import re
from contextlib import suppress
from datetime import date
from functools import cache

from slmgate.scorers.numerals import locale_named

_MAX_CHARACTERS = 80
_TIME = re.compile(
    r"(?:(?<=\d)t|,? (?:at |um )?)\d\d?:\d\d(?::\d\d(?:\.\d+)?)? ?(?:[ap]m|uhr)? ?(?:z|utc|[-+][\d:]+)?$"
)
_FILLERS = {"st", "nd", "rd", "th", "of", "the", "de", "del", "er", "le", "den", "am", "г", "年", "月", "日"}


def readings(text: str, locale: str | None) -> set[date]:
    """The dates that a text can mean: two for `01/02/2024` without a locale, and none if it is not a date."""
    if len(text) > _MAX_CHARACTERS:
        return set()
    text = _TIME.sub("", text.strip().casefold())
    numbers = (
        list(compact.groups()) if (compact := re.fullmatch(r"(\d{4})(\d\d)(\d\d)", text)) else re.findall(r"\d+", text)
    )
    words = [word for word in re.findall(r"[^\W\d_]+", text) if word not in _FILLERS]
    names = _names("en") | _names(locale or "en") if words else {}
    if any(word not in names for word in words):
        return set()
    # A weekday's short name can be a month's too, and the weekday comes first.
    months = [names[word] for word in words if names[word]][-1:]
    if len(months) + len(numbers) != 3:
        return set()
    days = set()
    for order in _orders(text, numbers, locale):
        parts = dict(zip(order.replace("m", "") if months else order, numbers, strict=True))
        with suppress(ValueError, OverflowError):
            days.add(date(_year(parts["y"]), months[0] if months else int(parts["m"]), int(parts["d"])))
    return days


def _year(digits: str) -> int:
    if len(digits) not in (2, 4):
        raise ValueError
    return int(digits) + (0 if len(digits) == 4 else 2000 if int(digits) < 69 else 1900)


def _orders(text: str, numbers: list[str], locale: str | None) -> list[str]:
    if len(numbers[0]) == 4:
        return ["ymd"]
    if len(numbers) == 2 or re.search(r"\d\. ?\d+\. ?\d", text):
        return ["dmy"]
    if locale and max(int(numbers[0]), int(numbers[1])) <= 12:
        pattern = locale_named(locale).date_formats["short"].pattern.lower()
        return ["".join(sorted("dmy", key=pattern.find))]
    return ["dmy", "mdy"]


@cache
def _names(locale: str) -> dict[str, int]:
    """A language's months by number, and its weekdays as 0."""
    known, names = locale_named(locale), {"sept": 9}
    for table, is_month in ((known.days, False), (known.months, True)):
        for context in ("format", "stand-alone"):
            for width in ("wide", "abbreviated"):
                for number, name in table[context][width].items():
                    names |= dict.fromkeys(re.findall(r"[^\W\d_]+", name.casefold()), number * is_month)
    return names
