"""What every form of the report says, and leaves out."""

import pytest
from msgspec.structs import replace
from support.decisions import decision_of, run_of, tickets
from support.scores import decide

import slmgate
from slmgate.config.policy import Policy
from slmgate.gating.comparison import Comparison
from slmgate.records import Example, Generation, Outcome
from slmgate.report import selection, terminal, wording
from slmgate.report.decision import by_cause, decision_document
from slmgate.report.decision import headline as headline_of
from slmgate.report.examples import mark_differences
from slmgate.report.html import render_html
from slmgate.report.junit import render_junit
from slmgate.report.markdown import render_markdown
from slmgate.results.waiver import Waiver


def scored(lost, n=400, slices=lambda index: (f"part:{index % 4}",), split="dev", **policy):
    """The baseline is always right, and the candidate is wrong where `lost` says."""
    examples = [Example(f"e{index}", f"question {index}", "yes", slices(index), split=split) for index in range(n)]
    before = [Outcome(example, [Generation("yes")], {"score": 1.0}) for example in examples]
    after = [
        Outcome(example, [Generation("no")], {"score": 0.0}, failure="wrong answer") if lost(index) else old
        for index, (example, old) in enumerate(zip(examples, before, strict=True))
    ]
    return decision_of(run_of("prod", before), run_of("cand", after), **policy)


@pytest.mark.parametrize(
    ("first", "second", "marked"),
    [
        ("21478013126742", "214780131267", (["42"], [])),
        ("今日は晴れです。", "今日は雨れです。", (["晴"], ["雨"])),
        ("currency: EUR", "currency: USD", (["EUR"], ["USD"])),
        ("it is positive", "it is negative", (["positive"], ["negative"])),
        ("cafe\u0301s ouverts", "cafe\u0300s ouverts", (["e\u0301"], ["e\u0300"])),
    ],
)
def test_alike_words_are_marked_by_character(first, second, marked):
    assert tuple(parts[1::2] for parts in mark_differences(first, second)) == marked


def test_a_drop_that_is_the_same_in_every_slice_is_one_reason():
    decision = scored(lambda index: index % 5 == 0, critical=("part:*",))
    [reason] = by_cause(decision.reasons, decision.rows)
    assert len(decision.reasons) == 5
    assert reason.message.endswith("shows in part:0 (-20.0), part:1 (-20.0), part:2 (-20.0), part:3 (-20.0).")
    assert render_markdown(decision).count("critical-regression") == 1


def test_a_slice_that_fell_further_keeps_its_reason():
    decision = tickets()
    blocks = [reason.slice for reason in by_cause(decision.reasons, decision.rows) if reason.level == "block"]
    assert blocks == ["lang:de", "overall"]


def test_a_slice_that_holds_all_the_losses_keeps_its_reason():
    decision = scored(lambda index: index < 6, n=200, slices=lambda index: ("gold",) * (index < 100))
    assert [reason.slice for reason in by_cause(decision.reasons, decision.rows)] == ["overall", "gold"]


def test_a_small_slice_that_collapsed_is_not_called_noise():
    decision = scored(lambda index: index < 17, slices=lambda index: ("gold",) * (index < 40), critical=("gold",))
    [row] = [row for row in decision.rows if row.slice == "gold"]
    assert (row.verdict, wording.verdict(row)) == ("underpowered", "small-slice drop")
    assert "**small-slice drop**" in render_markdown(decision)
    assert "<skipped" not in render_junit(decision)


def test_a_block_on_held_out_data_counts_its_losses():
    decision = scored(lambda index: index < 60, split="heldout")
    assert decision_document(decision).sections[-1].aside == "60 worse, 0 better (60 held out and not shown)"


def test_a_field_mended_and_another_broken_is_mixed():
    def side(model, *fields):
        scores = {"score": 0.0} | dict(zip(("field.a", "field.b"), fields, strict=True))
        return run_of(model, [Outcome(Example("e", "question"), [Generation(model)], scores)])

    decision = decision_of(side("prod", 0.0, 1.0), side("cand", 1.0, 0.0))
    assert selection.direction(decision.changed[0], set()) == "mixed"
    assert "**mixed**" in render_markdown(decision)


def test_rows_that_say_nothing_are_left_out_of_short_forms():
    markdown = render_markdown(tickets())
    assert "| `field.currency` |" in markdown
    assert "| `field.total` |" not in markdown


def test_a_number_that_rounds_to_zero_has_no_sign():
    assert [wording.points(change) for change in (-0.0004, 0.0004, -0.0006)] == ["0.0", "0.0", "-0.1"]


def test_a_bound_on_a_drop_is_rounded_up():
    assert [wording.upper_bound(drop) for drop in (0.32441, 0.07)] == ["32.5 points", "7 points"]


def test_a_warning_names_a_next_step():
    decision = scored(lambda index: False, n=40)
    assert decision.decision == "warn"
    assert "Add labelled examples" in decision_document(decision).summary[-1].text
    assert [one.label for one in decision_document(replace(decision, reasons=[])).summary] == ["proved"]


