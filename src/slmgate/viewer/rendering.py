"""Turns a page into HTML, with the templates, styles and scripts of the reports."""

from functools import cache

import jinja2

from slmgate.records import as_text
from slmgate.report import wording
from slmgate.report.html import templates
from slmgate.viewer.visit import Page, Visit, address


def render(page: Page, visit: Visit, *, live: bool = True) -> str:
    """A page that is not `live` is a file: it has no links to other pages, and no forms."""
    values = {"visit": visit, "live": live, **page.values}
    return wording.visible(_templates().get_template(page.template).render(values))


@cache
def _templates() -> jinja2.Environment:
    environment = templates(jinja2.PackageLoader(__package__, "page"))
    styles = ["page.css", "plots.css", "viewer.css"]
    environment.globals |= {"styles": styles, "common_scripts": ["keys.js"], "address": address}
    environment.globals |= {"as_text": as_text, "asked": _asked}
    environment.filters["when"] = lambda time: (time or "")[:16].replace("T", " ")
    return environment


def _asked(value: object) -> str:
    """An input as text. That of a conversation has a line for each turn."""
    if isinstance(value, list) and all(isinstance(turn, dict) for turn in value):
        return "\n".join(f"{turn.get('role')}: {as_text(turn.get('content'))}" for turn in value)
    return as_text(value)
