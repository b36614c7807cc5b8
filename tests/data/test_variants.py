"""Variants keep the gold right, and count only in slices of their own."""

import json
from typing import get_args

import pytest

import slmgate
from slmgate.data.options import options_of
from slmgate.data.variants import VariantKind, with_variants
from slmgate.records import Example

KINDS = get_args(VariantKind)
TEXT = "Héllo, please réserve two tables at Café Zoë in São Paulo for 7:30, and mail a.b@example.org. Thanks!"
SPANS = [
    {"type": kind, "text": text, "start": TEXT.index(text), "end": TEXT.index(text) + len(text)}
    for kind, text in (("place", "Café Zoë"), ("city", "São Paulo"))
]


def variants(example, kinds=KINDS, seed=0):
    return with_variants([example], kinds, seed)[1:]


@pytest.mark.parametrize("seed", range(10))
def test_a_variant_never_changes_text_that_the_gold_copies(seed):
    found = variants(Example("a", TEXT, SPANS), seed=seed)
    assert [variant.slices for variant in found] == [(f"variant:{kind}",) for kind in KINDS[:-1]]
    for variant in found:
        assert variant.input != TEXT
        assert all(text in variant.input for text in ("7:30", "a.b@example.org"))
        assert [variant.input[span["start"] : span["end"]] for span in variant.expected] == ["Café Zoë", "São Paulo"]


def test_each_kind_makes_its_own_change():
    example = Example("a", [{"role": "user", "content": "Où est ma carte, Léa?"}], {"name": "Léa"})
    said = {variant.slices[0]: variant.input[0]["content"] for variant in variants(example)}
    assert said["variant:accents"] == "Ou est ma carte, Léa?"
    assert said["variant:punctuation"] == "Où est ma carte Léa"
    assert said["variant:case"] in ("OÙ EST MA CARTE, Léa?", "où est ma carte, Léa?")
    assert said["variant:whitespace"].split() == ["Où", "est", "ma", "carte,", "Léa?"]
    assert "carte" not in said["variant:typos"]


def test_variants_follow_from_the_seed_and_the_example_alone():
    example, other = Example("a", TEXT, "x"), Example("b", "Another request", "y")
    assert with_variants([other, example], ["typos"], 0)[-1] == variants(example, ["typos"])[0]
    assert variants(example, ["typos"], seed=1) != variants(example, ["typos"])


@pytest.mark.parametrize(
    "columns",
    [
        {"choices": ["leek", "plum", "kale"]},
        {"options": ["A) leek", "B) plum", "C) kale"]},
        {"choices": {"text": ["leek", "plum", "kale"], "label": ["A", "B", "C"]}},
        {"choices": [{"text": "leek", "label": "A"}, {"text": "plum", "label": "B"}, {"text": "kale", "label": "C"}]},
        {"a": "leek", "b": "plum", "c": "kale", "d": ""},
    ],
)
def test_the_gold_follows_its_option(columns):
    [variant] = variants(Example("a", "A fruit?", "B", extra=columns), ["option_order"])
    assert sorted(options_of(variant)) == ["kale", "leek", "plum"]
    assert variant.expected != "B"
    assert options_of(variant)["ABC".index(variant.expected)] == "plum"


@pytest.mark.parametrize("last", ["All of the above", "A and B"])
def test_options_that_name_others_keep_their_order(last):
    assert not variants(Example("a", "A fruit?", "B", extra={"choices": ["fig", "plum", last]}), ["option_order"])


def test_variants_count_only_in_their_own_slices_and_can_block(project):
    rows = [
        {"id": str(n), "input": f"Please answer request {n}", "expected": "yes", "slices": [f"doc:{n // 2}", "lang:en"]}
        for n in range(120)
    ]
    task = {"data": "d.jsonl", "variants": ["case", "whitespace"], "cluster": "doc"}
    (project / "d.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def steady(messages):
        return "yes"

    def brittle(messages):
        return "yes" if "Please" in messages[-1]["content"] else "no"

    decision = slmgate.gate(brittle, steady, config={"tasks": {"t": task}, "gate": {"critical": ["variant:*"]}})
    found = {row.slice: (row.n, row.candidate) for row in decision.rows if not row.slice.startswith("doc:")}
    assert found == {"overall": (120, 1), "lang:en": (120, 1), "variant:case": (120, 0), "variant:whitespace": (120, 1)}
    lows = {row.slice: row.lo for row in decision.rows}
    assert lows["variant:whitespace"] == lows["overall"] < -0.05  # as wide as 60 clusters make it
    assert [reason.slice for reason in decision.reasons if reason.level == "block"] == ["variant:case"]
    notes = {reason.rule: reason.message for reason in decision.reasons}
    assert "case 0 of 120 (baseline 120 of 120), whitespace 120 of 120" in notes["robustness"]
    assert "copies" not in notes
    [run] = slmgate.run(brittle, config={"tasks": {"t": task}}).runs
    assert (run.metrics["score"], run.slices[0].n) == (1, 120)
    assert slmgate.list_runs().runs[-1].score == 1
    assert [(kind.kind, kind.held, kind.n) for kind in run.robustness] == [("case", 0, 120), ("whitespace", 120, 120)]
