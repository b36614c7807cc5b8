"""The HTML report as a reviewer moves through it."""

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect
from support.decisions import tickets

from slmgate.report.html import render_html


@pytest.fixture(scope="module")
def html():
    return render_html(tickets())


def row(page, slice):
    return page.locator(f'.line[data-metric="score"][data-slice="{slice}"]')


def test_the_address_keeps_the_filter_and_back_returns_to_each_row(open_page, html):
    page = open_page(html)
    for slice in ("lang:en", "lang:de"):
        row(page, slice).press("Enter")
        expect(page.locator("#examples")).to_be_focused()
    page.go_back()
    expect(row(page, "lang:de")).to_be_focused()
    expect(row(page, "lang:de")).to_be_in_viewport()
    page.go_forward()
    expect(page.locator("#count")).to_have_text("40 of 43")
    page.fill("#search", "tickets A-339563")
    expect(page.locator("#count")).to_have_text("1 of 43")
    page.reload()
    expect(page.locator("#filter")).to_have_text("tickets · score · lang:de")
    expect(page.locator(".example .id")).to_have_text(["t-7"])
    expect(page.locator(".example .input mark")).to_have_text("A-339563")


def test_a_long_text_opens_at_its_difference_and_expands(open_page):
    decision = tickets()
    change, lines = decision.changed[0], "the same line\n" * 30
    sides = {name: replace(change.baseline, output=f"{lines}{name[0]}\n{lines}") for name in ("baseline", "candidate")}
    page = open_page(render_html(replace(decision, changed=[replace(change, input=lines + "Why?", **sides)])))
    output = page.locator(".candidate pre")
    expect(page.locator(".expand")).to_have_count(3)
    box, difference = output.bounding_box(), page.locator("ins").bounding_box()
    assert box["y"] < difference["y"] < box["y"] + box["height"] < box["y"] + 300
    assert page.locator(".input").evaluate("text => text.scrollHeight - text.scrollTop - text.clientHeight") < 2
    page.click(".candidate .expand")
    assert output.bounding_box()["height"] > 1000


def test_on_a_phone_the_grid_keeps_its_row_names(open_page, html):
    page = open_page(html, viewport={"width": 390, "height": 800})
    expect(page.get_by_text("Scroll sideways")).to_be_visible()
    name = page.locator(".grid tbody th").first
    before = name.bounding_box()["x"]
    assert page.locator("#scores .scroll").evaluate("grid => (grid.scrollLeft = 999, grid.scrollLeft)") > 0
    assert name.bounding_box()["x"] == before


def test_print_and_a_page_without_scripts_hide_no_example_silently(open_page, html):
    expect(open_page(html, java_script_enabled=False).locator("#rest")).to_contain_text("the first 10 of 43")
    page = open_page(html)
    expect(page.locator("#rest")).to_contain_text("the first 20 of 43")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    expect(page.locator(".example")).to_have_count(43)


def test_the_tiles_hold_the_task_that_blocks():
    decision = tickets()
    quiet = [replace(tickets(broken=False).rows[0], task=f"quiet{n}") for n in range(7)]
    assert "Score on tickets" in render_html(replace(decision, rows=[*quiet, *decision.rows]))
