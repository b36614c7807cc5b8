"""Which document a result has."""

from collections.abc import Callable
from typing import Any

from slmgate.errors import UsageError
from slmgate.report import decision, measures, stages, wording
from slmgate.report.document import Document, Line, Section, Table
from slmgate.results.base import Result
from slmgate.results.checklist import Status
from slmgate.results.decision import Decision
from slmgate.results.device import Diagnosis, Resources
from slmgate.results.judging import Calibration
from slmgate.results.sweep import Sweep
from slmgate.results.trace import Trace

Builder = Callable[[Any], Document]

_BUILDERS: dict[type, Builder] = {
    Decision: decision.decision_document,
    Status: decision.status_document,
    Trace: stages.trace_document,
    Sweep: stages.sweep_document,
    Resources: measures.resources_document,
    Diagnosis: measures.diagnosis_document,
    Calibration: measures.calibration_document,
}
_MOST_RECORDS = 20
_LONGEST_CELL = 60


def document_of(result: object, otherwise: Builder | None = None) -> Document:
    """The report of a `result`. One that has none gets that of the builder `otherwise`, or is refused."""
    if (builder := _BUILDERS.get(type(result), otherwise)) is None:
        raise UsageError(f"A {type(result).__name__} has no report, so the suffix of its file must be .json.")
    return builder(result)


def table_document(result: Result) -> Document:
    """The first rows of any `result`'s main table."""
    records = result._records()
    rows = [_cells(record) for record in records[:_MOST_RECORDS]]
    headers = list(dict.fromkeys(name for row in rows for name in row))
    table = Table([Line([row.get(name, "") for name in headers]) for row in rows], headers)
    rest = f"This shows {len(rows)} of {len(records):,} rows. to_pandas() gives all of them."
    section = Section("table", "", [table], notes=[rest] if records[_MOST_RECORDS:] else [])
    return Document("", "note", repr(result), sections=[section])


def _cells(record: dict[str, Any]) -> dict[str, str]:
    flat = {**record, **(record["metrics"] if isinstance(record.get("metrics"), dict) else {})}
    return {
        name: f"{value:.4g}" if isinstance(value, float) else wording.shorten(value, _LONGEST_CELL)
        for name, value in flat.items()
        if isinstance(value, str | int | float)
    }
