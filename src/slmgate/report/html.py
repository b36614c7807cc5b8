"""Results as one HTML file that needs no network. The templates, style and script are in `page/`."""

import base64
import hashlib
from collections import defaultdict
from typing import Any, NamedTuple

import jinja2
import msgspec
from markupsafe import Markup
from msgspec.structs import replace

from slmgate.records import OVERALL, SCORE
from slmgate.report import advice, rates, selection, shadow_section, wording
from slmgate.report.causes import by_cause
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
    return render_page("decision.html", **decision_values(decision))


def render_sweep_html(sweep: Sweep) -> str:
    return render_page("sweep.html", **sweep_values(sweep))


def decision_values(decision: Decision) -> dict[str, Any]:
    """What decision.html shows. The task of most concern comes first. The pooled row is of no task."""
    shown = set(selection.notable_rows(decision, _MOST_ROWS))
    by_task = selection.by_task(decision.rows)
    order = dict.fromkeys([*(row.task for row in selection.leading_rows(decision, len(by_task))), *by_task])
    return {
        "decision": decision,
        "tasks": [_task_view(selection.by_concern(by_task[task], decision), shown) for task in order],
        "rows": {selection.key(row): row for row in decision.rows},
        "pooled": decision.pooled and replace(decision.pooled, task=""),
        "rows_left_out": len(selection.main_rows(decision)) - len(shown),
        "deck": pack_examples(decision),
        "agreement": rates.agreement_rates(decision.agreement or [])[:_MOST_ROWS],
    }


def sweep_values(sweep: Sweep) -> dict[str, Any]:
    """What sweep.html shows."""
    curves = defaultdict(list)
    for rung in sweep.rungs:
        for row in rung.rows:
            if selection.leads(row) and row.lo is not None and rung.resources.file_bytes:
                curves[row.task].append(SweepPoint(rung.quantization, rung.resources.file_bytes / 1e6, row))
    return {"sweep": sweep, "curves": curves}


def _task_view(rows: list[Row], shown: set[Row]) -> TaskView:
    """`rows` are sorted with the most serious first."""
    rows = sorted(rows, key=lambda row: not selection.leads(row))
    details = [row for row in rows if row.metric != SCORE and row.slice == OVERALL]
    slices = [row for row in rows if row in shown and (row.metric == SCORE or row.slice != OVERALL)]
    cells = {(row.slice, row.metric): row for row in rows if row.metric != SCORE and row.slice != OVERALL}
    names = list(dict.fromkeys(name for name, _ in cells))[:_MOST_GRID_SLICES]
    sliced = {metric for _, metric in cells}
    metrics = [row.metric for row in details if row.metric in sliced][:_MOST_GRID_METRICS]
    grid = {name: [cells.get((name, metric)) for metric in metrics] for name in sorted(names)}
    return TaskView(rows[0].task, rows[0].canary, slices, [row for row in details if row in shown], metrics, grid)


def templates(*more: jinja2.BaseLoader) -> jinja2.Environment:
    """The templates, styles and scripts of the reports, and those of `more` loaders that build on them."""
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(__package__, "page"), *more])
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )

    def assets(*names: str) -> Markup:
        return Markup("".join(loader.get_source(environment, name)[0] for name in names))

    environment.globals |= {"wording": wording, "selection": selection, "rates": rates, "advice": advice, "Axis": Axis}
    environment.globals |= {"by_cause": by_cause, "resource_lines": resource_lines, "assets": assets}
    environment.globals |= {"shadow_section": shadow_section}
    environment.globals |= {"styles": ["page.css", "plots.css"], "common_scripts": [], "example_pages": {}}
    environment.tests |= {"regressed": selection.has_regressed, "silent": selection.says_nothing}
    environment.filters["pretty"] = lambda value: msgspec.json.format(msgspec.json.encode(value)).decode()
    environment.filters["sha256"] = lambda text: base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
    environment.filters["thousands"] = "{:,}".format
    return environment


def render_page(template: str, **values: object) -> str:
    return wording.visible(templates().get_template(template).render(values))
