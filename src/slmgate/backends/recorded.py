"""Outputs that were generated elsewhere, read from rows of `{id, output}`."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from slmgate.backends.base import Answers, BackendSettings, Traits
from slmgate.backends.served.settings import is_url
from slmgate.errors import DataError
from slmgate.files.digests import file_sha256
from slmgate.files.exports import restored
from slmgate.files.rows import read_rows
from slmgate.records import Generation, Identity, Request
from slmgate.settings import Place

_OUTPUT_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|xlsx|parquet)(\.\w+)?$", re.IGNORECASE)


def _is_output_file(source: str, path: Path) -> bool:
    return bool(_OUTPUT_FILE.search(source)) and not (is_url(source) or path.is_dir())


class Recorded:
    Settings: ClassVar[type[BackendSettings]] = BackendSettings
    traits = Traits(claims=_is_output_file, served=False, replays=True)

    def __init__(self, settings: BackendSettings, place: Place) -> None:
        self._path = place.path(settings.source)

    def identity(self) -> Identity:
        sha256 = file_sha256(self._path)
        answers_by = ["task", "example"] if any(task for task, _ in self._outputs) else ["example"]
        return Identity(backend="recorded", pinned="verified", weights_sha256=sha256, answers_by=answers_by)

    def generate(self, requests: Sequence[Request]) -> Answers:
        for index, request in enumerate(requests):
            found = self._outputs.get((request.task, request.example)) or self._outputs.get(("", request.example))
            yield index, found or Generation.failure(f"{self._path.name} has no row with this id")

    def close(self) -> None:
        self.__dict__.pop("_outputs", None)

    @cached_property
    def _outputs(self) -> dict[tuple[str, str], Generation]:
        outputs: dict[tuple[str, str], Generation] = {}
        for row in map(restored, read_rows(self._path)):
            values = {key.strip().lower(): value for key, value in row.values.items()}
            if values.get("id") in (None, ""):
                raise DataError(f"{self._path}, line {row.line}: recorded outputs need the keys `id` and `output`.")
            generation = _generation(values)
            if outputs.setdefault((str(values.get("task") or ""), str(values["id"])), generation) != generation:
                raise DataError(f"{self._path}, line {row.line}: id {values['id']!r} is repeated with another output.")
        if all(generation.failed for generation in outputs.values()):
            raise DataError(f"{self._path}: no row has an `output`.")
        return outputs


def _generation(values: dict[str, Any]) -> Generation:
    output, finish, calls = values.get("output"), values.get("finish_reason"), values.get("tool_calls")
    if finish == "error" or values.get("error") or (output is None and not calls):
        return Generation.failure(str(values.get("error") or "its row has no output"))
    calls = calls if isinstance(calls, list) else None
    return Generation(
        text=output if isinstance(output, str) else "" if output is None else json.dumps(output, ensure_ascii=False),
        finish_reason=finish if finish in ("length", "context_overflow") else "stop",
        tool_calls=[call.get("function", call) for call in calls if isinstance(call, dict)] if calls else None,
        thinking=str(values.get("thinking")).lower() == "true",
    )
