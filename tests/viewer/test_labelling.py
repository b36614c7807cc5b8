"""The labelling screen."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect
from support.server import Server
from support.viewing import press, tab_to

import slmgate
from slmgate.errors import UsageError
from slmgate.files.rows import read_rows
from slmgate.files.tables import write_table
from slmgate.viewer.server import Viewer
from slmgate.viewer.sheets import open_sheet
from slmgate.viewer.visit import Site


def column(path, name):
    return [row.values.get(name) for row in read_rows(path)]


def test_a_judges_sheet_is_labelled_with_undo_and_calibrates_the_judge(project, configure, serve, browse):
    sheet = project / "sheet.csv"
    outputs = ["=1+1", "two\nlines", "3"]
    write_table(sheet, [{"id": f"r{n}", "input": "Q", "output": text, "human": ""} for n, text in enumerate(outputs)])
    written = column(sheet, "output")
    page = browse(serve(sheets=[sheet]) + "queues")
    expect(page.locator("a.queue")).to_be_focused()
    for key in ("Enter", "f", "f", "u", "u"):
        press(page, key)
    assert column(sheet, "human") == ["", "", ""]
    expect(page.locator(".reply pre")).to_have_text("=1+1")
    for key in "spfp":
        press(page, key)
    assert (column(sheet, "human"), column(sheet, "output")) == (["pass", "pass", "fail"], written)
    expect(page.locator("#status")).to_contain_text("Every row has a label")
    # Playwright's event loop occupies this thread, so the judge's server starts and stops in another.
    with ThreadPoolExecutor(1) as thread, ExitStack() as stack:
        judge = thread.submit(Server(lambda _: "PASS").__enter__).result()
        stack.callback(lambda: thread.submit(judge.__exit__, None, None, None).result())
        configure(models={"grader": {"source": judge.url, "unpinned": True}})
        tab_to(page, page.get_by_label("The judge's name"))
        page.keyboard.type("grader")
        press(page, "Enter")
    expect(page.locator("h2")).to_have_text("Judge grader against 3 labels")


def test_a_sample_of_traffic_is_labelled_and_becomes_a_dataset(project, jsonl, serve, browse):
    log = jsonl("log.jsonl", [{"input": f"Ticket {n}", "output": "refund"} for n in range(2)])
    slmgate.data_sample(log, output="sample.csv")
    page = browse(serve(sheets=[project / "sample.csv"]) + "label?queue=sheet-0")
    press(page, "a")
    page.keyboard.press("e")
    page.keyboard.type("pause")
    press(page, "Control+Enter")
    expect(page.locator("#status")).to_contain_text("slmgate data add")
    published = slmgate.data_add("sample.csv", name="traffic")
    assert sorted(column(published.path, "expected")) == ["pause", "refund"]


def test_a_shadow_is_labelled_blind_until_the_page_says_stop(project, jsonl, configure, serve, browse):
    jsonl("log.jsonl", [{"id": f"t{n}", "input": f"Ticket {n}"} for n in range(400)])
    for model, wrong in (("steady", ()), ("shaky", range(0, 400, 2))):
        jsonl(f"{model}.jsonl", [{"id": f"t{n}", "output": "return" if n in wrong else "refund"} for n in range(400)])
    configure(models={name: {"source": f"{name}.jsonl"} for name in ("steady", "shaky")}, gate={"baseline": "steady"})
    assert slmgate.shadow("shaky", traffic="log.jsonl", scorer="exact").decision == "inconclusive"
    page = browse(serve() + "queues")
    press(page, "Enter", page.locator("a.queue"))
    first, intervals = page.locator("#item").get_attribute("data-id"), []
    for key in "nu":
        press(page, key)
    expect(page.locator("#item")).to_have_attribute("data-id", first)
    expect(page.locator("#progress")).to_contain_text("0 labelled")
    while page.locator("#item").count():
        assert not {"steady", "shaky"} & set(page.inner_text("#item").split())
        key = "ab"[page.locator(".reply pre").all_text_contents().index("refund")]
        press(page, key)
        intervals.append(page.inner_text(".interval"))
    assert len(set(intervals)) > 5 and len(intervals) <= 20
    expect(page.locator("#status")).to_contain_text("You can stop")
    press(page, "Enter", page.get_by_role("button", name="Record the decision"))
    expect(page.locator("h1")).to_contain_text("shaky may not replace steady")
    assert slmgate.decisions().decisions[-1].decision == "block"


def test_a_label_that_is_not_saved_says_so_and_keeps_its_text(jsonl, browser):
    with Viewer(Site(sheets=[jsonl("s.jsonl", [{"id": 1, "input": "Q"}])])) as viewer:
        page = browser.new_page()
        page.goto(viewer.url + "label?queue=sheet-0")
        page.get_by_role("button", name="Save").click()
        expect(page.locator("#problem")).to_contain_text("Type the right answer")
    page.fill("textarea", "pause")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#problem")).to_contain_text("was not saved")
    expect(page.locator("textarea")).to_have_value("pause")


def test_two_viewers_lose_no_label_and_overwrite_none(jsonl, serve, fetch):
    sheet = jsonl(
        "s.jsonl", [{"id": n, "input": "Q", "output_a": "x", "output_b": "y", "human": ""} for n in range(20)]
    )
    urls = [serve(sheets=[sheet]) + "label" for _ in range(2)]
    with ThreadPoolExecutor(4) as tabs:
        list(tabs.map(lambda n: fetch(urls[n % 2], {"queue": "sheet-0", "item": n, "choice": "A"}), range(20)))
    status, text = fetch(urls[0], {"queue": "sheet-0", "item": 1, "choice": "B"})
    assert status == 400 and "another tab" in text
    assert column(sheet, "human") == ["A"] * 20


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("s.xlsx", [], "csv and .jsonl"),
        ("s.jsonl", [{"input": "Q"}], "line 1: a row to label needs an `id`"),
        ("s.jsonl", [{"id": 1, "input": "Q"}] * 2, "line 2: the id 1"),
        ("s.jsonl", [{"id": 1, "input": "Q", "human": ""}], "needs the column `output`"),
    ],
)
def test_a_file_that_is_no_sheet_is_refused(project, name, rows, message):
    (project / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(UsageError, match=message):
        open_sheet(project / name, None)
