"""Numbers as people write them, read as exact values."""

import math
import re
import unicodedata
from collections.abc import Iterator
from fractions import Fraction
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from slmgate.scorers.languages import MAGNITUDES, any_of

if TYPE_CHECKING:
    from babel import Locale

CURRENCY = r"[$€£¥₹₩₽₺₫]"

_MAX_CHARACTERS = 100
# Chinese, Japanese and Korean count in ten thousands: 3万5千 is 35,000.
_MYRIADS = dict.fromkeys("万萬만", 10**4) | dict.fromkeys("亿億억", 10**8) | {"兆": 10**12}
_PLACES = {"十": 10, "百": 100, "백": 100, "千": 1000, "천": 1000}
_DIGIT_SIGNS = dict(zip("零〇一二两三四五六七八九", [0, 0, 1, 2, 2, 3, 4, 5, 6, 7, 8, 9], strict=True))
# Not where the sign opens another word, as in 千克 (kilogram) or 만큼 (as much as).
_COUNTER = rf"[{''.join([*_MYRIADS, *_PLACES])}](?![克瓦卡焦帕赫字큼]|(?<=千)米|(?<=百)分)"
_COUNTED = (
    rf"(?:\d{{1,4}}+(?:[.,]\d{{1,4}}+)?\ ?(?:{_COUNTER}){{1,3}}(?:(?<=[만억천])\ (?=\d))?){{1,8}}(?:\d(?:,?\d){{0,3}})?"
)
IN_SIGNS = rf"[{''.join([*_DIGIT_SIGNS, '十'])}](?:[{''.join(_DIGIT_SIGNS)}]|{_COUNTER}){{0,20}}+"
_VULGAR = "[¼-¾⅐-⅞]"
_EXPONENT = r"\ ?\^\ ?[{(]?(?P<NAME>[-+]?\d++)[})]?"
_NUMERAL = re.compile(
    rf"""(?=[-\d.\\¼-¾⅐-⅞])
    (?P<minus>(?<![A-Za-z\d)\]%-])-(?:{CURRENCY}\ ?)?)?
    (?<![\d^_])(?<!\^[{{(-])(?:(?<![A-Za-z])|(?<=\dx)|(?<=USD|EUR|GBP|CHF|usd|eur|gbp|chf)|(?<=\b(?:RM|Rp|Rs))(?=\d))
    (?: (?P<other>\d++(?::\d++)++|\d++/\d++/\d++|\d{{4}}-\d\d-\d\d)
      | (?P<counted>{_COUNTED})
      | (?:(?P<whole>\d++)(?:\ and\ |\ ?))??
        (?: (?<!\d)(?P<over>\d++)/(?P<under>\d++)(?![.,]\d)
          | \\[dt]?frac\{{(?P<tex_over>-?\d++)\}}\{{(?P<tex_under>\d++)\}}
          | (?P<vulgar>{_VULGAR}) )
      | (?P<digits>\d{{1,3}}(?:\ \d{{3}}(?![\d/]|-[a-z]))++(?:[.,]\d++)?|\d++(?:[.,'’]\d++)*+|(?<![.)])\.\d++)
        (?: [eE](?P<ten>[-+]?\d++)
          | \ ?(?:[x×*·]|\\times|\\cdot)\ ?10{_EXPONENT.replace("NAME", "times_ten")}
          | {_EXPONENT.replace("NAME", "power")} )?
    )
    (?:\ (?P<magnitude>{any_of(list(MAGNITUDES))}))?""",
    re.X,
)
_SPELLINGS = {"−": "-", "–": "-", "⁄": "/", "\u00a0": " ", "\u202f": " ", "\u2009": " ", "{,}": ",", ",\\!": ","}
_SPELLINGS |= {"\\,": " ", "\\$": "$", "\\%": "%", "٫": ".", "٬": ",", "．": ".", "－": "-"}
_SIGN_IN_WORDS = re.compile(r"(?:\b[Nn]egative|(?:^|(?<=\bis )|(?<=[:=] ))minus) (?=\d)")
_UNIT = r"[^\d()<>≤≥~+-]{0,12}"
_CURRENCY_NAMES = (
    "RM|Rp|Rs|[Kk]r|Fr|USD|EUR|GBP|CHF|MYR|IDR|INR|SGD|AUD|CAD|HKD|JPY|CNY|RMB|KRW|BRL|MXN|SEK|NOK|DKK|PLN"
)
_CURRENCY_NAME = re.compile(rf"^[\s(+-]*+(?:{_CURRENCY_NAMES})\.?(?=\d)")
# After a sum of money, these letters are magnitudes. Elsewhere they may be metres, kelvins or bytes.
_SHORT_MAGNITUDES = {"k": "thousand", "m": "million", "mm": "million", "mn": "million", "b": "billion", "bn": "billion"}
_SHORT_SUM = re.compile(
    rf"((?:{CURRENCY}|\b(?:{_CURRENCY_NAMES})) ?\d[\d.,]{{0,30}}+)((?i:mm|[mb]n?|k)|(?: (?:[KM]|bn|mn)))\b"
)
_BEFORE_AMOUNT = re.compile(
    rf"\s*+(?P<open>\()?(?P<minus>-)?\+?(?:[A-Z]{{1,3}}|(?i:rs|rp|fr|kr|usd|eur)\.?)?{CURRENCY}?\s*"
)
_AFTER_AMOUNT = re.compile(rf"(?:[.,]-)?\s?(?![kKM]\b|[bm]n\b){_UNIT}(?P<close>\))?\s*")


