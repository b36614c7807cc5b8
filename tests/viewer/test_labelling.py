"""The labelling screen."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from PIL import Image
from playwright.sync_api import expect
from support.server import Server, prompt_of
from support.viewing import press, tab_to

import slmgate
from slmgate.data.labels import LabelFile
from slmgate.errors import UsageError
from slmgate.files.rows import read_rows
from slmgate.files.tables import write_table
from slmgate.viewer.server import Viewer
from slmgate.viewer.sheets import open_sheet
from slmgate.viewer.visit import Site

on_a_desktop = pytest.mark.parametrize("browse", [(1280, "light")], indirect=True)
on_a_phone = pytest.mark.parametrize("browse", [(390, "dark")], indirect=True)


def column(path, name):
    return [row.values.get(name) for row in read_rows(path)]


@on_a_desktop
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
    expect(page.locator("h2")).to_contain_text("Judge grader against 3 labels")


def test_a_sample_of_traffic_is_labelled_and_becomes_a_dataset(project, jsonl, serve, browse):
    log = jsonl("log.jsonl", [{"input": f"Ticket {n}", "output": "refund"} for n in range(2)])
    slmgate.data_sample(log, output="sample.csv")
    blank = (project / "sample.csv").read_bytes()
    page = browse(serve(sheets=[project / "sample.csv"]) + "label?queue=sheet-0")
    press(page, "a")
    page.keyboard.press("e")
    page.keyboard.type('  {"do": "pause"}\n+49')
    press(page, "Control+Enter")
    expect(page.locator("#status")).to_contain_text("slmgate data add")
    (project / "sample.csv").write_bytes(blank)  # as a spreadsheet does that has had it open all along
    published = slmgate.data_add("sample.csv", name="traffic")
    assert sorted(column(published.path, "expected")) == ['  {"do": "pause"}\n+49', "refund"]


@on_a_phone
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
    expect(page.locator("#status.block")).to_contain_text("You can stop")
    press(page, "Enter", page.get_by_role("button", name="Record the decision"))
    expect(page.locator("h1")).to_contain_text("shaky may not replace steady")
    assert slmgate.decisions().decisions[-1].decision == "block"


def test_a_long_item_is_shown_whole_and_its_label_outlives_a_restart(project, jsonl, browser):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [{"name": "look_up"}]}]
    row = {"input": turns, "passage": "The shop is shut.", "choices": ["open", "shut"], "model": "prod-7"}
    site = {"sheets": [jsonl("s.jsonl", [{"id": n, "logged_output": "line\n" * 80 + "END", **row} for n in (1, 2)])]}
    page = browser.new_page(viewport={"width": 390, "height": 700})
    with Viewer(Site(**site)) as viewer:
        page.goto(viewer.url + "label?queue=sheet-0")
        shown = page.inner_text("#item")
        assert all(text in shown for text in ("look_up", "The shop is shut.", '"open"', "END"))
        assert "prod-7" not in shown
        assert page.locator(".reply pre").evaluate("text => text.scrollHeight <= text.clientHeight + 1")
        page.get_by_role("button", name="Save").click()
        expect(page.locator("#problem")).to_contain_text("Type the right answer")
        expect(page.locator("#problem")).to_be_in_viewport()
        press(page, "Enter", page.get_by_role("button", name="That answer is right"))
    page.fill("textarea", "pause")
    page.locator("body:not([aria-busy])").wait_for()
    page.keyboard.press("Control+Enter")
    expect(page.locator("#problem")).to_contain_text("was not saved")
    expect(page.locator("textarea")).to_have_value("pause")
    with Viewer(Site(**site)) as restarted:
        page.goto(page.url.replace(viewer.url, restarted.url))
        expect(page.locator("#progress")).to_have_text("1 labelled, 1 to go")
        press(page, "u")
        expect(page.locator("#progress")).to_have_text("0 labelled, 2 to go")


def test_the_labeller_sees_the_image_of_a_sample_and_of_a_shadow(project, jsonl, configure, serve, fetch):
    configure(tasks={"t": {"data": "log.jsonl", "prompt": "Read it. {{ input }}", "scorers": ["exact"]}})
    Image.new("RGB", (4, 4)).save("receipt.png")
    log = jsonl("log.jsonl", [{"id": "r", "input": "Total?", "image": "receipt.png", "output": "5"}])
    slmgate.data_sample(log, output="sample.csv")
    decision = slmgate.shadow(jsonl("new.jsonl", [{"id": "r", "output": "6"}]), traffic=log)
    url = serve(sheets=[project / "sample.csv"])
    for queue in ("sheet-0", f"{decision.id}&item=r"):
        text = fetch(f"{url}label?queue={queue}")[1]
        assert 'Total?\n<img src="data:image/png;base64,' in text and text.count("<img ") == 1


@pytest.fixture
def slow_shadow(project, jsonl, configure):
    """A shadow of a server, which answers only while `answering` is set. It differs from the log on tickets 0 to 2."""

    class Shadow:
        answering, labels = threading.Event(), LabelFile(project / "shadow-labels", "t")

        def log(self, rows):
            jsonl("log.jsonl", [{"id": f"t{n}", "input": f"Ticket {n}"} for n in range(rows)])

        def reply(self, body):
            self.answering.wait(20)
            return "return" if int(prompt_of(body).split()[1]) < 3 else "refund"

    shadow = Shadow()
    shadow.log(60)
    shadow.answering.set()
    jsonl("steady.jsonl", [{"id": f"t{n}", "output": "refund"} for n in range(600)])
    # Playwright's event loop occupies this thread, so whatever has a loop of its own runs in another.
    with ThreadPoolExecutor(1) as thread:
        server = thread.submit(Server(shadow.reply).__enter__).result()
        try:
            task = {"data": "log.jsonl", "system": "Name the intent.", "scorers": ["exact"]}
            configure(models={"slow": {"source": server.url, "weights": "b" * 64}}, tasks={"t": task})
            shadow.id = thread.submit(slmgate.shadow, "slow", "steady.jsonl", traffic="log.jsonl").result().id
            yield shadow
        finally:
            shadow.answering.set()
            thread.submit(server.__exit__, None, None, None).result()


@on_a_desktop
def test_two_tabs_overrule_and_undo_nothing_of_each_other(slow_shadow, serve, browse):
    def standing():
        return [(len(one.right), one.is_skip) for labels in slow_shadow.labels.read().values() for one in labels]

    one, two, three = (browse(f"{serve()}label?queue={slow_shadow.id}") for _ in range(3))
    expect(one.locator("#item")).to_contain_text("Name the intent.")
    press(three, "s")
    press(one, "t")
    press(three, "u")
    press(two, "n")
    expect(two.locator("#problem")).to_contain_text("Yours is not saved")
    expect(two.locator("#earlier pre")).to_have_text("Both")
    assert standing() == [(2, False)]
    press(two, "n")
    assert standing() == [(2, False), (0, False)]
    press(one, "u")
    assert standing() == [(0, False)]


@on_a_phone
def test_a_double_tap_labels_one_item_and_a_skipped_one_is_reached_again(slow_shadow, serve, browse):
    page = browse(f"{serve()}label?queue={slow_shadow.id}")
    first = page.locator("#item").get_attribute("data-id")
    # The second tap comes in the very moment in which the next item appears.
    page.evaluate(
        """new MutationObserver((_, self) => {
            self.disconnect();
            document.querySelector("[value=both]").click();
        }).observe(document.body, {childList: true})"""
    )
    press(page, "s")
    press(page, "Enter", page.locator("#skipped a"))
    expect(page.locator("#item")).to_have_attribute("data-id", first)
    assert not slow_shadow.labels.current()
    press(page, "n")
    assert [one.id for one in slow_shadow.labels.current().values()] == [first]
    expect(page.locator("#skipped")).to_have_count(0)


@on_a_desktop
def test_a_log_that_grows_is_read_again_and_waits_for_a_slow_model(slow_shadow, serve, browse):
    url = f"{serve()}label?queue={slow_shadow.id}"
    page, other = browse(url), browse(url)
    for key in "ttt":
        press(page, key)
    expect(page.locator("#status.inconclusive")).to_contain_text(re.compile(r"It takes about [\d,]+ more rows"))
    slow_shadow.log(600)
    press(page, "Enter", page.get_by_role("button", name="Record the decision"))
    assert len(slmgate.decisions().decisions) == 1
    slow_shadow.answering.clear()
    page.get_by_role("button", name="Run the models further").click(no_wait_after=True)
    other.fill("textarea", "refund")
    other.keyboard.press("Control+Enter")
    slow_shadow.answering.set()
    expect(other.locator("#problem")).to_contain_text("labelled this differently", timeout=30_000)
    expect(other.locator("textarea")).to_have_value("refund")
    expect(page.locator("#status.pass")).to_be_visible(timeout=30_000)
    press(page, "Enter", page.get_by_role("button", name="Record the decision"))
    assert slmgate.show(slmgate.decisions().decisions[-1].id).shadow.rows == 600


def test_two_viewers_lose_no_label_and_overwrite_none(jsonl, serve, fetch):
    sheet = jsonl(
        "s.jsonl", [{"id": n, "input": "Q", "output_a": "x", "output_b": "y", "human": ""} for n in range(20)]
    )
    urls = [serve(sheets=[sheet]) + "label" for _ in range(2)]
    with ThreadPoolExecutor(4) as tabs:
        list(tabs.map(lambda n: fetch(urls[n % 2], {"queue": "sheet-0", "item": n, "choice": "A"}), range(20)))
    status, text = fetch(urls[0], {"queue": "sheet-0", "item": 1, "choice": "B"})
    assert status == 200 and "reviewer has labelled this differently" in text
    assert column(sheet, "human") == ["A"] * 20


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("s.xlsx", [], "csv and .jsonl"),
        ("s.jsonl", [{"input": "Q"}], "line 1: a row to label needs an `id`"),
        ("s.jsonl", [{"id": 1, "input": "Q"}] * 2, "line 2: the id '1'"),
        ("s.jsonl", [{"id": 1, "input": "Q", "human": ""}], "needs the column `output`"),
    ],
)
def test_a_file_that_is_no_sheet_is_refused(project, name, rows, message):
    (project / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(UsageError, match=message):
        open_sheet(project / name, None)
