"""What the viewer's pages count and list, against the command line."""

import html
import re

import pytest
from playwright.sync_api import expect
from support.viewing import SECRET

import slmgate
from slmgate.report.wording import percent
from slmgate.viewer import runs as run_pages

PHONE, DESKTOP = [(390, "light")], [(1280, "light")]


def words(page):
    return " ".join(html.unescape(re.sub(r"<(style|script).*?</\1>|<[^>]*>", " ", page, flags=re.DOTALL)).split())


def test_its_counts_are_the_command_lines_with_variants_and_held_out_examples(configure, jsonl, serve, fetch):
    rows = [
        {"id": f"e{n}", "input": f"please send item {n}", "expected": str(n), "slices": [f"g:{n % 2}"]}
        for n in range(35)
    ]
    slmgate.data_add(jsonl("data.jsonl", rows), name="items", heldout=0.2)
    configure(tasks={"t": {"data": "items", "variants": ["case"]}})

    def model(misses):
        def answer(messages):
            asked = messages[-1]["content"]
            return asked.split()[-1] if asked.islower() and int(asked.split()[-1]) >= misses else "no"

        return slmgate.FunctionModel(answer, name=f"m{misses}")

    made = slmgate.run(model(5), model(10), split="all").runs
    url = serve()
    for run in made:
        page, (overall, *slices) = words(fetch(f"{url}run?id={run.id}")[1]), run.slices
        assert run.n > overall.n and f"Score {percent(overall.score)}%" in page and f"Examples {overall.n} " in page
        assert all(f"{one.slice} {percent(one.score)}% of {one.n}" in page for one in slices)
        assert all(f"{kind} {n}" in page for kind, n in run.failures.items())
        assert f"{percent(overall.score)} {overall.n}" in words(fetch(url + "runs")[1])
        for one in run.slices:
            table = fetch(f"{url}table?run={made[0].id}&run={made[1].id}&slice={one.slice}")[1]
            assert f"{run.model} {percent(one.score)}%" in words(table)


def test_a_table_leaves_out_what_another_version_changed_and_shows_the_end_of_an_answer(jsonl, serve, fetch):
    ids = []
    for gold in ("old", "new"):
        jsonl(
            "data.jsonl",
            [{"id": "kept", "input": "a", "expected": "x"}, {"id": "edited", "input": "b", "expected": gold}],
        )
        model = jsonl(
            "m.jsonl", [{"id": "kept", "output": "word " * 200 + "THE END"}, {"id": "edited", "output": "old"}]
        )
        ids += [run.id for run in slmgate.run(model, data="data.jsonl").runs]
    url = serve()
    page = words(fetch(f"{url}table?run={ids[0]}&run={ids[1]}")[1])
    assert "the gold differs: 1 example" in page and "edited" not in page and "THE END" in page
    assert len(set(re.findall(r"dataset \w{8}", words(fetch(url + "runs")[1])))) == 2


def test_the_overview_gives_the_reason_and_the_next_step(runs, serve, fetch):
    page = words(fetch(serve())[1])
    assert re.search(r"worst intent: score on lang:de fell 33\.3 points.* next Read .* slmgate show", page)
    assert "intent (244, split all) 99.6% to 83.2%" in page


def test_no_page_shows_a_held_out_input_or_class(configure, jsonl, serve, fetch, monkeypatch):
    rows = [{"id": f"e{n}", "input": f"q{n}", "expected": "ab"[n % 2]} for n in range(20)]
    rows.append({"id": "h", "input": f"{SECRET} input", "expected": f"{SECRET} class", "heldout": True})
    slmgate.data_add(jsonl("data.jsonl", rows), name="d", heldout=0)
    for name, last in (("old", rows[-1]["expected"]), ("new", f"{SECRET} output")):
        jsonl(f"{name}.jsonl", [{"id": r["id"], "output": last if r["id"] == "h" else r["expected"]} for r in rows])
    configure(tasks={"t": {"data": "d", "scorers": ["label"]}})
    decision = slmgate.gate("new.jsonl", "old.jsonl", split="all", show_heldout=True)
    old, new = decision.baseline.runs[0], decision.candidate.runs[0]
    pages = ["", "runs", "decisions", f"decision?id={decision.id}", f"status?id={decision.id}", f"run?id={new}"]
    pages += [f"run?id={old}&example=h", f"table?run={old}&run={new}", f"compare?run={old}&run={new}"]
    url = serve()
    for page in pages:
        status, text = fetch(url + page)
        assert (status, SECRET in text) == (200, False), page
    assert SECRET in fetch(f"{serve(show_heldout=True)}run?id={new}")[1]
    monkeypatch.setattr(run_pages, "matching", lambda *_: {}[SECRET])
    status, text = fetch(f"{url}run?id={new}")
    assert (status, SECRET in text, "KeyError" in text) == (500, False, True)