class Numeral(NamedTuple):
    """`value` is None for digits that are no single number, such as a time of day or `1.2.3`."""

    value: Fraction | None
    magnitude: str | None = None

    def in_magnitudes(self) -> Fraction | None:
        """5 for "5 million"."""
        if self.value is None or self.magnitude is None:
            return None
        return self.value / (_MYRIADS.get(self.magnitude) or MAGNITUDES[self.magnitude])


def respelled(text: str) -> str:
    """Replaces typographic and LaTeX signs and spaces with their ASCII forms, and `$2B` with its words."""
    if not text.isascii() or "\\" in text or "{" in text:
        for fancy, plain in _SPELLINGS.items():
            text = text.replace(fancy, plain)
    text = _SHORT_SUM.sub(lambda short: f"{short[1]} {_SHORT_MAGNITUDES[short[2].strip().lower()]}", text)
    return _SIGN_IN_WORDS.sub("-", text) if "egative " in text or "minus " in text else text


def numerals(text: str, start: int = 0, end: int | None = None) -> Iterator[re.Match[str]]:
    return _NUMERAL.finditer(text, start, len(text) if end is None else end)


def last_numeral(text: str) -> re.Match[str] | None:
    """No number spans two lines, so the search can go back a line at a time."""
    end = len(text)
    while end > 0:
        start = text.rfind("\n", 0, end) + 1
        if found := list(numerals(text, start, end)):
            return found[-1]
        end = start - 1
    return None


def read(match: re.Match[str], point: str = ".") -> Numeral:
    word = match["magnitude"] and match["magnitude"].lower()
    try:
        value = _value(match, point) * MAGNITUDES.get(word, 1) * (-1 if match["minus"] else 1)
    except (ValueError, ZeroDivisionError):
        return Numeral(None)
    return Numeral(value, word or (match[0][-1] if match[0][-1] in _MYRIADS else None))


