"""Tokens with their BIO tags, as a text with typed spans."""

from collections.abc import Iterator
from typing import Any

from slmgate.data.shapes.row import Row
from slmgate.files.conll_rows import TAG

TOKEN_KEYS = ("tokens", "words")
TAG_KEYS = ("ner_tags", "ner", "tags", "labels")


def fits(row: Row) -> bool:
    return row.has(*TOKEN_KEYS) and row.has(*TAG_KEYS) and not row.columns.input and not row.column("expected")


def read(row: Row) -> Iterator[Row]:
    """The tokens are joined by spaces. Reads IOB1, IOB2, BIOES and BILOU."""
    tokens, tags = row.parsed(*TOKEN_KEYS), row.parsed(*TAG_KEYS)
    if not isinstance(tokens, list) or not isinstance(tags, list):
        yield row
        return
    if len(tokens) != len(tags):
        raise ValueError(f"there are {len(tokens)} tokens but {len(tags)} tags.")
    text, start = " ".join(tokens), 0
    spans: list[dict[str, Any]] = []
    open_type = None
    for token, tag in zip(tokens, tags, strict=True):
        if not isinstance(tag, str) or not TAG.fullmatch(tag):
            raise ValueError(f"the tag {tag!r} is not one such as O or B-LOC. Save the tags by name.")
        position, _, kind = tag.partition("-")
        if kind and (position in "BSU" or kind != open_type):
            spans.append({"type": kind, "text": "", "start": start})
        if kind:
            spans[-1].update(text=text[spans[-1]["start"] : start + len(token)], end=start + len(token))
        open_type = kind if position in "BI" else None
        start += len(token) + 1
    yield row.without(*TOKEN_KEYS).put(input=text, expected=spans, tokens=tokens)
