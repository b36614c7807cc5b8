import json

import pytest
from support.scoring import example, outcome, score, scoring, tool

from slmgate.errors import ConfigError
from slmgate.records import Example, Generation

FUNCTIONS = """
import sys

print("loading")


def grade(output, example):
    print("grading")
    example["expected"].clear()
    return {
        "yes": lambda: True,
        "half": lambda: {"score": 0.5, "reason": "half way", "extracted": {1, 1}},
        "raise": lambda: 1 / 0,
        "exit": lambda: sys.exit(0),
        "nan": lambda: float("nan"),
        "none": lambda: None,
        "text": lambda: "1",
        "seven": lambda: 7,
        "undeclared": lambda: {"score": 1, "rude": 0},
    }[output]()


def tone(output, example):
    return {"score": 1, "rude": "!" in output}
"""
GRADE = {"type": "python", "function": "mine.py:grade"}


@pytest.fixture
def functions(project):
    (project / "mine.py").write_text(FUNCTIONS)
    return project / "mine.py"


def test_every_sample_case_gets_its_score(shared):
    rows = [json.loads(line) for line in (shared / "cases" / "answers.jsonl").read_text().splitlines()]
    scores = {r["id"]: score(r["scorer"], example(r["expected"], tools=r.get("tools")), r["output"]) for r in rows}
    assert scores == {row["id"]: row["score"] for row in rows}


@pytest.mark.parametrize(
    ("text", "opened", "right"),
    [
        ("<think>no</think>yes", False, 1),
        ("<think>a</think> <think>b</think> yes", False, 1),
        ("[THINK]no[/THINK]yes", False, 1),
        ("no</think>yes", False, 1),
        ("no</think>yes", True, 1),
        ("<think>no</think>yes", True, 1),
        ("yes<think>or is it", False, 1),
        ("<think>yes", False, 0),
        ("<think>yes</think>", False, 0),
        ("yes</think>", False, 0),
        ("yes", True, 0),
    ],
)
def test_reasoning_is_never_graded(text, opened, right):
    assert score("exact", "yes", Generation(text, thinking=opened)) == right


@pytest.mark.parametrize(
    ("generation", "failure"),
    [
        (Generation("<think>None fits"), "unfinished reasoning"),
        (Generation("", "context_overflow"), "context overflow"),
    ],
)
def test_no_answer_earns_nothing_even_where_no_call_is_right(generation, failure):
    scored = outcome("tool_calls", example([], tools=[tool("f")]), generation)
    assert (scored.failure, len(scored.scores), set(scored.scores.values())) == (failure, 4, {0})


def test_a_cut_output_is_blamed_on_the_limit():
    scored = outcome("fields", {"a": 1}, Generation('{"a": ', "length"))
    assert scored.failure == "cut off"
    assert "token limit" in scored.reason


def test_repeats_are_averaged_and_a_failed_one_leaves_no_score():
    cases = [Example(name, "?", "yes") for name in "abc"]
    yes, no, lost = Generation("yes"), Generation("no"), Generation.failure("timed out")
    outcomes = scoring([], cases).outcomes(cases, [[yes, no], [yes, lost], [yes, yes]])
    assert [(one.scores, one.error) for one in outcomes] == [
        ({"score": 0.5}, None),
        ({}, "timed out"),
        ({"score": 1}, None),
    ]


@pytest.mark.parametrize(
    ("case", "kind"),
    [
        (example({"a": 1}, check={"type": "substr", "value": "a"}), "check"),
        (example([], tools=[tool("f")]), "tool_calls"),
        (example({"a": 1}), "fields"),
        (example([{"a": 1}]), "fields"),
        (example('{ "a": 1}'), "fields"),
        (example("So.\n#### 4"), "number"),
        (example("4"), "exact"),
        (example(["yes", "ja"]), "exact"),
    ],
)
def test_the_default_scorer(case, kind):
    assert [manifest["type"] for manifest in scoring([], [case]).manifest()] == [kind]


def test_several_scorers_keep_their_metrics_apart():
    loose = {"type": "fields", "name": "loose", "fields": {"a": "normalized"}}
    cases = [example({"a": "x"})]
    both = scoring([loose, {"type": "fields", "name": "strict", "main": True}], cases)
    [scored] = both.outcomes(cases, [[Generation('{"a": "X"}')]])
    assert scored.scores == {
        **dict.fromkeys(["score", "strict", "field.a"], 0),
        **dict.fromkeys(["json_valid", "loose", "loose.json_valid", "loose.field.a"], 1),
    }
    assert both.metrics == scored.scores.keys()


@pytest.mark.parametrize(
    ("scorers", "message"),
    [
        (["exakt"], "Did you mean 'exact'"),
        ([{"normalize": True}], "needs a `type`"),
        ([{"type": "exact", "normalise": True}], "scorers.0.normalise: unknown key"),
        (["exact", "f1"], "needs its own `name`"),
        ([{"type": "exact", "name": "a"}, {"type": "f1", "name": "b"}], "main: true"),
        (
            [{"type": "exact", "name": "a", "main": True}, {"type": "f1", "name": "score"}],
            "reserved for the main scorer",
        ),
        ([{"type": "python", "function": "grade"}], "like scorers.py:grade"),
        ([{"type": "python", "function": "absent.py:grade"}], "cannot read absent.py"),
        ([{"type": "python", "function": "mine.py:grad"}], "Did you mean 'grade'"),
    ],
)
def test_wrong_settings(functions, scorers, message):
    with pytest.raises(ConfigError, match=message):
        scoring(scorers, [example("yes")])


def test_a_users_function_scores_without_side_effects(functions, capsys):
    case = example(["kept"])
    half = outcome(GRADE, case, "half")
    assert (score(GRADE, case, "yes"), half.scores, half.reason, half.extracted) == (1, {"score": 0.5}, "half way", [1])
    assert (case.expected, capsys.readouterr().out) == (["kept"], "")


@pytest.mark.parametrize("fault", ["raise", "exit", "nan", "none", "text", "seven", "undeclared"])
def test_a_faulty_function_leaves_the_example_unscored(functions, fault):
    scored = outcome(GRADE, [], fault)
    assert not scored.scores
    assert scored.error


def test_the_source_is_in_the_manifest_and_its_path_is_not(functions):
    before = scoring([GRADE], [example()]).manifest()
    functions.write_text(FUNCTIONS.replace("0.5", "0.6"))
    assert scoring([GRADE], [example()]).manifest() != before
    assert "mine" not in json.dumps(before)


def test_no_answer_is_the_worst_value_of_a_metric_that_counts_faults(functions):
    tone = {"type": "python", "function": "mine.py:tone", "details": ["rude"], "lower_is_better": ["rude"]}
    assert scoring([tone], [example()]).lower_is_better == {"rude"}
    assert outcome(tone, None, "Hello").scores == {"score": 1, "rude": 0}
    assert outcome(tone, None, Generation("", "context_overflow")).scores == {"score": 0, "rude": 1}
