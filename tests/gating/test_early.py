import pytest

import slmgate
from slmgate.report.terminal import render_text
from slmgate.runs import memory

N = 300


@pytest.fixture
def gate(project):
    """Gates a function that is wrong where `wrong` says against one that is always right, and counts their calls."""

    def run(wrong=lambda n: False, example=lambda n: {}, policy=None, **options):
        asked = {"old": set(), "new": set()}

        def model(name, is_wrong):
            def answer(messages):
                asked[name].add(n := int(messages[-1]["content"].split()[1]))
                return "no" if is_wrong(n) else "yes"

            return answer

        rows = [{"id": f"e{n}", "input": f"question {n}", "expected": "yes"} | example(n) for n in range(N)]
        decision = slmgate.gate(
            model("new", wrong),
            model("old", lambda n: False),
            data=rows,
            policy={"max_drop": 0.05} | (policy or {}),
            **options,
        )
        return decision, asked["old"], asked["new"]

    return run


def rules(decision):
    return {reason.rule for reason in decision.reasons}


def test_a_block_costs_a_part_of_each_side_if_both_fit_in_memory(gate, monkeypatch):
    decision, old, new = gate(lambda n: n % 3 == 0, early_stop=True)
    assert (decision.decision, decision.stopped) == ("block", "early") and old == new and len(new) < N / 2
    monkeypatch.setattr(memory, "fit_together", lambda models: False)
    decision, old, same = gate(lambda n: n % 3 == 0, early_stop=True)
    assert (decision.decision, len(old), same) == ("block", N, new)


def test_a_stopped_gate_claims_only_what_the_sequential_test_proved(gate):
    blocked, passed = gate(lambda n: n % 3 == 0, early_stop=True)[0], gate(early_pass=True)[0]
    assert "A sequential test showed" in render_text(blocked) and "drop is between" not in render_text(blocked)
    assert (
        "A sequential test ruled out" in render_text(passed)
        and "of more than" not in render_text(passed).split("\n")[0]
    )


def test_an_equal_model_passes_early_only_when_asked(gate):
    decision, old, new = gate(early_pass=True)
    assert (decision.decision, decision.proven, decision.stopped) == ("pass", True, None)
    assert "early-pass" in rules(decision) and old == new and 72 < len(new) < 150
    assert len(gate(early_stop=True)[2]) == N


def test_a_pass_waits_for_every_critical_slice(gate):
    decision, _, new = gate(example=lambda n: {"slices": ["vip"] * (n % 10 == 0)}, critical=["vip"], early_pass=True)
    assert "early-pass" not in rules(decision) and len(new) == N


def test_a_pass_waits_for_the_floors(gate):
    assert len(gate(policy={"floors": {"score": 0.999}}, early_pass=True)[2]) == N


@pytest.mark.parametrize(("name", "policy"), [("incident", {}), ("rare", {"block_any_slice": 0.25})])
def test_examples_that_can_block_by_themselves_are_never_left_out(gate, name, policy):
    unvisited = sorted(set(range(N)) - gate(early_pass=True)[2])[:10]
    decision, *_ = gate(
        unvisited.__contains__, lambda n: {"slices": [name] * (n in unvisited)}, policy=policy, early_pass=True
    )
    assert decision.decision == "block"


def test_copies_are_one_bet(gate):
    def copies(n):
        return {"input": f"question {n % 60}"}

    decision, *_ = gate(example=copies, early_pass=True)
    assert "early-pass" not in rules(decision)
    assert gate(lambda n: n == 7, copies, early_stop=True)[0].stopped is None
    assert gate(lambda n: n % 2, copies, early_stop=True)[0].stopped == "early"
