"""A reviewer's jobs in a browser, by keyboard alone."""

import pytest
from playwright.sync_api import expect
from support.decisions import HOSTILE
from support.viewing import SECRET, press, tab_to

import slmgate
from slmgate.data.registry import Registry
from slmgate.report import wording
from slmgate.viewer.runs import run_html


def test_from_a_slice_over_time_to_the_examples_that_fail(runs, serve, browse):
    page = browse(serve())
    expect(page.locator(".figure").first).to_contain_text("prod")
    expect(page.locator("#recent .level")).to_have_text(["block", "pass"])
    press(page, "Enter", page.locator("a.spark", has_text="lang:de"))
    press(page, "Enter", page.get_by_label("bad: 66.7% of 120"))
    expect(page.locator("#count")).to_have_text("120 examples")
    press(page, "w", page.get_by_label("Any score"))
    expect(page.locator("#count")).to_have_text("40 examples")
    expect(page.get_by_label("Any score")).to_be_focused()
    first = page.locator(".example").first
    assert first.locator(".input").all_text_contents() == ["Name the intent.", f"Customer: {wording.visible(HOSTILE)}"]
    expect(first.locator(".remark")).to_have_text('expected "refund", got "return"')
    page.keyboard.press("Escape")
    press(page, "n")
    expect(page.locator(".example")).to_have_count(15)
    page.keyboard.press("/")
    page.keyboard.type("TICKET 153")
    press(page, "Enter")
    expect(page.locator(".example .id")).to_have_text(["e153"])
    expect(page.locator(".example .input mark")).to_have_text(["Ticket", "153"])
    expect(page.locator(".example")).to_be_in_viewport()


def test_two_runs_are_compared_and_three_make_a_table(runs, serve, browse):
    page = browse(serve() + "runs")
    for model in ("bad", "prod"):
        tab_to(page, page.get_by_label(f"Pick {model} on"))
        page.keyboard.press("Space")
    press(page, "c")
    expect(page.locator("h1")).to_contain_text("Block bad may not replace prod")
    expect(page.locator("#count")).to_have_text("41 of 41")
    assert SECRET not in page.inner_text("main")
    press(page, "x")
    expect(page.locator(".sides b")).to_have_text(["bad", "prod"])
    page.goto(page.url.split("compare")[0] + f"runs?run={runs['prod']}&run={runs['bad']}")
    tab_to(page, page.get_by_label("Pick good on"))
    page.keyboard.press("Space")
    press(page, "t")
    press(page, "Space", page.get_by_label("Only where the scores differ"))
    expect(page.locator("#count")).to_have_text("41 examples")
    expect(page.locator("tbody tr").first.locator(".verdict")).to_have_text(["wrong", "right", "right"])


def test_corrections_gather_and_are_published_as_one_version(runs, project, serve, browse):
    url = serve()
    for example, label in (("e9", "return"), ("e3", None)):
        page = browse(f"{url}run?id={runs['bad']}&example={example}#examples")
        tab_to(page, page.get_by_text("Correct the label"))
        page.keyboard.press("Enter")
        tab_to(page, page.locator("textarea" if label else "[name=incident]"))
        if label:
            page.keyboard.press("Control+a")
        page.keyboard.type(label or " ")
        press(page, "Enter", page.get_by_role("button", name="Save"))
        expect(page.locator(".pending")).to_be_visible()
    assert Registry(project).versions("tickets") == [1]
    page = browse(url + "corrections")
    press(page, "Enter", page.get_by_role("button", name="Publish"))
    expect(page.locator(".said")).to_contain_text("Published tickets@2")
    edits = {edit.id: edit.after for edit in slmgate.data_diff("tickets").changed}
    assert edits == {"e3": {"slices": ("incident", "lang:de")}, "e9": {"expected": "return", "label_version": 2}}


def test_a_label_that_is_json_is_corrected_as_json(project, jsonl, serve, fetch):
    jsonl("data.jsonl", [{"id": "007", "input": "Total?", "expected": {"total": 1}}])
    slmgate.data_add("data.jsonl", name="totals", heldout=0)
    [run] = slmgate.run(jsonl("model.jsonl", [{"id": "007", "output": "{}"}]), data="totals").runs
    url, form = serve(), {"run": run.id, "example": "007", "back": f"?id={run.id}"}
    status, text = fetch(url + "correct", form | {"expected": "{total: 2"})
    assert status == 400 and "is JSON" in text
    fetch(url + "correct", form | {"expected": '{"total": 2}'})
    assert "Published totals@2" in fetch(url + "publish", {"dataset": "totals"})[1]
    assert Registry(project).load("totals", 2).examples[0].expected == {"total": 2}


@pytest.mark.parametrize("browse", [(390, "light")], indirect=True)
def test_a_run_is_one_file_that_filters_by_itself(runs, project, cli, browse):
    cli("show", runs["bad"], "--html", "run.html")
    assert SECRET not in (project / "run.html").read_text()
    assert SECRET in run_html(runs["bad"], show_heldout=True)
    page = browse((project / "run.html").as_uri())
    page.get_by_label("Any failure").select_option("wrong answer")
    page.fill("#search", "ticket 15")
    page.reload()
    expect(page.locator(".example:visible .id")).to_have_text(["e15", "e153", "e159"])
    assert page.locator("a, img, form[action]").count() == 0


def test_a_waiver_is_recorded_and_the_next_gate_shows_it(runs, serve, browse):
    page = browse(serve() + "decisions")
    press(page, "Enter", page.locator("a.ruling.block"))
    tab_to(page, page.get_by_text("Accept a finding"))
    page.keyboard.press("Enter")
    for box in page.locator("[name=finding]").all():
        tab_to(page, box)
        page.keyboard.press("Space")
    tab_to(page, page.get_by_label("Why the team accepts it"))
    page.keyboard.type("<b>German</b> goes to another model")
    press(page, "Enter")
    expect(page.locator("#waivers")).to_contain_text("by reviewer: <b>German</b> goes to another model")
    assert slmgate.gate("bad", split="all").decision == "warn"
    page.reload()
    press(page, "Enter", page.locator("#recent a").nth(1))
    expect(page.locator("h1")).to_contain_text("only by waiver")
    expect(page.locator("#waivers")).to_contain_text("by reviewer: <b>German</b> goes to another model")
    press(page, "Enter", page.get_by_role("link", name="Open").first)
    expect(page.locator(".example .id")).to_have_text("e3")
