"""Reads the results that `promptfoo eval -o` writes."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from slmgate.data.examples import spelled
from slmgate.files.output_rows import output_rows
from slmgate.files.rows import SourceRow, row_error
from slmgate.interop.logs import Keys, Log
from slmgate.interop.score_files import read_score_rows
from slmgate.records import SCORE


def read_promptfoo(path: Path, rows: Iterable[SourceRow], keys: Keys) -> Log:
    """The score is whether a test passed. In a file with several prompts or providers, each is a task."""
    columns: dict[str, list[SourceRow]] = defaultdict(list)
    for row in output_rows(path, rows):
        values = row.values
        named = values.get("namedScores") or {}
        if not isinstance(named, dict) or "testIdx" not in values:
            raise row_error(path, row.line, "a result of promptfoo needs a `testIdx`, and `namedScores` as an object.")
        scores = {**named, "assertions": values.get("score"), SCORE: values.get("success")}
        # The variables identify the input, since the prompt may be what changed.
        own = {"id": values["testIdx"], "input": spelled(values.get("input") or ""), "scores": scores}
        columns[f"prompt-{values.get('promptIdx', 0)}"].append(SourceRow(row.line, values | own))
    logs = [
        read_score_rows(path, [SourceRow(row.line, row.values | {"task": task}) for row in column], keys)
        if len(columns) > 1
        else read_score_rows(path, column, keys)
        for task, column in sorted(columns.items())
    ]
    return Log([run for log in logs for run in log.runs], [reason for log in logs for reason in log.reasons])
