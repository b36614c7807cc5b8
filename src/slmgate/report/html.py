"""A document as one HTML file that needs no network, or in a notebook's cell. The templates are in `page/`."""

import base64
import hashlib
from typing import Any, NamedTuple

import jinja2
import msgspec
from markupsafe import Markup

from slmgate.records import OVERALL, SCORE
from slmgate.report import selection, wording
from slmgate.report.document import TERMS, Examples, Forest
from slmgate.report.documents import document_of, table_document
from slmgate.report.examples import pack_examples
from slmgate.report.selection import Axis
from slmgate.results.base import Result
from slmgate.results.decision import Row

_MOST_ROWS = 1000
_MOST_GRID_SLICES = 30
_MOST_GRID_METRICS = 20
_NOTEBOOK_SCALE = 2


class TaskView(NamedTuple):
    """A task's rows by where they are drawn. `grid` maps a slice to its row, if any, for each of `metrics`."""

    name: str
    slices: list[Row]
    details: list[Row]
    metrics: list[str]
    grid: dict[str, list[Row | None]]


def render_html(result: object) -> str:
    """The report of a `result` as a page."""
    return _rendered("report.html", page_values(result))


def render_notebook(result: Result) -> str:
    """Any `result` for a notebook's cell, with no script and no style sheet, since notebooks strip or share those."""
    document = document_of(result, table_document).shortened(_NOTEBOOK_SCALE)
    return _rendered("notebook.html", {"document": document})


def page_values(result: object) -> dict[str, Any]:
    """What report.html needs to show a `result`."""
    document = document_of(result)
    blocks = (block for section in document.sections for block in section.blocks)
    examples = next((block for block in blocks if isinstance(block, Examples)), None)
    return {"document": document, "deck": examples and pack_examples(examples)}


def _task_views(forest: Forest) -> tuple[list[TaskView], int]:
    """Each task's view, the one of most concern first, and how many rows none of them has room for."""
    main = [*forest.entries, *filter(selection.is_main, forest.quiet)]
    shown, views = set(main[:_MOST_ROWS]), []
    tasks: dict[str, list[Row]] = {}
    for row in sorted([*forest.entries, *forest.quiet], key=lambda row: not selection.leads(row)):
        tasks.setdefault(f"{row.task} (canary)" if row.canary else row.task, []).append(row)
    for title, rows in tasks.items():
        details = [row for row in rows if row.metric != SCORE and row.slice == OVERALL]
        slices = [row for row in rows if row in shown and (row.metric == SCORE or row.slice != OVERALL)]
        cells = {(row.slice, row.metric): row for row in rows if row.metric != SCORE and row.slice != OVERALL}
        names = list(dict.fromkeys(name for name, _ in cells))[:_MOST_GRID_SLICES]
        sliced = {metric for _, metric in cells}
        metrics = [row.metric for row in details if row.metric in sliced][:_MOST_GRID_METRICS]
        grid = {name: [cells.get((name, metric)) for metric in metrics] for name in sorted(names)}
        views.append(TaskView(title, slices, [row for row in details if row in shown], metrics, grid))
    return views, len(main) - len(shown)


def templates(*more: jinja2.BaseLoader) -> jinja2.Environment:
    """The templates, styles and scripts of the reports, and those of `more` loaders that build on them."""
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(__package__, "page"), *more])
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )

    def assets(*names: str) -> Markup:
        return Markup("".join(loader.get_source(environment, name)[0] for name in names))

    environment.globals |= {"wording": wording, "selection": selection, "Axis": Axis, "TERMS": TERMS}
    environment.globals |= {"task_views": _task_views, "assets": assets}
    environment.globals |= {"styles": ["page.css"], "common_scripts": [], "example_pages": {}}
    environment.tests["silent"] = selection.says_nothing
    environment.filters["pretty"] = lambda value: msgspec.json.format(msgspec.json.encode(value)).decode()
    environment.filters["sha256"] = lambda text: base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
    environment.filters["thousands"] = "{:,}".format
    return environment


def _rendered(template: str, values: dict[str, Any]) -> str:
    return wording.visible(templates().get_template(template).render(values))
