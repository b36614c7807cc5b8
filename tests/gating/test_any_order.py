"""Edits, gates, waivers and promotions in any order never promote what was not gated against the current baseline."""

import json
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import yaml
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

import slmgate
from slmgate.errors import UsageError

N = 40
STRICT, LOOSE = 0.02, 0.9
NAMES = ("a", "b", "c")
MODELS = st.sampled_from(NAMES)
SEEN = Counter()


class Team(RuleBasedStateMachine):
    """Keeps its own account of each model, as (wrong answers, edition of the file, prompt), and of every gate."""

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.root = Path(self.folder.name)
        self.config = self.root / "slmgate.yaml"
        self.models = {"a": (2, 0, "Answer."), "b": (0, 1, "Answer."), "c": (12, 2, "Answer.")}
        self.editions, self.promoted = len(NAMES), None
        self.gates, self.waived, self.max_drop = [], set(), STRICT
        self.write("data.jsonl", [{"id": f"e{n}", "input": f"question {n}", "expected": "yes"} for n in range(N)])
        self.save()

    def teardown(self):
        self.folder.cleanup()

    def write(self, name, rows):
        (self.root / name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    def save(self):
        models = {}
        for name, (wrong, edition, prompt) in self.models.items():
            models[name] = {"source": f"{edition}.jsonl", "tasks": {"t": {"system": prompt}}}
            rows = [{"id": f"e{n}", "output": "no" if n < wrong else "yes", "edition": edition} for n in range(N)]
            self.write(models[name]["source"], rows)
        policy = {"baseline": "a", "min_slice": 9, "max_drop": self.max_drop}
        sections = {"models": models, "tasks": {"t": {"data": "data.jsonl"}}, "gate": policy}
        self.config.write_text(yaml.safe_dump(sections))

    @property
    def baseline(self):
        return self.promoted or self.models["a"]

    @rule(name=MODELS, wrong=st.sampled_from([0, 2, 12, 24]))
    def retrain(self, name, wrong):
        self.editions += 1
        self.models[name] = (wrong, self.editions, self.models[name][2])
        self.save()

    @rule(name=MODELS, prompt=st.sampled_from(["Answer.", "Answer briefly."]))
    def edit_prompt(self, name, prompt):
        self.models[name] = (*self.models[name][:2], prompt)
        self.save()

    @rule(name=MODELS, baseline=st.none() | MODELS, limit=st.sampled_from([None, None, 4]))
    def gate(self, name, baseline, limit):
        decision = slmgate.gate(name, baseline, limit=limit, config=self.config)
        against = self.models[baseline] if baseline else self.baseline
        self.gates.append((self.models[name], against, limit, decision))

    @rule(name=MODELS)
    def gate_under_a_policy_that_is_then_restored(self, name):
        self.max_drop = LOOSE
        self.save()
        slmgate.gate(name, config=self.config)
        self.max_drop = STRICT
        self.save()

    @rule(name=MODELS)
    def waive(self, name):
        with suppress(UsageError):
            slmgate.waive(name, slice="overall", reason="Accepted.", by="release team", config=self.config)
            self.waived.add((self.models[name], self.baseline))
            SEEN["waivers"] += 1

    @rule(name=MODELS)
    def promote(self, name):
        model, baseline = self.models[name], self.baseline
        whole = [
            made for *sides, limit, made in self.gates if sides == [model, baseline] and (not limit or made.proven)
        ]
        try:
            slmgate.promote(name, config=self.config)
        except UsageError:
            assert not whole or any(made.decision == "block" for made in whole), "a sound promotion was refused"
            SEEN["refusals"] += 1
            return
        if model != self.promoted:
            assert whole
            assert model[0] - baseline[0] < 10 or (model, baseline) in self.waived
            SEEN["promotions"] += 1
        self.promoted = model

    @rule(name=MODELS, waives=st.booleans())
    def release(self, name, waives):
        self.gate(name, None, None)
        if waives:
            self.waive(name)
        self.promote(name)


def test_only_what_was_gated_against_the_current_baseline_is_promoted(monkeypatch):
    monkeypatch.delenv("SLMGATE_HOME", raising=False)
    quick = settings(
        max_examples=12, stateful_step_count=25, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    run_state_machine_as_test(seed(0)(Team), settings=quick)
    assert min(SEEN[kind] for kind in ("promotions", "refusals", "waivers")) > 0
