"""What holds for every scorer and every output."""

import random
import time

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.scoring import example, tool

from slmgate.plugins import plugin_names
from slmgate.records import Generation, digest
from slmgate.runs.rounds import play
from slmgate.scorers.base import Answer, Context, Unscored
from slmgate.scorers.loading import load_scorer
from slmgate.scorers.text import answer_of

pytestmark = pytest.mark.slow

COMPARED = {"n": "number", "d": "date", "t": "fuzzy", "l": "unordered"}
GOLD = {"n": 12, "d": "2024-03-05", "t": "yes", "l": [1, 2]}
CALLS = example([{"name": "f", "arguments": {"a": 1}}], tools=[tool("f", a="integer", b="string")])
CASES = {
    "exact": ({"type": "exact", "normalize": True}, example("yes")),
    "f1": ("f1", example("the answer is yes")),
    "label": ({"type": "label", "labels": ["yes", "A", "12"]}, example("yes")),
    "spans": ("spans", example({"n": 12, "t": "yes"}, "12 yes")),
    "chrf": ("chrf", example("the answer is yes")),
    "cer": ("cer", example("the answer is yes")),
    "check": ("check", example(check={"type": "word", "value": ["12", "a"]})),
    "number": ("number", example(12)),
    "choice": ("choice", example("A")),
    "fields": ({"type": "fields", "fields": COMPARED}, example(GOLD)),
    "tool_calls": ("tool_calls", CALLS),
    "judge": ({"type": "judge", "model": "any"}, example()),
    "python": ({"type": "python", "function": "mine.py:grade"}, example()),
}
VOCABULARY = (
    "12|1|0|,|.|-|/|^|:|=|e|½|²|$|%|*|**|_|`|\\|'|\"|(|)|[|]|{|}|A|B|a|I|(B)|x|yes|Yes.|٣|é|\u0301\u0316|答案是|"
    " | |\n|\t|\x00| or | and |1,000| 000|1e9| million|twelve|not |Wait, it is |The answer is |Final answer: |"
    "Answer:|\nA: |####|\\boxed{|\\frac{1}{|\nQuestion:| is correct|<think>|</think>|```|```json\n|"
    '{"n": |"d": |"t": |"l": |null|{}|[]|[1, 2]|"5 March 2024"|<tool_call>|</tool_call>|{"name": "f", "arguments": |'
    '{"a": 1}|f(|g(|a=|f(a=1)|f[ARGS]|<function=f>|<parameter=a>|</parameter>|</function>|Verdict: |pass|fail|'
    '{"verdict": |{"n": 12, "d": "2024-03-05", "t": "yes", "l": [1, 2]}'
)
PIECES = VOCABULARY.split("|")
# The fingerprints are made of the pieces above, so later ones stand apart.
LATER_PIECES = [
    "1万",
    "十",
    ", 1",
    "A ",
    "Ответ ",
    "call:f{",
    "<escape>",
    "<arg_key>",
    "<|channel|>",
    "f\n",
    "I can't ",
]
SPELLINGS = ["$12.00", "12,0", "(12)", "12k", "5 Mar 2024", "03/05/2024", "5.3.24", "YES", "yess", [2, 1], 12.0, True]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.sampled_from(PIECES) | st.just("f"),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from([*GOLD, "name", "arguments", "f", "a"]), inner),
    max_leaves=8,
)
OUTPUTS = st.one_of(
    st.text(),
    st.lists(st.sampled_from(PIECES + LATER_PIECES), max_size=25).map("".join),
    JSON.map(lambda value: msgspec.json.encode(value).decode()),
)

