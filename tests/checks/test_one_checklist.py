"""Every command brings its evidence to the same checklist."""

import json
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from support.scores import flips, runs_of

import slmgate
from slmgate.checks.registry import all_checks, manual_page
from slmgate.config.policy import Policy
from slmgate.config.spec import Config
from slmgate.gating.budget import SHARES
from slmgate.gating.check import Check, Rule
from slmgate.gating.comparison import Comparison
from slmgate.gating.decide import Checklist
from slmgate.gating.evidence import Evidence
from slmgate.gating.findings import failed
from slmgate.gating.scope import Release, scope_seen

N, GERMAN = 360, 60
POLICIES = [{}, {"critical": ["lang:de"]}, {"strict": True, "max_drop": 0.05}, {"floors": {"json_valid": 0.9}}]


def states(requirements):
    return {one.key: one.state for one in requirements if one.tested}


@pytest.mark.slow
@seed(0)
@settings(max_examples=14, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    lost=st.sampled_from([0, 0, 2, 9, GERMAN, 150]),
    gained=st.sampled_from([0, 60]),
    invalid=st.sampled_from([0, 0, 60]),
    overflowed=st.sampled_from([0, 0, 200]),
    policy=st.sampled_from(POLICIES),
)
def test_the_same_outputs_get_the_same_states(
    project, jsonl, configure, cli, lost, gained, invalid, overflowed, policy
):
    def output(n, wrong, broken=False, ending="stop"):
        return {
            "id": f"e{n}",
            "output": "{" if broken else json.dumps({"n": -1 if wrong else n}),
            "finish_reason": ending,
        }

    def anew():
        for folder in (".slmgate", "slmgate-ledger"):
            shutil.rmtree(project / folder, ignore_errors=True)

    for path in project.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    log = [{"id": f"e{n}", "input": f"q{n}", "slices": ["lang:de" if n < GERMAN else "lang:en"]} for n in range(N)]
    jsonl("log.jsonl", log)
    jsonl("data.jsonl", [row | {"expected": {"n": n}} for n, row in enumerate(log)])
    jsonl(
        "old.jsonl",
        [output(n, n >= N - gained, False, "context_overflow" if n >= N - overflowed else "stop") for n in range(N)],
    )
    jsonl("new.jsonl", [output(n, n < lost, 200 <= n < 200 + invalid) | {"side": "new"} for n in range(N)])
    jsonl("train.jsonl", [{"text": "nothing that the test asks"}])
    models = {"old": {"source": "old.jsonl"}, "new": {"source": "new.jsonl", "training_data": ["train.jsonl"]}}
    configure(
        models=models,
        tasks={"t": {"data": "data.jsonl"}},
        gate={"baseline": "old", **policy},
        device={"budgets": {"min_agreement": 0}},
    )

    gate = slmgate.gate("new")
    named = {one.key for one in slmgate.status("new").requirements if not one.discovered}
    old, new = gate.baseline.runs[0], gate.candidate.runs[0]
    fixed = {"compare": slmgate.compare(old, new).requirements, "trace": slmgate.trace("old", "new").requirements}
    anew()
    fixed["device"] = slmgate.device("new", "old").requirements
    anew()
    fixed["project"] = slmgate.Project(policy=policy).gate("new", "old").requirements
    anew()
    shadow = slmgate.shadow("new", traffic="log.jsonl", labels="data.jsonl").requirements
    anew()
    early = slmgate.gate("new", early_pass=True).requirements

    expected = states(gate.requirements)
    for command, found in fixed.items():
        shared = expected.keys() & states(found).keys()
        assert shared >= {key for key in expected if key[1] != "contamination"}, command
        assert {key: states(found)[key] for key in shared} == {key: expected[key] for key in shared}, command
    for found in (gate.requirements, *fixed.values(), shadow, early):
        assert {one.key for one in found} >= named
    # A sequential test needs more evidence than one of a fixed size, so it may stay open where that decides.
    for found in (shadow, early):
        assert all({state, expected.get(key)} != {"met", "failed"} for key, state in states(found).items())
        assert gate.passed or not all(state == "met" for state in states(found).values())


def test_a_new_check_needs_only_its_class():
    class Brief(Check):
        name, met_when, rules = "brief", "No output is long.", {"long-output": Rule("Fails: one is.", "Shorten it.")}

        @classmethod
        def requirements(cls, release):
            return [cls.requirement(scope.task, metric) for scope in release.tasks for metric in ("words", "lines")]

        def assess(self, requirement):
            return [failed("long-output", "it wrote too much.")] if requirement.metric == "words" else []

    comparison = Comparison(*runs_of(flips(200)), Policy())
    release = Release(Config(), [scope_seen(comparison)])
    decision = Checklist([*all_checks(), Brief], release).decide(Evidence([comparison]))
    own = [(one.metric, one.state, one.tested) for one in decision.requirements if one.check == "brief"]
    assert own == [("words", "failed", True), ("lines", "open", False)]
    assert (decision.decision, decision.reasons[0].advice) == ("block", "Shorten it.")


def test_the_guards_share_the_error_budget():
    assert sum(SHARES.values()) == pytest.approx(1)


def test_no_two_checks_share_a_rule():
    rules = [rule for check in all_checks() for rule in check.rules]
    assert len(rules) == len(set(rules))


def test_every_rule_in_the_source_is_declared():
    source = "".join(path.read_text(encoding="utf-8") for path in Path(slmgate.__file__).parent.rglob("*.py"))
    used = set(re.findall(r'(?:\brule=|\b(?:failed|unsettled|warning|note)\(\s*)"([a-z-]+)"', source))
    assert len(used) > 30 and used <= {rule for check in all_checks() for rule in check.rules}


def test_the_manuals_page_of_checks_is_current():
    assert (Path(__file__).parents[2] / "docs/checks.md").read_text(encoding="utf-8") == manual_page() + "\n"
