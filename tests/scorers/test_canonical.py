"""Answers with equal canonical forms get the same scores, whatever the gold is."""

import json
from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.scoring import example, tool

from slmgate.scorers.base import Answer, Context
from slmgate.scorers.loading import load_scorer

COMPARED = {"n": "number", "d": "date", "t": "fuzzy", "l": "unordered", "i": "ignore"}
TOOLS = {"tools": [tool("f", n="integer", t="string", l="array"), tool("g")]}
VALUES = {
    "n": [12, 12.0, "12", "$12.00", 1, True, "", None],
    "d": ["2024-03-05", "5 March 2024", "03/05/2024", "soon", ""],
    "t": ["yes", "YES.", "yess", 1, True],
    "l": [[1, 2], [2, 1], [1.0, 2], [True, 2], [1], []],
    "i": [1, "x"],
    "x": ["é", "e\u0301", "É", 1, 1.0, True, {"a": 1}],
}


def phrases(vocabulary):
    return st.lists(st.sampled_from(vocabulary.split("|")), max_size=3).map(" ".join)


def objects(keys):
    members = st.sampled_from(keys).flatmap(lambda key: st.tuples(st.just(key), st.sampled_from(VALUES[key])))
    return st.lists(members, max_size=2).map(dict)


def as_json(values, wrappings=("{}", "Sure: {}", "{}}}")):
    return st.builds(lambda value, wrap: wrap.format(json.dumps(value)), values, st.sampled_from(wrappings))


WORDS = phrases("yes|Yes.|the|no|é|e\u0301|51|51.0|ß|SS")
CALLS = st.lists(st.fixed_dictionaries({"name": st.sampled_from("fg"), "arguments": objects("ntl")}), max_size=2)
# A scorer, its example's other keys, its golds and its answers.
CASES = {
    "exact": ("exact", {}, WORDS | st.just(51.0), WORDS),
    "normalized": ({"type": "exact", "normalize": True}, {}, WORDS, WORDS),
    "f1": ("f1", {}, WORDS, WORDS),
    "label": ({"type": "label", "labels": ["yes", "no", "51"]}, {}, WORDS, WORDS),
    "cer": ({"type": "cer"}, {}, WORDS, st.builds("{}  {}".format, WORDS, WORDS)),
    "chrf": ({"type": "chrf", "word_order": 2}, {}, WORDS, st.builds("{}  {}".format, WORDS, WORDS)),
    "spans": ("spans", {"input": "yes 1"}, objects("ntlx"), as_json(objects("ntlx")) | phrases("O|B-t|t: yes")),
    "word": ({"type": "check", "match": "word"}, {}, WORDS, WORDS),
    "regex": ("check", {"check": "regex"}, st.sampled_from(["(?-i:Yes)", "ss", "é$"]), WORDS),
    "number": (
        "number",
        {"input": "How many million?"},
        st.sampled_from([5, 5_000_000, 5000, 0.5]),
        phrases("5|5.0|million|thousand|5,000,000|5000|The answer is|or|1/2|not"),
    ),
    "choice": ("choice", {}, st.sampled_from("ABC"), phrases("A|B|(C)|or|Answer:|not|cat")),
    "fields": ({"type": "fields", "fields": COMPARED}, {}, objects("ndtlix"), as_json(objects("ndtlix"))),
    "tool_calls": ({"type": "tool_calls", "arguments": COMPARED}, TOOLS, CALLS, as_json(CALLS) | WORDS),
}


@pytest.mark.parametrize("name", CASES)
def test_equal_forms_get_equal_scores(name):
    spec, keys, golds, answers = CASES[name]
    scorer = load_scorer(spec, Context(schema={"properties": {"n": {"type": "integer"}}}))
    merged = set()

    @settings(max_examples=40, deadline=None, derandomize=True, database=None)
    @given(st.lists(golds, min_size=5, max_size=5), st.lists(answers, min_size=25, max_size=25))
    def check(golds, texts):
        alike = defaultdict(set)
        for text in texts:
            alike[scorer.canonical(example(None, **keys), Answer(text))].add(text)
        for gold in golds:
            try:
                scorer.validate(case := example(gold, **keys))
            except ValueError:
                continue
            for same in alike.values():
                first, *others = (scorer.score(case, Answer(text)) for text in same)
                assert all((one.value, one.details) == (first.value, first.details) for one in others), (gold, same)
                merged.update(same if others else ())

    check()
    assert merged


@pytest.mark.parametrize(
    ("spec", "one", "same", "other"),
    [
        ("number", "18", "The answer is 18", "19"),
        ("choice", "B", "The answer is (B).", "C"),
        ("fields", '{"a": 1, "b": 2}', '{"b": 2.0, "a": 1}', '{"a": true, "b": 2}'),
        ("tool_calls", "[f(n=1), g()]", '[{"name": "g"}, {"name": "f", "arguments": {"n": 1}}]', "[f(n=2), g()]"),
        ("tool_calls", "I cannot.", "Sorry, no.", ""),
        ({"type": "exact", "normalize": True}, "yes", "Yes.", "no"),
        ("f1", "the cat sat", "Sat, cat", "cat"),
    ],
)
def test_the_same_answer_in_other_words_is_the_same(spec, one, same, other):
    scorer = load_scorer(spec, Context())
    forms = [scorer.canonical(example(None, **TOOLS), Answer(text)) for text in (one, same, other)]
    assert forms[0] == forms[1] != forms[2]