def counted(written: str) -> Fraction:
    """The value of a number with signs for its places, such as 3万5千, 1억 2000만 or 十八."""
    total = group = digits = Fraction(0)
    # One digit at the end takes the next place down: 1万2 is 12,000.
    clipped = re.search(r"([万萬千百])[1-9一二三四五六七八九]$", written)
    for part in re.findall(r"\d[\d.,]*|\S", written):
        if part in _MYRIADS:
            counts, group, digits = group + digits, Fraction(0), Fraction(0)
            total = total + counts * _MYRIADS[part] if counts else total * _MYRIADS[part]
        elif part in _PLACES:
            group, digits = group + (digits or 1) * _PLACES[part], Fraction(0)
        else:
            digits = digits * 10 + _DIGIT_SIGNS[part] if part in _DIGIT_SIGNS else _decimal(part, ".")
    return total + group + digits * ((_MYRIADS | _PLACES)[clipped[1]] // 10 if clipped else 1)


def amount(value: Any, point: str = ".") -> Fraction | None:
    """A JSON number, or a text that is one number with at most a currency or a unit."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    if not isinstance(value, str):
        return Fraction(str(value)) if isinstance(value, int) or math.isfinite(value) else None
    if len(value) > _MAX_CHARACTERS:
        return None
    if value.isdecimal():
        return Fraction(int(value))
    text = _CURRENCY_NAME.sub(r"\g<0> ", respelled(value), count=1)
    if not (match := _NUMERAL.search(text)):
        return None
    before, after = _BEFORE_AMOUNT.fullmatch(text[: match.start()]), _AFTER_AMOUNT.fullmatch(text[match.end() :])
    number = read(match, point).value
    if number is None or not before or not after or bool(before["open"]) != bool(after["close"]):
        return None
    # Accounting writes a negative amount in brackets.
    return -abs(number) if before["minus"] or before["open"] else number


def within(given: Fraction, gold: Fraction, tolerance: float, relative_tolerance: float) -> bool:
    if given == gold or not (tolerance or relative_tolerance):
        return given == gold
    return abs(given - gold) <= max(Fraction(str(tolerance)), Fraction(str(relative_tolerance)) * abs(gold))


def plain(value: Fraction) -> int | float:
    return value.numerator if value.denominator == 1 and value.numerator.bit_length() < 63 else float(value)


@cache
def locale_named(name: str) -> "Locale":
    from babel import Locale, UnknownLocaleError

    try:
        return Locale.parse(name.replace("-", "_"))
    except (ValueError, UnknownLocaleError):
        raise ValueError(f"unknown locale {name!r}; write one like de or en_GB") from None


@cache
def decimal_point(locale: str | None) -> str:
    if locale is None:
        return "."
    from babel.numbers import get_decimal_symbol

    return "," if get_decimal_symbol(locale_named(locale)) == "," else "."


def _value(match: re.Match[str], point: str) -> Fraction:
    if match["other"] or len(match[0]) > _MAX_CHARACTERS:
        raise ValueError
    if match["counted"]:
        return counted(match["counted"])
    if digits := match["digits"]:
        value = _decimal(digits, point)
        if exponent := match["ten"] or match["times_ten"] or match["power"]:
            if abs(int(exponent)) * (len(digits) if match["power"] else 1) > _MAX_CHARACTERS:
                raise ValueError
            return value ** int(exponent) if match["power"] else value * Fraction(10) ** int(exponent)
        return value
    whole = int(match["whole"] or 0)
    if match["vulgar"]:
        return whole + Fraction(unicodedata.numeric(match["vulgar"])).limit_denominator(10)
    return whole + Fraction(int(match["over"] or match["tex_over"]), int(match["under"] or match["tex_under"]))


def _decimal(digits: str, point: str) -> Fraction:
    """Uses the given decimal mark, or the other one if only that gives a valid number, as in `1.240,50`."""
    if digits.isdecimal():
        return Fraction(int(digits))
    for mark in (point, "," if point == "." else "."):
        whole, _, fraction = digits.partition(mark)
        groups = re.split(r"\D", whole)
        grouped = len(groups[0]) <= 3 and groups[0] != "0" and len(groups[-1]) == 3
        if (not fraction or fraction.isdecimal()) and (
            len(groups) == 1 or (grouped and all(len(group) in (2, 3) for group in groups[1:]))
        ):
            return Fraction(int("".join(groups) + fraction), 10 ** len(fraction))
    raise ValueError
