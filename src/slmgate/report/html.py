"""Results as one HTML file that needs no network. The templates, style and script are in `page/`."""

import base64
import hashlib
from collections import defaultdict
from importlib import resources
from typing import NamedTuple

import jinja2
import msgspec
from markupsafe import Markup

from slmgate.records import OVERALL, SCORE
from slmgate.report import rates, selection, wording
from slmgate.report.examples import pack_examples
from slmgate.report.resources import resource_lines
from slmgate.report.selection import Axis
from slmgate.results.decision import Decision, Row
from slmgate.results.sweep import Sweep

_MOST_ROWS = 1000
_MOST_GRID_SLICES = 30
_MOST_GRID_METRICS = 20


class TaskView(NamedTuple):
    """A task's rows by where they are drawn. `grid` maps a slice to its row, if any, for each of `metrics`."""

    name: str
    canary: bool
    slices: list[Row]
    details: list[Row]
    metrics: list[str]
    grid: dict[str, list[Row | None]]


class SweepPoint(NamedTuple):
    name: str
    megabytes: float
    row: Row


def render_html(decision: Decision) -> str:
    shown = set(selection.notable_rows(decision, _MOST_ROWS))
    tasks = [
        _task_view(selection.by_concern(rows, decision), shown) for rows in selection.by_task(decision.rows).values()
    ]
    return _render(
        "decision.html",
        decision=decision,
        tasks=tasks,
        rows={selection.key(row): row for row in decision.rows},
        rows_left_out=len(selection.main_rows(decision)) - len(shown),
        deck=pack_examples(decision),
        agreement=rates.agreement_rates(decision.agreement or [])[:_MOST_ROWS],
    )


def render_sweep_html(sweep: Sweep) -> str:
    curves = defaultdict(list)
    for rung in sweep.rungs:
        for row in rung.rows:
            if selection.leads(row) and row.lo is not None and rung.resources.file_bytes:
                curves[row.task].append(SweepPoint(rung.quantization, rung.resources.file_bytes / 1e6, row))
    return _render("sweep.html", sweep=sweep, curves=curves)


def _task_view(rows: list[Row], shown: set[Row]) -> TaskView:
    """`rows` come in order of concern."""
    details = [row for row in rows if row.metric != SCORE and row.slice == OVERALL]
    slices = [row for row in rows if row in shown and (row.metric == SCORE or row.slice != OVERALL)]
    cells = {(row.slice, row.metric): row for row in rows if row.metric != SCORE and row.slice != OVERALL}
    names = list(dict.fromkeys(name for name, _ in cells))[:_MOST_GRID_SLICES]
    metrics = [row.metric for row in details[:_MOST_GRID_METRICS]]
    grid = {name: [cells.get((name, metric)) for metric in metrics] for name in sorted(names)}
    return TaskView(rows[0].task, rows[0].canary, slices, [row for row in details if row in shown], metrics, grid)


def _asset(name: str) -> str:
    return (resources.files(__package__) / "page" / name).read_text(encoding="utf-8")


def _render(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"wording": wording, "selection": selection, "rates": rates, "Axis": Axis}
    environment.globals["resource_lines"] = resource_lines
    environment.filters["pretty"] = lambda value: msgspec.json.format(msgspec.json.encode(value)).decode()
    script = _asset("examples.js")
    page = environment.get_template(template).render(
        style=Markup(_asset("page.css") + _asset("plots.css")),
        script=Markup(script),
        script_sha256=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        **values,
    )
    return wording.visible(page)
