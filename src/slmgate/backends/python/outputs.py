"""Outputs that the caller holds in a list or a mapping."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from slmgate.backends.base import Answers, BackendSettings
from slmgate.backends.recorded_inputs import Questions
from slmgate.errors import DataError
from slmgate.records import Example, Generation, Identity, Request, digest


def as_generation(output: Any) -> Generation:
    """Text, an assistant's message with `role`, or a JSON value. Anything else is a failure that says so."""
    if output is None or (isinstance(output, float) and output != output):
        return Generation.failure(f"the output is {output}")
    if isinstance(output, str):
        return Generation(output.encode(errors="replace").decode())
    try:
        text = json.dumps(output, ensure_ascii=False)
    except (TypeError, ValueError):
        return Generation.failure(f"the output is of type {type(output).__name__}, not text")
    if isinstance(output, dict) and output.get("role") == "assistant":
        calls = [call.get("function", call) for call in output.get("tool_calls") or () if isinstance(call, dict)]
        content = as_generation(output.get("content") or "")
        return Generation(content.text, tool_calls=calls or None)
    return Generation(text)


class Outputs:
    """A list is in the order of the examples. A mapping's keys are the examples' ids, or their inputs."""

    Settings: ClassVar[type[BackendSettings]] = BackendSettings

    def __init__(self, outputs: Mapping[Any, Any] | Sequence[Any], examples: Sequence[Example]) -> None:
        if isinstance(outputs, Mapping):
            by_id = _by_key(outputs, examples)
        elif outputs and all(isinstance(row, Mapping) and "output" in row for row in outputs):
            by_id = _by_row(outputs, examples)
        else:
            by_id = _by_position(outputs, examples)
        self._generations = {id: as_generation(output) for id, output in by_id.items()}
        self._sha256 = digest(self._generations)
        self.name = f"outputs {self._sha256[:6]}"

    def identity(self) -> Identity:
        return Identity(backend="recorded", pinned="verified", weights_sha256=self._sha256, answers_by=["example"])

    def generate(self, requests: Sequence[Request]) -> Answers:
        lacking = Generation.failure("the outputs have none for this id")
        yield from enumerate(self._generations.get(request.example, lacking) for request in requests)

    def close(self) -> None:
        pass


def _by_position(outputs: Sequence[Any], examples: Sequence[Example]) -> dict[str, Any]:
    if len(outputs) != len(examples):
        raise DataError(
            f"There are {len(outputs):,} outputs for {len(examples):,} examples. A list needs one output for each "
            "example of the data, in the same order, whatever the split and the limit. Otherwise, give a mapping "
            "from id to output."
        )
    return {example.id: output for example, output in zip(examples, outputs, strict=True)}


def _by_key(outputs: Mapping[Any, Any], examples: Sequence[Example]) -> dict[str, Any]:
    named = {str(key): output for key, output in outputs.items()}
    if len(named) < len(outputs):
        raise DataError("Two keys of the outputs name the same id, as 1 and '1' do.")
    by_id = {e.id: named[e.id] for e in examples if e.id in named}
    by_input = {e.id: named[e.input] for e in examples if isinstance(e.input, str) and e.input in named}
    if not (by_id or by_input):
        raise DataError(
            f"No key of the outputs ({', '.join(map(repr, list(named)[:3]))}) is the id or the input of an example. "
            f"The first example has the id {examples[0].id!r}."
        )
    return max(by_id, by_input, key=len)


def _by_row(rows: Sequence[Mapping[str, Any]], examples: Sequence[Example]) -> dict[str, Any]:
    """Rows of `{id, output}`, as in a file. If they have an `input`, it must be the example's."""
    if all("id" in row for row in rows):
        by_id: dict[str, Mapping[str, Any]] = {}
        for row in rows:
            if by_id.setdefault(str(row["id"]), row)["output"] != row["output"]:
                raise DataError(f"The outputs repeat the id {row['id']!r} with another output.")
        found = _by_key(by_id, examples)
    else:
        found = _by_position(rows, examples)
    questions = Questions(examples)
    for example in examples:
        if example.id in found and not questions.matches(example, found[example.id].get("input")):
            raise DataError(f"The output for the example {example.id!r} was made for another input.")
    return {id: row["output"] for id, row in found.items()}
