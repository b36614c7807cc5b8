"""What every form of the report says, and leaves out."""

import pytest
from msgspec.structs import replace
from support.decisions import decision_of, run_of, tickets

import slmgate
from slmgate.records import Example, Generation, Outcome
from slmgate.report import advice, selection, wording
from slmgate.report.causes import by_cause
from slmgate.report.differences import mark_differences
from slmgate.report.junit import render_junit
from slmgate.report.markdown import render_markdown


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
    assert reason.message.endswith("The same drop shows in part:0, part:1, part:2, part:3.")
    assert render_markdown(decision).count("**block**") == 1


def test_a_slice_that_fell_further_keeps_its_reason():
    decision = tickets()
    blocks = [reason.slice for reason in by_cause(decision.reasons, decision.rows) if reason.level == "block"]
    assert blocks == ["overall", "lang:de"]


def test_a_small_slice_that_collapsed_is_not_called_noise():
    decision = scored(lambda index: index < 17, slices=lambda index: ("gold",) * (index < 40), critical=("gold",))
    [row] = [row for row in decision.rows if row.slice == "gold"]
    assert (row.verdict, wording.verdict(row)) == ("underpowered", "small-slice drop")
    assert "**small-slice drop**" in render_markdown(decision)
    assert "<skipped" not in render_junit(decision)


def test_a_block_on_held_out_data_counts_its_losses():
    decision = scored(lambda index: index < 60, split="heldout")
    assert wording.changed_summary(decision) == "60 worse, 0 better (60 held out and not shown)"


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


def test_a_warning_names_a_next_step():
    decision = scored(lambda index: False, n=20)
    assert decision.decision == "warn"
    assert "slmgate plan" in advice.next_step(decision)
    assert advice.next_step(replace(decision, decision="pass")) is None


def test_score_files_show_their_gold_and_go_by_short_names(project, jsonl):
    paths = [
        jsonl(f"results/{name}/scores.jsonl", [{"id": n, "score": score, "gold": "C"} for n in range(60)])
        for name, score in (("old", 1), ("new", 0))
    ]
    decision = slmgate.compare(*paths)
    assert wording.headline(decision) == "new/scores.jsonl may not replace old/scores.jsonl"
    assert wording.change_lines(decision.changed[0], 80) == {"expected": "C", "score": "1 to 0"}
