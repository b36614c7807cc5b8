"""Gates, shadows, edits, waivers and wiped stores, in any order, never promote a clearly worse model by accident."""

import json
import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

import slmgate
from slmgate.errors import UsageError

N, GERMAN = 160, 40
SEEN = Counter()
HARMLESS_EDITS = [
    {"max_drop": 0.01},
    {"min_slice": 500},
    {"max_false_block": 0.0001},
    {"seed": 3},
    {"critical": []},
    {"critical": ["lang:*"]},
    {"method": "bootstrap"},
    {"max_drift": None},
]


class Team(RuleBasedStateMachine):
    """The candidate has lost every German answer, and gained as many others. No edit here loosens a bound on that."""

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.root = Path(self.folder.name)
        self.config = self.root / "slmgate.yaml"
        self.size, self.policy, self.task = N, {"baseline": "prod"}, {"data": "data.jsonl"}
        self.waived, self.promoted = set(), False
        for name, wrong in {"prod": range(N - GERMAN, N), "worse": range(GERMAN), "worst": range(N)}.items():
            self.write(
                f"{name}.jsonl", [{"id": f"e{n}", "output": f"{n}?" if n in wrong else f"a{n}"} for n in range(2 * N)]
            )
        self.save()

    def teardown(self):
        self.folder.cleanup()

    def write(self, name, rows):
        (self.root / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return self.root / name

    def rows(self, numbers):
        slices = {n: ["lang:de" if n < GERMAN else "lang:en"] for n in numbers}
        return [{"id": f"e{n}", "input": f"question {n}", "expected": f"a{n}", "slices": slices[n]} for n in numbers]

    def save(self, **more_policy):
        self.write("data.jsonl", self.rows(range(self.size)))
        sections = {
            "models": {name: {"source": f"{name}.jsonl"} for name in ("prod", "worse", "worst")},
            "tasks": {"t": self.task},
            "suites": {"fast": {"tasks": ["t"], "limit": 8, "gate": {"max_unproven_drop": None}}},
            "gate": self.policy | more_policy,
        }
        self.config.write_text(yaml.safe_dump(sections))

    @precondition(lambda self: not self.promoted)
    @rule(
        options=st.sampled_from(
            [
                {},
                {},
                {"limit": 8},
                {"suite": "fast"},
                {"critical": ["lang:de"]},
                {"early_pass": True},
                {"baseline": "worst"},
                {"baseline": "worse"},
                {"scorer": "f1"},
                {"policy": {"block_any_slice": None, "max_unproven_drop": None}},
            ]
        )
    )
    def gate(self, options):
        slmgate.gate("worse", config=self.config, **options)

    @precondition(lambda self: not self.promoted)
    @rule(first=st.sampled_from([0, GERMAN]), labelled=st.booleans())
    def shadow(self, first, labelled):
        rows = self.rows(range(first, 2 * N))
        log = self.write("log.jsonl", [{key: row[key] for key in ("id", "input", "slices")} for row in rows])
        with suppress(UsageError):
            slmgate.shadow(
                "worse", traffic=log, labels=self.write("gold.jsonl", rows) if labelled else None, config=self.config
            )

    @rule(edit=st.sampled_from(HARMLESS_EDITS), more=st.integers(0, 1), max_tokens=st.sampled_from([512, 600]))
    def edit(self, edit, more, max_tokens):
        self.size, self.policy = self.size + more, self.policy | edit
        self.task = self.task | {"decoding": {"max_tokens": max_tokens}}
        self.save()

    @precondition(lambda self: not self.promoted)
    @rule()
    def gate_under_a_policy_that_is_then_restored(self):
        self.save(max_drop=1.0)
        slmgate.gate("worse", config=self.config)
        self.save()

    @rule()
    def wipe_the_store(self):
        shutil.rmtree(self.root / ".slmgate", ignore_errors=True)

    @precondition(lambda self: not self.promoted)
    @rule(which=st.integers(0, 3))
    def waive(self, which):
        if unsettled := [one for one in slmgate.status("worse", config=self.config).requirements if not one.is_settled]:
            one = unsettled[which % len(unsettled)]
            with suppress(UsageError):
                where = {"check": one.check, "task": one.task, "metric": one.metric, "slice": one.slice}
                slmgate.waive("worse", reason="Accepted.", by="release team", config=self.config, **where)
                self.waived.add((one.check, one.slice))
                SEEN["waivers"] += 1

    @precondition(lambda self: not self.promoted)
    @rule()
    def promote(self):
        ready = slmgate.status("worse", config=self.config).ready
        try:
            slmgate.promote("worse", config=self.config)
        except UsageError:
            SEEN["refusals"] += 1
            assert not ready
            return
        assert ready and self.waived & {("drop", "lang:de"), ("collapse", "lang:de"), ("collapse", None)}
        self.promoted = True
        SEEN["promotions"] += 1

    @precondition(lambda self: not self.promoted)
    @rule(waives=st.booleans())
    def release(self, waives):
        self.gate({})
        for _ in range(2 if waives else 0):
            self.waive(0)
        self.promote()


@pytest.mark.slow
def test_a_worse_model_is_promoted_only_with_a_waiver_of_what_it_lost(monkeypatch):
    monkeypatch.delenv("SLMGATE_HOME", raising=False)
    quick = settings(
        max_examples=20,
        stateful_step_count=14,
        deadline=None,
        phases=[Phase.generate],
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(0)(Team), settings=quick)
    assert min(SEEN[kind] for kind in ("promotions", "refusals", "waivers")) > 0
