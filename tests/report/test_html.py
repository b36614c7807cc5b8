import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from playwright.sync_api import expect
from support.decisions import HOSTILE, saying, tickets

from slmgate.report import wording
from slmgate.report.examples import mark_differences
from slmgate.report.html import render_html


@pytest.fixture(scope="module")
def html():
    return render_html(tickets())


def row(page, slice, metric="score"):
    return page.locator(f'.line[data-metric="{metric}"][data-slice="{slice}"]')


def test_the_first_screen_says_whether_it_ships_and_why(open_page, html):
    page = open_page(html)
    expect(page.locator("h1")).to_have_text(
        "Block v7.Q4_K_M may not replace prod; it is 33.3 points worse on lang:de, and 15.4 overall"
    )
    expect(page.locator(".reason.block", has_text="lang:de fell 33.3 points")).to_be_in_viewport()


def test_a_click_on_a_slice_shows_its_examples(open_page, html):
    page = open_page(html)
    expect(page.locator("#count")).to_have_text("43 of 43")
    row(page, "lang:en").click()
    expect(page.locator(".example .id")).to_have_text(["t-0", "t-80", "t-160"])
    expect(page.locator(".example").first).to_be_in_viewport()
    page.click("#filter")
    expect(page.locator("#count")).to_have_text("43 of 43")


def test_every_row_and_cell_leads_to_as_many_examples_as_it_counts(open_page, html):
    page = open_page(html)
    for one in tickets().rows:
        page.locator(f'.task [data-metric="{one.metric}"][data-slice="{one.slice}"]').dispatch_event("click")
        expect(page.locator("#filter")).to_have_text(f"tickets · {one.metric} · {one.slice}")
        expect(page.locator("#count")).to_have_text(f"{one.worse + one.better} of 43")


def test_examples_can_be_searched_sorted_out_and_paged(open_page, html):
    page = open_page(html)
    page.select_option("#direction", "worse")
    expect(page.locator("#count")).to_have_text("40 of 43")
    page.click("#next")
    expect(page.locator(".example")).to_have_count(40)
    expect(page.locator("#next")).to_be_hidden()
    page.fill("#search", "BESCHA\u0308DIGT a-339563")
    expect(page.locator(".example .id")).to_have_text(["t-7"])
    expect(page.locator(".example del")).to_have_text("EUR")
    expect(page.locator(".example ins")).to_have_text("USD")


def test_the_plot_puts_intervals_where_their_numbers_say(open_page, html):
    line = row(open_page(html), "lang:de")
    whisker, beyond, zero = (line.locator(part).bounding_box() for part in (".whisker", ".beyond", ".zero"))
    per_point = whisker["width"] / (42.2 - 25.5)
    assert (zero["x"] - whisker["x"]) / per_point == pytest.approx(42.2, abs=0.5)
    assert (zero["x"] - beyond["x"] - beyond["width"]) / per_point == pytest.approx(2, abs=0.3)


@pytest.mark.parametrize("scripts", [True, False])
def test_text_stays_text(open_page, scripts):
    page = open_page(render_html(saying(HOSTILE)), java_script_enabled=scripts)
    if scripts:
        page.locator("button.line").nth(1).click()
        expect(page.locator("#filter")).to_be_visible()
        expect(page.locator("#count")).to_have_text("60 of 60")
    assert page.locator(".example .input").first.text_content() == wording.visible(f"{HOSTILE} 0")
    assert (page.locator("script").count(), page.locator("img, a").count()) == (2, 0)


@pytest.mark.parametrize("width", [360, 800, 1280])
def test_nothing_is_wider_than_the_screen(open_page, html, width):
    for report in (html, render_html(saying("x" * 300))):
        page = open_page(report, viewport={"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == width


def test_it_follows_the_readers_colour_scheme(open_page, html):
    def brightness(scheme):
        colour = open_page(html, color_scheme=scheme).evaluate("getComputedStyle(document.body).backgroundColor")
        return int(colour.removeprefix("rgb(").split(",")[0])

    assert brightness("dark") < 40 and brightness("light") > 220


def test_a_decision_with_nothing_to_list_opens_too(open_page):
    page = open_page(render_html(replace(tickets(broken=False), changed=[], heldout_changed=3, differences=[])))
    expect(page.locator("h1 b")).to_have_text("Pass")
    expect(page.locator("#examples")).to_contain_text("3 held out and not shown")
    row(page, "overall").click()


def test_20000_changed_examples_with_long_random_texts_stay_under_10_mb(open_page):
    decision, draw = tickets(), random.Random(0)
    changed = [replace(decision.changed[0], id=f"t-{n}", input=draw.randbytes(2000).hex()) for n in range(20_000)]
    html = render_html(replace(decision, changed=changed))
    assert len(html.encode()) < 10**7
    page = open_page(html)
    expect(page.locator("#count")).to_have_text("20,000 of 20,000", timeout=30_000)
    expect(page.locator(".example .input").first).to_have_text(changed[0].input)
    expect(page.locator("#examples")).to_contain_text("most texts are cut at")


@given(st.text("ab \n,é"), st.text("ab \n,é"))
def test_marking_differences_loses_no_text(first, second):
    before, after = mark_differences(first, second)
    assert ("".join(before), "".join(after)) == (first, second)
    assert (len(before) == len(after) == 1) == (first == second)
