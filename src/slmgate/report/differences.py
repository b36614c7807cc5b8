"""Marks where two outputs differ."""

from collections.abc import Iterator
from itertools import groupby

import regex
from rapidfuzz.distance import Indel

# Chinese and Japanese have no spaces between words, so each of their characters is a token.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_TOKEN = regex.compile(rf"[^\W{_UNSPACED}]+(?:[.,]\d+)*|\s+|.")
_CHARACTER = regex.compile(r"\X")
_LEAST_SIMILARITY = 0.7
_MOST_PIECES = 7

Piece = tuple[bool, str, str]
"""Whether the two sides differ here, and the text of each."""


def mark_differences(first: str, second: str) -> tuple[list[str], list[str]]:
    """Each text as parts that alternate between what both texts share and what is its own.

    Whole words are marked, unless they are so alike that a reader would have to search for the difference.
    """
    parts: tuple[list[str], list[str]] = ([""], [""])
    for words in _pieces(_TOKEN.findall(first), _TOKEN.findall(second)):
        for differs, *texts in _by_character(words):
            for side, text in zip(parts, texts, strict=True):
                if text:
                    _extend(side, text, own=differs)
    return parts


def _pieces(first: list[str], second: list[str]) -> Iterator[Piece]:
    for differs, group in groupby(Indel.opcodes(first, second).as_list(), key=lambda step: step[0] != "equal"):
        steps = list(group)
        yield differs, "".join(first[steps[0][1] : steps[-1][2]]), "".join(second[steps[0][3] : steps[-1][4]])


def _by_character(words: Piece) -> list[Piece]:
    differs, first, second = words
    if not differs or Indel.normalized_similarity(first, second) < _LEAST_SIMILARITY:
        return [words]
    characters = list(_pieces(_CHARACTER.findall(first), _CHARACTER.findall(second)))
    return characters if len(characters) <= _MOST_PIECES else [words]


def _extend(parts: list[str], text: str, *, own: bool) -> None:
    """A lone space between two changed words is marked with them."""
    if own and len(parts) % 2 and len(parts) > 1 and parts[-1] == " ":
        text = parts.pop() + text
    if own == (len(parts) % 2 == 0):
        parts[-1] += text
    else:
        parts.append(text)