@pytest.mark.parametrize("browse", DESKTOP, indirect=True)
def test_after_back_the_filters_are_those_of_the_list_and_a_table_keeps_its_headings(runs, serve, browse):
    url = serve()
    page = browse(f"{url}run?id={runs['bad']}")
    for label, value in (("All slices", "lang:de"), ("Any score", "wrong")):
        with page.expect_navigation():
            page.get_by_label(label).select_option(value)
    page.go_back()
    expect(page.locator("#count")).to_have_text("120 examples")
    expect(page.get_by_label("Any score")).to_have_value("")
    expect(page.get_by_label("All slices")).to_have_value("lang:de")
    page.goto(f"{url}table?run={runs['prod']}&run={runs['bad']}")
    page.locator("tbody tr").last.scroll_into_view_if_needed()
    expect(page.locator("thead th").last).to_be_in_viewport()


@pytest.mark.parametrize("browse", DESKTOP, indirect=True)
def test_classes_lead_to_examples_and_a_search_finds_an_id_first_and_arabic_in_any_spelling(jsonl, serve, browse):
    rows = [{"id": f"e{n}", "input": f"after e6 comes {n}", "expected": "abc"[n % 3]} for n in range(90)]
    rows[3]["input"] = "أَهْلاً وسهلاً"
    answers = [row["expected"] for row in rows]
    worse = ["b" if n % 3 == 0 and n < 30 else "b" if n in (2, 5) else gold for n, gold in enumerate(answers)]
    decision = slmgate.gate(worse, answers, data=str(jsonl("data.jsonl", rows)), scorer="label")
    url = serve()
    page = browse(f"{url}decision?id={decision.id}")
    for metric, count in (("recall.a", 10), ("recall.c", 2), ("macro_f1", 12)):
        page.locator(f'.line[data-metric="{metric}"]').first.dispatch_event("click")
        expect(page.locator("#count")).to_have_text(f"{count} of 12")
    for search, first in (("e6", "e6"), ("اهلا", "e3")):
        page.fill("#search", search)
        listed = browse(f"{url}run?id={decision.candidate.runs[0]}&search={search}")
        for one in (page, listed):
            expect(one.locator(".example .id").first).to_have_text(first)
            expect(one.locator(".example").first.locator("mark").first).to_be_attached()


@pytest.mark.parametrize("browse", PHONE, indirect=True)
def test_a_phone_holds_two_tasks_with_long_names(configure, jsonl, serve, browse):
    long = "customer_support_intent_classification_for_enterprise_accounts"
    jsonl(
        "data.jsonl", [{"id": n, "input": f"q{n}", "expected": f"a{n}", "slices": [f"team:{long}"]} for n in range(60)]
    )
    names = [f"{long}/{long}-step-{step}.jsonl" for step in (1000, 2000)]
    for name, wrong in zip(names, (0, 20), strict=True):
        jsonl(name, [{"id": n, "output": "no" if n < wrong else f"a{n}"} for n in range(60)])
    configure(tasks={f"{long}_{n}": {"data": "data.jsonl"} for n in (1, 2)})
    decision, url = slmgate.gate(names[1], names[0]), serve()
    old, new = decision.baseline.runs[0], decision.candidate.runs[0]
    for path in ("", "runs", "decisions", f"run?id={new}", f"table?run={old}&run={new}", f"status?id={decision.id}"):
        assert browse(url + path).evaluate("document.documentElement.scrollWidth") == 390, path
    page = browse(f"{url}decision?id={decision.id}")
    expect(page.locator("h1")).to_contain_text(re.compile("step-2000.jsonl may not replace .*step-1000.jsonl"))
    expect(page.locator("#scores h3")).to_have_count(3)
