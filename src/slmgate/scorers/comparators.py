"""The ways in which one value can equal another."""

import re
from contextlib import suppress
from datetime import date
from functools import cache
from typing import Annotated, Any

from msgspec import Meta, Struct

from slmgate.errors import ConfigError
from slmgate.scorers.numerals import amount, decimal_point, locale_named, within
from slmgate.scorers.text import composed, normalized, shown
from slmgate.settings import Place, convert, suggest

ComparatorSpec = str | dict[str, Any]
Tolerance = Annotated[float, Meta(ge=0, le=1e300)]


class Comparator(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Exact: the same JSON type and value. `1` equals `1.0`, but neither `true` nor `"1"`."""

    def same(self, gold: Any, given: Any) -> bool:
        if isinstance(gold, str) and isinstance(given, str):
            return gold == given or self._same_text(gold, given)
        return bool(gold == given) and isinstance(gold, bool) == isinstance(given, bool)

    def validate(self, gold: Any) -> None:
        """Raises ValueError for a gold value that nothing could equal."""

    def canonical(self, given: Any) -> Any:
        """One JSON value for all that this comparator treats as equal to `given`, which must be a scalar."""
        if isinstance(given, float) and given.is_integer() and abs(given) < 2**53:
            return int(given)
        return self._form(given) if isinstance(given, str) else given

    def _form(self, text: str) -> str:
        return composed(text)

    def _same_text(self, gold: str, given: str) -> bool:
        return self._form(gold) == self._form(given)


class Normalized(Comparator, frozen=True):
    def _form(self, text: str) -> str:
        return normalized(text)


class Fuzzy(Normalized, frozen=True, kw_only=True):
    threshold: Annotated[float, Meta(gt=0, le=1)] = 0.9

    def _same_text(self, gold: str, given: str) -> bool:
        from rapidfuzz.distance import Indel

        return Indel.normalized_similarity(normalized(gold), normalized(given)) >= self.threshold - 1e-9


class Localized(Comparator, frozen=True, kw_only=True):
    locale: str | None = None

    def __post_init__(self) -> None:
        if self.locale is not None:
            locale_named(self.locale)


class Numeric(Localized, frozen=True, kw_only=True):
    tolerance: Tolerance = 0.0
    relative_tolerance: Tolerance = 0.0

    def same(self, gold: Any, given: Any) -> bool:
        if super().same(gold, given):
            return True
        right, number = (amount(value, decimal_point(self.locale)) for value in (gold, given))
        if right is None or number is None:
            return False
        return within(number, right, self.tolerance, self.relative_tolerance)

    def canonical(self, given: Any) -> Any:
        number = amount(given, decimal_point(self.locale))
        return super().canonical(given) if number is None else {"number": str(number)}

    def validate(self, gold: Any) -> None:
        if amount(gold, decimal_point(self.locale)) is None:
            raise ValueError(f"{shown(gold)} is no number")


class Date(Localized, frozen=True):
    def _same_text(self, gold: str, given: str) -> bool:
        return readings(gold, self.locale) == readings(given, self.locale)

    def canonical(self, given: Any) -> Any:
        if not isinstance(given, str):
            return super().canonical(given)
        return {"days": sorted(map(str, readings(given, self.locale)))}

    def validate(self, gold: Any) -> None:
        days = readings(gold, self.locale) if isinstance(gold, str) else set()
        if len(days) > 1:
            raise ValueError(
                f"{shown(gold)} can be read as two different dates. Write it as YYYY-MM-DD, "
                "or give the comparator a locale"
            )
        if not days:
            raise ValueError(f"{shown(gold)} is no date")


class Unordered(Comparator, frozen=True, kw_only=True):
    """A list in any order, whose items are compared as `items` says."""

    items: ComparatorSpec | None = None


class Ignore(Comparator, frozen=True):
    """Any value, or none."""


COMPARATORS: dict[str, type[Comparator]] = {
    "exact": Comparator,
    "normalized": Normalized,
    "number": Numeric,
    "date": Date,
    "unordered": Unordered,
    "fuzzy": Fuzzy,
    "ignore": Ignore,
}


def load_comparator(spec: ComparatorSpec, place: Place) -> Comparator:
    settings = {"type": spec} if isinstance(spec, str) else dict(spec)
    kind = str(settings.pop("type", ""))
    if kind not in COMPARATORS:
        cause = f"unknown comparator {kind!r}" if kind else "a comparator needs a `type`"
        raise ConfigError(f"{place}: {cause}. {suggest(kind, COMPARATORS)}")
    return convert(settings, COMPARATORS[kind], place)


# Dates as people write them.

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
