"""Turns a page into HTML, with the templates, styles and scripts of the reports."""

from functools import cache

import jinja2

from slmgate.files.images import content_text, thumbnails
from slmgate.heldout import is_revealed
from slmgate.records import as_text
from slmgate.report import wording
from slmgate.report.html import templates
from slmgate.report.listings import work_of
from slmgate.viewer.visit import Page, Visit, address


def render(page: Page, visit: Visit, *, live: bool = True) -> str:
    """A page that is not `live` is a file: it has no links to other pages, and no forms."""
    values = {"visit": visit, "live": live, **page.values}
    return wording.visible(_templates().get_template(page.template).render(values))


@cache
def _templates() -> jinja2.Environment:
    environment = templates(jinja2.PackageLoader(__package__, "page"))
    styles = ["page.css", "viewer.css", "labels.css"]
    environment.globals |= {"styles": styles, "common_scripts": ["keys.js", "forms.js"], "address": address}
    environment.globals |= {"as_text": as_text, "asked": wording.asked, "is_revealed": is_revealed, "work_of": work_of}
    environment.globals |= {"content_text": content_text, "thumbnails": thumbnails}
    environment.filters["when"] = wording.minute
    return environment
