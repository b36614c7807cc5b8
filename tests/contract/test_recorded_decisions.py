"""The decisions of varied projects, as recorded in decisions.json. A change of any of them must be meant.

To record them again, run this file's tests with RECORD=1, and explain each difference in the commit.
"""

import json
import os
import random
from pathlib import Path

import pytest

import slmgate
from slmgate.errors import UsageError

RECORDED = Path(__file__).with_name("decisions.json")
GUARDS = {"max_unproven_drop": 0.1, "block_any_slice": 0.25, "max_drift": 0.05}
GERMAN = {"critical": ["lang:de"]}
LABELS = {"scorers": [{"type": "label"}]}
RECALL = {"metrics": ["recall.*"]}


def project_of(n=400, german=100, lost=0, gained=0, kind="text", task=None, gate=None, ending=None, **call):
    """The first `german` examples are German. The candidate loses the first `lost`, and gains the last `gained`."""
    return locals()


PROJECTS = {
    "equal, 20": project_of(20, 5),
    "equal, 50": project_of(50, 10),
    "equal, 400": project_of(),
    "equal with churn": project_of(lost=12, gained=12, german=400),
    "better": project_of(gained=60),
    "5 of 5 lost": project_of(5, 0, lost=5),
    "3 of 50 lost": project_of(50, 0, lost=3),
    "12 lost and 4 gained of 50": project_of(50, 0, lost=12, gained=4),
    "7 lost and 3 gained of 100": project_of(100, 0, lost=7, gained=3),
    "1.5 points of 2000": project_of(2000, 2000, lost=30),
    "10 points": project_of(german=400, lost=40),
    "a slice lost whole": project_of(1000, 60, lost=60, gained=60),
    "a slice lost whole, guarded": project_of(1000, 60, lost=60, gained=60, gate=GUARDS),
    "a slice 15 points down": project_of(1000, lost=15, gained=15),
    "a tiny slice lost whole": project_of(1000, 6, lost=6, gained=6),
    "a critical slice 15 points down": project_of(1000, lost=15, gained=15, gate=GERMAN),
    "a critical slice by flag": project_of(1000, lost=15, gained=15, critical=["lang:de"]),
    "a critical slice, barely shown": project_of(1000, lost=4, gained=4, gate={"critical": ["lang:*"]}),
    "a small critical slice": project_of(400, 20, gate=GERMAN),
    "a small critical slice collapses": project_of(400, 20, lost=12, gained=12, gate=GERMAN),
    "a tolerant slice": project_of(1000, lost=15, gained=15, gate=GERMAN | {"slices": {"lang:de": {"max_drop": 0.2}}}),
    "strict, thin": project_of(100, 0, gate={"strict": True}),
    "strict, proved": project_of(gate={"strict": True}),
    "guards, thin": project_of(20, 5, gate=GUARDS),
    "bootstrap": project_of(german=400, lost=20, gained=5, gate={"method": "bootstrap"}),
    "a limit": project_of(limit=100),
    "early block": project_of(2000, 2000, lost=800, early_stop=True),
    "early pass": project_of(3000, 1500, gained=150, early_pass=True),
    "missing outputs": project_of(ending=("new", "missing", 10)),
    "the baseline overflows a little": project_of(ending=("old", "context_overflow", 20)),
    "the baseline overflows mostly": project_of(ending=("old", "context_overflow", 300)),
    "the baseline is cut, and the candidate worse": project_of(lost=80, german=0, ending=("old", "length", 180)),
    "the candidate is cut": project_of(german=0, ending=("new", "length", 40)),
    "labels, equal": project_of(kind="label", task=LABELS),
    "a class is lost": project_of(2000, kind="label", task=LABELS, lost=30, gained=30),
    "a gated class is lost": project_of(2000, kind="label", task=LABELS, lost=30, gained=30, gate=RECALL),
    "fields, equal": project_of(kind="json"),
    "invalid JSON": project_of(kind="json", german=0, lost=24),
    "both sides write invalid JSON": project_of(kind="json", ending=("both", "stop", 40)),
    "a floor that holds": project_of(kind="json", ending=("both", "stop", 40), gate={"floors": {"json_valid": 0.8}}),
    "a floor on the score": project_of(ending=("both", "stop", 80), gate={"floors": {"score": 0.9}}),
    "both sides score nothing": project_of(ending=("both", "stop", 400)),
    "shadow, equal": project_of(1000, shadow=True),
    "shadow, better": project_of(2000, gained=100, shadow=True),
    "shadow, worse": project_of(1000, 1000, lost=200, shadow=True),
    "shadow, a short log": project_of(60, 10, shadow=True),
    "shadow, a slice lost whole": project_of(4000, 60, lost=60, gained=400, shadow=True),
}  # fmt: skip


def write(jsonl, configure, n, german, lost, gained, kind, task, gate, ending, call):
    def gold(i):
        label = "fraud" if i < 30 else ("card", "refund")[i % 2]
        return {"text": f"a{i}", "label": label, "json": {"total": i}}[kind]

    def output(side, i):
        wrong = i < lost if side == "new" else i >= n - gained
        row = {"id": f"e{i}", "output": json.dumps(gold(i)) if kind == "json" else gold(i)}
        if ending and ending[0] in (side, "both") and i >= n - ending[2]:
            return None if ending[1] == "missing" else row | {"output": f"no {i % 7}", "finish_reason": ending[1]}
        return row | {"output": "other"} if wrong else row

    order = random.Random(0).sample(range(n), n)
    rows = [{"id": f"e{i}", "input": f"q{i}", "slices": ["lang:de" if i < german else "lang:en"]} for i in order]
    jsonl("log.jsonl", rows)
    jsonl("data.jsonl", [row | {"expected": gold(i)} for row, i in zip(rows, order, strict=True)])
    for side in ("old", "new"):
        jsonl(
            f"{side}.jsonl", filter(None, ({**row, "side": side} if (row := output(side, i)) else None for i in order))
        )
    configure(tasks={"t": {"data": "data.jsonl", **(task or {})}}, gate={"baseline": "old.jsonl", **(gate or {})})


def is_promoted():
    try:
        return bool(slmgate.promote("new.jsonl"))
    except UsageError:
        return False


@pytest.mark.parametrize("name", PROJECTS)
@pytest.mark.slow
def test_the_decision_is_the_recorded_one(name, jsonl, configure):
    write(jsonl, configure, **PROJECTS[name])
    call = dict(PROJECTS[name]["call"])
    if call.pop("shadow", False):
        decision = slmgate.shadow("new.jsonl", traffic="log.jsonl", labels="data.jsonl")
    else:
        decision = slmgate.gate("new.jsonl", **call)
    overall = decision.rows[0]
    found = {
        "decision": decision.decision,
        "reasons": sorted({f"{r.level} {r.rule} {r.metric} {r.slice}" for r in decision.reasons if r.level != "note"}),
        "overall": f"-{overall.worse} +{overall.better} of {overall.n}: {overall.lo:.4f} to {overall.hi:.4f}",
        "promoted": is_promoted(),
    }
    recorded = json.loads(RECORDED.read_text(encoding="utf-8")) if RECORDED.exists() else {}
    if os.environ.get("RECORD"):
        recorded[name] = found
        RECORDED.write_text(json.dumps(recorded, indent=1) + "\n", encoding="utf-8")
    assert found == recorded[name]
