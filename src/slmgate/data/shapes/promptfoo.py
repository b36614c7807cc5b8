"""promptfoo's CSV of tests, whose `__expected` columns hold assertions."""

import re
from collections.abc import Iterator

from slmgate.data.shapes.row import Row
from slmgate.files.rows import column_name

_ASSERTION = re.compile(r"(not-)?([a-z0-9-]+)(?:\([\d.]+\))?(?::(.*))?", re.DOTALL)
_SUPPORTED = re.compile(r"equals|regex|starts-with|i?contains(-all|-any)?")
_UNSUPPORTED = re.compile(
    r"javascript|fn|eval|python|ruby|file|grade|webhook|similar|levenshtein|latency|cost|bleu|gleu|meteor|factuality"
    r"|classifier|moderation|guardrails|g-eval|select-best|finish-reason|word-count|answer-relevance|perplexity.*"
    r"|(is|contains|context|llm|model-graded|rouge|trace)-[a-z0-9-]+"
)


def fits(row: Row) -> bool:
    own = row.column("expected")
    return bool(_assertion_columns(row)) and (own is None or own.startswith("__expected"))


def read(row: Row) -> Iterator[Row]:
    """A row's assertions become one `check`, which needs all of them to hold."""
    assertions = [_parsed(str(cell)) for key in _assertion_columns(row) if (cell := row.get(key)) is not None]
    variables = [key for key in row.values if not key.startswith("__") and column_name(key) != row.column("id")]
    if not row.column("input") and len(variables) == 1:
        row = row.put(input=row.values[variables[0]]).without(column_name(variables[0]))
    if row.get("__prefix", "__suffix"):
        row = row.put(input=f"{row.get('__prefix') or ''}{row.part('input') or ''}{row.get('__suffix') or ''}")
    row = row.without("__prefix", "__suffix", *_assertion_columns(row))
    match assertions:
        case []:
            yield row
        case [(False, "icontains", value)]:
            yield row.put(expected=value, check={"type": "substr", "value": value})
        case _:
            pattern = "".join(f"(?{'!' if negated else '='}{_pattern(*rest)})" for negated, *rest in assertions)
            exact = next((value for negated, kind, value in assertions if kind == "equals" and not negated), None)
            yield row.put(expected=exact, check={"type": "regex", "value": rf"\A{pattern}"})


def _assertion_columns(row: Row) -> list[str]:
    return [name for name in map(column_name, row.values) if name.startswith("__expected")]


def _parsed(cell: str) -> tuple[bool, str, str]:
    """Whether the assertion is negated, its type and its value. A text with no known prefix must be equalled."""
    match = _ASSERTION.fullmatch(cell)
    if match and _SUPPORTED.fullmatch(match[2]) and match[3] is not None:
        return bool(match[1]), match[2], match[3].strip()
    if match and _UNSUPPORTED.fullmatch(match[2]) and (match[3] is not None or "-" in match[2]):
        fix = "Delete it, and grade these rows with a scorer such as `judge` or `python`."
        raise ValueError(f"promptfoo's assertion {match[2]!r} has no equivalent check. {fix}")
    return False, "equals", cell


def _pattern(kind: str, value: str) -> str:
    """A pattern that matches at the start of an answer for which the assertion holds."""
    texts = [re.escape(text.strip()) for text in (value.split(",") if kind.endswith(("-all", "-any")) else [value])]
    flags = "i" if kind.startswith("icontains") else "-i"
    if kind in ("equals", "starts-with"):
        return f"(?{flags}:{texts[0]})" + r"\Z" * (kind == "equals")
    needed = [value] if kind == "regex" else ["|".join(texts)] if kind.endswith("-any") else texts
    return "".join(rf"(?=[\s\S]*?(?{flags}:{text}))" for text in needed)