# When a fingerprint changes, raise that scorer's `version` and add a line. Never edit one.
FINGERPRINTS = {
    ("exact", 1): "a67c107c6217",
    ("f1", 1): "39ca604b7a19",
    ("check", 1): "6b3f2f10a740",
    ("number", 1): "58eef3cc0a9c",
    ("choice", 1): "2bd3667b6db6",
    ("fields", 1): "c9b1eb8ef5b7",
    ("tool_calls", 1): "a707788fa6cc",
    ("judge", 1): "928c5a3123d5",
    ("python", 1): "3d086aa2b071",
    ("exact", 2): "a67c107c6217",
    ("f1", 2): "0d3fbd34796c",
    ("check", 2): "6b3f2f10a740",
    ("check", 3): "6b3f2f10a740",
    ("number", 2): "265aae93945f",
    ("choice", 2): "4435e4901765",
    ("fields", 2): "141ac171a101",
    ("tool_calls", 2): "f044f6855a88",
    ("python", 2): "3d086aa2b071",
    ("judge", 2): "928c5a3123d5",
    ("label", 1): "c798dd447afb",
    ("spans", 1): "3b7a20e81941",
    ("chrf", 1): "c87c45f6fbb9",
    ("cer", 1): "c056447f78e1",
    ("label", 2): "1b01ff2a060b",
    ("spans", 2): "3b7a20e81941",
    ("number", 3): "265aae93945f",
    ("fields", 3): "141ac171a101",
    ("tool_calls", 3): "f044f6855a88",
}


@pytest.fixture(scope="module")
def graders(tmp_path_factory):
    """Each scorer as a function of a generation, with nothing around it that would catch an exception."""
    file = tmp_path_factory.mktemp("scorer") / "mine.py"
    file.write_text("def grade(output, example):\n    return {'score': len(output) % 3 / 2, 'reason': output[:9]}\n")

    def grader(name, spec, case):
        spec = {**spec, "function": f"{file}:grade"} if name == "python" else spec
        scorer = load_scorer(spec, Context(schema={"type": "object", "required": ["n"]}))

        def grade(text):
            if name == "judge":
                return play([scorer.grade(case, Answer(""), "")], lambda _: [Generation(text)])[0]
            answer = answer_of(Generation(text))
            return scorer.score(case, answer) if hasattr(answer, "text") else answer

        grade.version = scorer.version
        return grade

    return {name: grader(name, *case) for name, case in CASES.items()}


def test_every_scorer_is_covered():
    assert sorted(CASES) == plugin_names("scorer")


@settings(max_examples=1500, deadline=None, derandomize=True, database=None)
@given(OUTPUTS)
def test_no_output_makes_a_scorer_raise(graders, text):
    for name, grade in graders.items():
        score = grade(text)
        msgspec.json.encode(score)
        if isinstance(score, Unscored):
            assert name == "judge"
        else:
            assert 0 <= score.value <= 1
            assert score.value == 1 or name == "python" or (score.reason and score.failure)


def cpu_seconds(grade, text):
    started = time.process_time()
    grade(text)
    return time.process_time() - started


def assert_linear(graders, head, unit, tail=""):
    """Eight times the text costs 8 times as much in linear time and 64 in quadratic. A slow try is tried again."""
    short, long = (head + unit * (size // len(unit)) + tail for size in (1000, 8000))
    for name, grade in graders.items():
        tries = (cpu_seconds(grade, long) < 24 * cpu_seconds(grade, short) + 0.005 for _ in range(5))
        assert any(tries), (name, head, unit, tail)


@pytest.mark.parametrize("head", ["x", "The answer is ", '<tool_call>{"a": '])
def test_time_is_linear_in_a_run_of_any_one_piece(graders, head):
    for piece in PIECES + LATER_PIECES:
        assert_linear(graders, head, piece, "x")


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(PIECES), st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join))
def test_time_is_linear_in_any_repeated_text(graders, head, unit):
    assert_linear(graders, head, unit)


@pytest.mark.parametrize("name", CASES)
def test_behaviour_changes_only_with_the_version(graders, name):
    draws = random.Random(0)
    texts = ["".join(draws.choices(PIECES, k=1 + count % 6)) for count in range(10_000)]
    texts += [msgspec.json.encode(GOLD | {key: text}).decode() for key in GOLD for text in [*SPELLINGS, *texts[:500]]]
    scores = [graders[name](text) for text in texts]
    behaviour = [None if isinstance(one, Unscored) else (one.value, one.extracted, one.details) for one in scores]
    assert FINGERPRINTS.get((name, graders[name].version)) == digest(behaviour)[:12]
