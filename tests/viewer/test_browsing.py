"""A reviewer's jobs in a browser, by keyboard alone."""

import pytest
from playwright.sync_api import expect
from support.decisions import HOSTILE
from support.viewing import SECRET, press, tab_to

import slmgate
from slmgate.data.registry import Registry
from slmgate.heldout import one_call
from slmgate.ledger.files import read_waivers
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
        page.get_by_role("button", name="Save").press("Enter")
        expect(page.locator(".pending")).to_be_visible()
    assert Registry(project).versions("tickets") == [1]
    page = browse(url + "corrections")
    press(page, "Enter", page.get_by_role("button", name="Publish"))
    expect(page.locator(".said")).to_contain_text("Published tickets@2")
    edits = {edit.id: edit.after for edit in slmgate.data_diff("tickets").changed}
    assert edits == {"e3": {"slices": ("incident", "lang:de")}, "e9": {"expected": "return", "label_version": 2}}


@pytest.mark.parametrize("browse", [(390, "light")], indirect=True)
def test_a_correction_is_saved_alone_and_can_be_changed_back_from_its_run(runs, project, serve, browse, fetch):
    url = serve()
    page = browse(f"{url}run?id={runs['bad']}")
    for example, text in (("e1", "unsaved"), ("e0", "  return\n")):
        page.click(f"#correct-{example} summary")
        page.fill(f"#correct-{example} textarea", text)
    page.click("#correct-e0 button")
    expect(page.locator("#correct-e0 .pending")).to_be_visible()
    expect(page.locator("#correct-e1 textarea")).to_have_value("unsaved")
    stale = {"run": runs["bad"], "example": "e0", "expected": "refund", "back": f"?id={runs['bad']}"}
    assert fetch(url + "correct", stale)[0] == fetch(url + "withdraw", stale | {"dataset": "tickets"})[0] == 400
    slmgate.data_relabel("slmgate-labels/corrections/tickets.jsonl", name="tickets")
    page.reload()
    page.click("#correct-e0 summary")
    expect(page.locator("#correct-e0 textarea")).to_have_value("  return\n")
    page.fill("#correct-e0 textarea", "refund")
    page.click("#correct-e0 button")
    expect(page.locator("#correct-e0 .pending")).to_be_visible()
    fetch(url + "publish", {"dataset": "tickets"})
    examples = (Registry(project).load("tickets", version).examples for version in (2, 3))
    assert [next(e.expected for e in own if e.id == "e0") for own in examples] == ["  return\n", "refund"]


def test_a_waiver_is_for_the_drop_that_was_seen_and_is_marked(project, jsonl, configure, serve, fetch):
    def gate(right):
        jsonl("data.jsonl", [{"id": n, "input": f"q{n}", "expected": "yes"} for n in (*range(right), *range(200, 240))])
        decision = slmgate.gate("new.jsonl")
        blocks = [place for place, reason in enumerate(decision.reasons) if reason.level == "block"]
        return {"id": decision.id, "finding": blocks, "reason": "Accepted.", "by": "Ada"}

    jsonl("old.jsonl", [{"id": n, "output": "yes"} for n in range(240)])
    jsonl("new.jsonl", [{"id": n, "output": "yes" if n < 200 else "no"} for n in range(240)])
    configure(tasks={"t": {"data": "data.jsonl"}}, gate={"baseline": "old.jsonl"})
    smaller, larger, url = gate(160), gate(27), serve()
    status, text = fetch(url + "waive", smaller)
    assert status == 400 and "larger than you saw" in text and not read_waivers(project)
    assert "Waived by Ada" not in fetch(f"{url}decision?id={larger['id']}")[1]
    assert fetch(url + "waive", larger)[0] == 200
    assert max(waiver.drop for waiver in read_waivers(project)) == pytest.approx(40 / 67)
    assert "Waived by Ada" in fetch(f"{url}decision?id={larger['id']}")[1]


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
    with one_call(show_heldout=True):
        assert SECRET in run_html(runs["bad"])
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
    expect(page.locator(".example")).to_be_in_viewport()
