"""A result in a notebook's cell. The view has no script and no style sheet, since notebooks strip or share those."""

from typing import Any

from slmgate.report import causes, selection, wording
from slmgate.report.html import render_page
from slmgate.results.decision import Decision, Row

_MOST_ROWS = 20
_MOST_REASONS = 8
_LONGEST_CELL = 60


def notebook_html(result: object, records: list[dict[str, Any]]) -> str:
    """`records` are the rows of the result's main table."""
    if isinstance(result, Decision):
        return render_page(
            "notebook.html",
            ruling=result.decision,
            title=wording.headline(result),
            reasons=causes.notable(causes.by_cause(result.reasons, result.rows), _MOST_REASONS),
            rows=[_row_cells(row) for row in selection.telling_rows(result, _MOST_ROWS)],
            total=len(records),
        )
    rows = [_cells(record) for record in records[:_MOST_ROWS]]
    return render_page("notebook.html", ruling=None, title=repr(result), reasons=[], rows=rows, total=len(records))


def _row_cells(row: Row) -> dict[str, str]:
    return {
        "task": row.task,
        "slice": wording.row_name(row) + " (critical)" * row.critical,
        "n": f"{row.n:,}",
        "baseline %": wording.percent(row.baseline),
        "candidate %": wording.percent(row.candidate),
        "change": wording.points(row.delta),
        "95% interval": wording.interval(row),
        "verdict": wording.verdict(row),
    }


def _cells(record: dict[str, Any]) -> dict[str, str]:
    flat = {**record, **(record["metrics"] if isinstance(record.get("metrics"), dict) else {})}
    return {
        name: f"{value:.4g}" if isinstance(value, float) else wording.shorten(value, _LONGEST_CELL)
        for name, value in flat.items()
        if isinstance(value, str | int | float)
    }
