"""Outputs that were generated elsewhere, read from rows of `{id, output}` or from another tool's file."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from slmgate.backends.base import Answers, BackendSettings, Traits
from slmgate.backends.recorded_inputs import Questions
from slmgate.backends.served.settings import is_url
from slmgate.errors import DataError
from slmgate.files.digests import file_sha256
from slmgate.files.output_rows import output_rows
from slmgate.files.rows import read_rows, row_error
from slmgate.records import Example, Generation, Identity, Request
from slmgate.settings import Place

_OUTPUT_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|xlsx|parquet)(\.\w+)?$", re.IGNORECASE)
_INPUT_KEYS = ("input", "messages", "question")


def _is_output_file(source: str, path: Path) -> bool:
    return bool(_OUTPUT_FILE.search(source)) and not (is_url(source) or path.is_dir())


class _Row(NamedTuple):
    line: int
    generation: Generation
    input: Any


class Recorded:
    Settings: ClassVar[type[BackendSettings]] = BackendSettings
    traits = Traits(claims=_is_output_file, served=False, replays=True)

    def __init__(self, settings: BackendSettings, place: Place) -> None:
        self._path = place.path(settings.source)

    def identity(self) -> Identity:
        sha256 = file_sha256(self._path)
        answers_by = ["task", "example"] if any(task for task, _ in self._rows) else ["example"]
        return Identity(backend="recorded", pinned="verified", weights_sha256=sha256, answers_by=answers_by)

    def generate(self, requests: Sequence[Request]) -> Answers:
        for index, request in enumerate(requests):
            row = self._row(request.task, request.example) or self._by_variable.get(_last_text(request))
            yield index, row.generation if row else Generation.failure(f"{self._path.name} has no row with this id")

    def other_questions(self, task: str, examples: Sequence[Example], dataset: Sequence[Example]) -> dict[str, str]:
        rows = [(example, row) for example in examples if (row := self._row(task, example.id)) and row.input]
        doubtful = [(example, row) for example, row in rows if row.input != example.input]
        questions = Questions(dataset if doubtful else ())
        cause = "its output in {}, line {}, is for another input than the dataset's"
        return {
            e.id: cause.format(self._path.name, row.line) for e, row in doubtful if not questions.matches(e, row.input)
        }

    def close(self) -> None:
        self.__dict__.pop("_rows", None)
        self.__dict__.pop("_by_variable", None)

    def _row(self, task: str, example: str) -> _Row | None:
        return self._rows.get((task, example)) or self._rows.get(("", example))

    @cached_property
    def _rows(self) -> dict[tuple[str, str], _Row]:
        rows: dict[tuple[str, str], _Row] = {}
        for source in output_rows(self._path, read_rows(self._path)):
            values = {key.strip().lower(): value for key, value in source.values.items()}
            if values.get("id") in (None, ""):
                raise row_error(self._path, source.line, "recorded outputs need the keys `id` and `output`.")
            asked = next((values[key] for key in _INPUT_KEYS if values.get(key)), None)
            row = _Row(source.line, _generation(values), asked)
            if rows.setdefault((str(values.get("task") or ""), str(values["id"])), row).generation != row.generation:
                hint = " Save one prompt and one provider to a file." * ("promptidx" in values)
                raise row_error(self._path, source.line, f"id {values['id']!r} is repeated with another output.{hint}")
        if all(row.generation.failed for row in rows.values()):
            raise DataError(f"{self._path}: no row has an `output`.")
        return rows

    @cached_property
    def _by_variable(self) -> dict[str, _Row]:
        """promptfoo's tests have no ids. Its rows are found by a variable whose text no other row has."""
        found = defaultdict(list)
        for row in self._rows.values():
            for text in set(map(str, row.input.values())) if isinstance(row.input, dict) else ():
                found[text].append(row)
        return {text: rows[0] for text, rows in found.items() if len(rows) == 1}


def _last_text(request: Request) -> str:
    return str(request.messages[-1].get("content")) if request.messages else ""


def _generation(values: dict[str, Any]) -> Generation:
    output, finish, calls = values.get("output"), values.get("finish_reason"), values.get("tool_calls")
    if finish == "error" or values.get("error") or (output is None and not calls):
        return Generation.failure(str(values.get("error") or "its row has no output"))
    calls = calls if isinstance(calls, list) else None
    return Generation(
        text=output if isinstance(output, str) else "" if output is None else json.dumps(output, ensure_ascii=False),
        finish_reason=finish
        if finish in ("length", "context_overflow", "content_filter", "malformed_output")
        else "stop",
        tool_calls=[call.get("function", call) for call in calls if isinstance(call, dict)] if calls else None,
        thinking=str(values.get("thinking")).lower() == "true",
    )
