"""Other tools' files of outputs, as rows of `{id, output}`."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from slmgate.files.exports import restored
from slmgate.files.rows import SourceRow, lookup, row_error

Values = dict[str, Any]

_PROMPTFOO_ERROR = 2  # its `failureReason` for a request that failed; 1 is a failed assertion


def output_rows(path: Path, rows: Iterable[SourceRow]) -> Iterator[SourceRow]:
    """Each row under the usual keys, whichever tool wrote it. Its other keys stay."""
    for row in rows:
        for values in promptfoo_results(row.values) or [row.values]:
            read = next((read for keys, read in _SHAPES if values.keys() >= keys and "output" not in values), None)
            try:
                yield SourceRow(row.line, values | read(values), row.typed) if read else restored(row)
            except (AttributeError, LookupError, TypeError) as error:
                raise row_error(path, row.line, f"the row is not as its tool writes it: {error!r}.") from None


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
    return {"id": values["custom_id"], **(_response(body) if "output" in body else _completion(body["choices"][0]))}


def _completion(choice: Values) -> Values:
    message = choice.get("message") or {"content": choice["text"]}
    text = message.get("content") or message.get("refusal") or ""
    return {"output": text, "tool_calls": message.get("tool_calls"), "finish_reason": choice.get("finish_reason")}


def _response(body: Values) -> Values:
    """A reply of the Responses API."""
    parts = [part for item in body["output"] if item["type"] == "message" for part in item["content"]]
    calls = [item for item in body["output"] if item["type"] == "function_call"]
    cut = lookup(body, "incomplete_details.reason") == "max_output_tokens"
    return {
        "output": "".join(part.get("text") or part.get("refusal") or "" for part in parts),
        "tool_calls": [{"name": call["name"], "arguments": call["arguments"]} for call in calls],
        "finish_reason": "length" if cut else "stop",
    }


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


_SHAPES: tuple[tuple[set[str], Callable[[Values], Values]], ...] = (
    ({"custom_id", "response"}, _batch),
    ({"question_id", "choices"}, _mt_bench),
    ({"testIdx", "success"}, _promptfoo),
)
