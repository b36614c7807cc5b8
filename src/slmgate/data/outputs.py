"""Files of outputs, whichever tool wrote them, as rows of `{id, output}`."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from slmgate.data.chat import Replied, generation_of, reply_in
from slmgate.data.columns import LOGGED_KEYS, USUAL, keys_by_name
from slmgate.data.examples import numbered_id, read_examples
from slmgate.data.shapes import GENERATIONS, shaped
from slmgate.errors import DataError
from slmgate.files.exports import restored
from slmgate.files.rows import SourceRow, lookup, row_error

Values = dict[str, Any]

UNWRAPPED = "unwrapped_output"  # true in a row whose `output` held a message or a reply
BY_INPUT = "found_by_input"  # in a row that had no id: the id of the first row with its input

_ANSWER_COLUMN = re.compile("output|respon|pred|generat|answer|completion|hypothes|reply", re.IGNORECASE)
_PROMPTFOO_ERROR = 2  # its `failureReason` for a request that failed; 1 is a failed assertion


def output_rows(path: Path, rows: Iterable[SourceRow]) -> Iterator[SourceRow]:
    """Each row under the usual keys, whichever tool wrote it. Its other keys stay."""
    for row in rows:
        observed = lookup(row.values, GENERATIONS) if "observations" in row.values else None
        for values in observed or promptfoo_results(row.values) or [row.values]:
            read = next((read for keys, read in _TOOLS if values.keys() >= keys and "output" not in values), None)
            one = row if values is row.values else replace(row, values=values)
            try:
                yield replace(row, values=values | read(values)) if read else with_output(restored(one))
            except (AttributeError, LookupError, TypeError) as error:
                raise row_error(path, row.line, f"the row is not as its tool writes it: {error!r}.") from None
            except ValueError as error:
                raise row_error(path, row.line, str(error)) from None


def with_output(row: SourceRow) -> SourceRow:
    """The row with its logged answer as a plain `output`. Raises ValueError for one that cannot be read."""
    named = keys_by_name(tuple(row.values))
    keys = [named[name] for name in LOGGED_KEYS if name in named]
    if not keys:
        return row
    if len(keys) > 1 and "output" not in named and row.values[keys[0]] != row.values[keys[1]]:
        raise ValueError(f"the output could be in {' or '.join(map(repr, keys))}. Rename one of them to `output`.")
    answer = row.values[keys[0]]
    if reply := reply_in(answer):
        return replace(row, values=row.values | _replied(reply) | {UNWRAPPED: True})
    if "output" not in named and isinstance(answer, dict) and answer.get("error"):
        return replace(row, values=row.values | {"error": str(answer["error"])})
    return row if "output" in named else replace(row, values=row.values | {"output": answer})


def rival_column(rows: Iterable[Mapping[str, Any]]) -> str | None:
    """A column beside `output` that seems to hold other answers, by its name or because many of them are equal."""
    same, other = Counter[str](), Counter[str]()
    for row in rows:
        for key, value in row.items():
            if isinstance(value, str) and key not in ("id", "input"):
                (same if value == row.get("output") else other)[key] += 1
    return next((key for key in other if _ANSWER_COLUMN.search(key) or 4 * same[key] > other[key]), None)


def _replied(reply: Replied) -> Values:
    generation = generation_of(reply)
    finish = {"finish_reason": generation.finish_reason} if reply.finish else {}
    return {
        "output": generation.text,
        **({"tool_calls": generation.tool_calls} if generation.tool_calls else {}),
        **finish,
    }


def with_ids(path: Path, rows: Iterable[SourceRow]) -> Iterator[SourceRow]:
    """A row without an id gets the one that it has as an example, which is the hash of its input."""
    repeats: Counter[str] = Counter()
    for row in rows:
        if row.values.get(keys_by_name(tuple(row.values)).get("id", "id")) not in (None, ""):
            yield row
            continue
        try:
            *_, (_, example) = read_examples(path, shaped(path, [row], USUAL, golds=False), traffic=True)
        except (DataError, ValueError):
            cause = "recorded outputs need an `output`, and the `id` or the `input` of its example."
            raise row_error(path, row.line, f"{cause} The columns are: {', '.join(list(row.values)[:20])}.") from None
        values = row.values | {"id": numbered_id(example.id, repeats), "input": example.input, BY_INPUT: example.id}
        yield replace(row, values=values)


def promptfoo_results(values: Values) -> list[Values]:
    """The results in a file that `promptfoo eval -o` wrote, as one JSON document or as lines. Else an empty list."""
    listed = values.get("results", [values])
    listed = listed.get("results") if isinstance(listed, dict) else listed
    is_results = isinstance(listed, list) and all(isinstance(one, dict) and "testIdx" in one for one in listed)
    return listed if is_results else []  # type: ignore[return-value]


def _batch(values: Values) -> Values:
    """A line of an OpenAI Batch output file. Its `id` names the line, and `custom_id` the request."""
    body = lookup(values, "response.body") or {}
    error = values.get("error") or body.get("error")
    status = lookup(values, "response.status_code")
    if error or status not in (200, None):
        cause = error.get("message") if isinstance(error, dict) else error
        return {"id": values["custom_id"], "error": cause or f"the request failed with status {status}"}
    kind = "response" if "output" in body else "text_completion"
    if not (reply := reply_in({"object": kind, **body})):
        raise ValueError("the row's response holds no answer.")
    return {"id": values["custom_id"], **_replied(reply)}


def _mt_bench(values: Values) -> Values:
    """The answer to the first turn. FastChat writes `$ERROR$` for a request that failed."""
    first = values["choices"][0]["turns"][0]
    text = first["content"] if isinstance(first, dict) else first
    failed = text in ("$ERROR$", "ERROR")
    return {"id": values["question_id"], **({"error": "its request failed"} if failed else {"output": text})}


def _promptfoo(values: Values) -> Values:
    """Its `id` is random, and its `error` also holds the reason for a failed assertion."""
    variables = values.get("vars") or lookup(values, "testCase.vars") or {}
    output = lookup(values, "response.output")
    ungraded = values.get("error") and output is None and not values.get("gradingResult")
    failed = values.get("failureReason") == _PROMPTFOO_ERROR or ungraded
    return {
        "id": variables.get("id", values["testIdx"]),
        "input": variables,
        "output": output,
        "error": (values.get("error") or "its request failed") if failed else None,
    }


_TOOLS: tuple[tuple[set[str], Callable[[Values], Values]], ...] = (
    ({"custom_id", "response"}, _batch),
    ({"question_id", "choices"}, _mt_bench),
    ({"testIdx", "success"}, _promptfoo),
)