def test_score_files_show_their_gold_and_go_by_short_names(project, jsonl):
    paths = [
        jsonl(f"results/{name}/scores.jsonl", [{"id": n, "score": score, "gold": "C"} for n in range(60)])
        for name, score in (("old", 1), ("new", 0))
    ]
    decision = slmgate.compare(*paths)
    assert headline_of(decision).startswith("new/scores.jsonl may not replace old/scores.jsonl;")
    assert wording.change_lines(decision.changed[0], 80) == {"expected": "C", "score": "1 to 0"}


@pytest.fixture
def every_form(capsys):
    def every_form(decision):
        terminal.show(decision)
        forms = [capsys.readouterr().out, render_markdown(decision), render_junit(decision), render_html(decision)]
        return [" ".join(text.split()) for text in forms]

    return every_form


@pytest.mark.parametrize(
    ("n", "lost", "headline"),
    [
        (100, 0, "cand is not shown to be worse than prod; a drop of up to 3.7 points remains possible"),
        (1000, 0, "cand may replace prod; a drop of more than 0.4 points is ruled out"),
        (1000, 15, "cand is not blocked, though it scores below prod in places; it is 1.5 points worse on tickets"),
        (100, 30, "cand may not replace prod; it is 30.0 points worse on tickets"),
    ],
)
def test_every_headline_says_what_was_proved(every_form, n, lost, headline):
    for text in every_form(scored(lambda index: index < lost, n=n, slices=lambda _: ())):
        assert headline in text


def test_two_models_are_always_told_apart():
    decision = scored(lambda index: index < 100)

    def called(old, new):
        sides = {"baseline": replace(decision.baseline, model=old), "candidate": replace(decision.candidate, model=new)}
        return headline_of(replace(decision, **sides)).partition(";")[0].split(" may not replace ")

    hashes = [side.weights_sha256[:8] for side in (decision.candidate, decision.baseline)]
    assert called("cand", "cand") == [f"cand (weights {digest})" for digest in hashes]
    for old, new in (("x" * 300 + "a", "x" * 300 + "b"), ("a" + "x" * 300, "b" + "x" * 300)):
        assert len(set(called(old, new))) == 2


def test_the_largest_drop_leads_and_only_a_similar_one_is_folded():
    losses = {0: 2, 1: 35, 2: 13, 3: 1}
    languages = ["lang:de", "lang:ja", "lang:ar", "lang:en"]
    decision = scored(lambda n: n // 4 < losses[n % 4], 640, lambda n: (languages[n % 4],), critical=("lang:*",))
    assert headline_of(decision).endswith("it is 21.9 points worse on lang:ja, and 8.0 overall")
    worst, overall, *_ = by_cause(decision.reasons, decision.rows)
    assert worst.slice == "lang:ja" and overall.message.endswith("A similar drop shows in lang:ar (-8.1).")


def test_a_headline_gives_no_bound_that_a_slice_below_it_breaks():
    decision = scored(lambda n: n < 16, 3000, lambda n: ("rare",) if n < 150 else ())
    assert decision.passed and headline_of(decision).endswith("it is 10.7 points worse on rare, and 0.5 overall")


def test_a_wide_bound_names_the_small_row_that_it_comes_from():
    decision = scored(lambda n: False, 400, lambda n: ("tiny",) if n < 8 else (), critical=("tiny",))
    assert headline_of(decision).endswith("up to 32.5 points remains possible on tiny (8 examples)")


def test_every_form_shows_each_waiver(every_form):
    decision = scored(lambda index: index % 5 == 0)
    finding = {"rule": "critical-regression", "task": "tickets", "metric": "score", "slice": "overall", "drop": 0.2}
    hashes = {"decision": "d", "fingerprint": "f", "prompting": None, "baseline_fingerprint": None}
    waiver = Waiver(model="cand", reason="It is five times as fast", by="ops", time="2026-01-02", **finding, **hashes)
    reasons = [replace(decision.reasons[0], level="warn", waiver=waiver)]
    for text in every_form(replace(decision, decision="warn", reasons=reasons, waivers=[waiver])):
        assert "cand passes against prod only by waiver" in text
        assert "by ops: It is five times as fast" in text


def test_every_form_shows_the_pooled_row(every_form):
    def run(model, task, lost):
        outcomes = [Outcome(Example(f"e{n}", f"{task} {n}"), scores={"score": float(n >= lost)}) for n in range(100)]
        return run_of(model, outcomes, task)

    pairs = [Comparison(run("prod", task, 0), run("cand", task, lost), Policy()) for task, lost in (("a", 1), ("b", 2))]
    for text in every_form(decide(pairs)):
        assert "all tasks" in text and "98.5" in text


def test_one_plain_kind_of_failure_is_no_finding():
    assert [found for found in scored(lambda index: index % 5 == 0).explanations if found.kind == "failure"] == []
