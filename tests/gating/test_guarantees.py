"""What a decision guarantees, on cases that are plainly worse and must not exit 0."""

import re

import pytest
from msgspec.structs import replace
from support.decisions import decision_of, run_of
from support.scores import decide, decided, flips, row_of, rules, runs_of

import slmgate
from slmgate.config.policy import Policy
from slmgate.gating.comparison import Comparison
from slmgate.records import Example, Generation, Outcome


def suite(*tasks):
    pairs = [
        Comparison(*(replace(run, task=f"t{number}") for run in runs_of(rows)), Policy())
        for number, rows in enumerate(tasks)
    ]
    return decide(pairs)


class TestPooling:
    def test_tasks_that_each_block_alone_block_together(self):
        assert decided(flips(100, 12, 3)).decision == "block"
        decision = suite(*[flips(100, 12, 3)] * 12)
        assert rules(decision, "block") == {"pooled-regression"}
        assert (decision.pooled.n, decision.pooled.delta) == (1200, -0.09)

    def test_a_large_unchanged_task_does_not_dilute_them(self):
        assert suite(*[flips(100, 12, 3)] * 12, flips(10_000)).decision == "block"

    def test_one_task_that_blocks_is_one_finding(self):
        assert [r.task for r in suite(flips(200, 60), flips(200), flips(200)).reasons if r.level == "block"] == ["t0"]


def test_declaring_slices_or_metrics_does_not_weaken_the_overall_row():
    rows = [(old, new, [f"s{place % 30}"]) for place, (old, new, _) in enumerate(flips(300, 29, 12))]
    assert decided(rows).decision == decided(rows, critical=("*",)).decision == "block"
    rows = [({"score": old, "f1": 1}, {"score": new, "f1": 1}, slices) for old, new, slices in rows]
    assert decided(rows, critical=("*",), metrics=("f1",)).decision == "block"


def test_one_of_six_critical_slices_blocks_at_a_p_of_one_percent():
    rows = flips(160, 8, 1, ["s0"]) + [row for number in range(1, 6) for row in flips(160, 1, 2, [f"s{number}"])]
    decision = decided(rows, critical=("*",))
    assert (round(row_of(decision, "s0").p, 4), decision.decision) == (0.0098, "block")


@pytest.mark.parametrize(("n", "worse", "better"), [(6, 6, 0), (20, 6, 0), (49, 14, 4)])
def test_a_small_overall_row_blocks_on_a_sign_test(n, worse, better):
    assert rules(decided(flips(n, worse, better)), "block") == {"collapse"}


def test_too_few_clusters_do_not_excuse_a_plain_fall():
    examples = [Example(f"e{place}", extra={"doc": place % 3}) for place in range(600)]
    assert rules(decided(flips(600, 600), examples, cluster="doc"), "inconclusive") == {"few-clusters"}


class TestCopies:
    EXAMPLES = [Example(f"e{place}", f"question {place // 30}", "yes") for place in range(300)]

    def test_they_prove_nothing(self):
        decision = decided(flips(300), self.EXAMPLES, strict=True)
        assert (decision.decision, decision.proven) == ("inconclusive", False)
        assert "300 examples are 10 distinct questions" in next(
            r.message for r in decision.reasons if r.rule == "copies"
        )

    def test_one_lost_question_is_no_block(self):
        assert decided(flips(300, 30), self.EXAMPLES).decision == "inconclusive"


@pytest.mark.parametrize(
    ("old", "new", "strict"), [(400, 0, False), (380, 380, True), (380, 380, False), (100, 100, True)]
)
def test_prompts_that_overflowed_were_not_evaluated(old, new, strict):
    def side(name, overflowed):
        endings = ["context_overflow"] * overflowed + ["stop"] * (400 - overflowed)
        outcomes = [
            Outcome(Example(f"e{place}"), [Generation("yes", ending)], {"score": float(ending == "stop")})
            for place, ending in enumerate(endings)
        ]
        return run_of(name, outcomes)

    assert "overflow" in rules(decision_of(side("old", old), side("new", new), strict=strict), "inconclusive")


def test_the_empty_replies_of_a_verified_vllm_server_are_no_evidence():
    def side(name, text):
        run = run_of(name, [Outcome(Example(f"e{place}"), [Generation(text)], {"score": 1.0}) for place in range(60)])
        return replace(run, manifest=replace(run.manifest, model=replace(run.manifest.model, backend="vllm-server")))

    assert "no-signal" in rules(decision_of(side("old", "yes"), side("new", "")), "inconclusive")


def test_a_decision_says_what_it_proved():
    thin, ample = decided(flips(100, 7, 2)), decided(flips(2000, 10, 10))
    assert (thin.decision, thin.proven, round(thin.open_drop, 2)) == ("inconclusive", False, 0.12)
    assert (ample.decision, ample.proven) == ("pass", True)


def test_max_unproven_drop_asks_for_enough_examples():
    assert rules(decided(flips(100, 7, 2), max_unproven_drop=0.1), "inconclusive") == {"unproven"}
    assert decided(flips(100, 2, 2), max_unproven_drop=0.1).decision == "pass"


@pytest.mark.parametrize(("worse", "ruling"), [(17, "block"), (8, "warn")])
def test_block_any_slice_guards_slices_that_nobody_declared(worse, ruling):
    rows = flips(40, worse, 0, ["lang:da"]) + [row for number in range(9) for row in flips(100, 2, 5, [f"s{number}"])]
    assert (decided(rows, block_any_slice=None).decision, decided(rows).decision) == ("warn", ruling)


def test_init_turns_the_guards_on(project):
    from slmgate.config.loading import load_config

    slmgate.init()
    policy = load_config().gate
    assert (policy.max_unproven_drop, policy.block_any_slice, policy.max_drift) == (0.10, 0.25, 0.05)


@pytest.mark.parametrize(
    ("worse", "better", "outcome"), [(14, 10, "rule out"), (30, 18, "confirm"), (20, 20, "rule out")]
)
def test_the_advice_on_labels_holds_when_it_is_followed(worse, better, outcome):
    advice = re.search(
        r"about ([\d,]+) more labels would (rule out|confirm)", decided(flips(500, worse, better)).reasons[0].message
    )
    n = 500 + int(advice[1].replace(",", ""))
    followed = decided(flips(n, round(worse * n / 500), round(better * n / 500)))
    assert advice[2] == outcome
    assert followed.proven if outcome == "rule out" else followed.decision == "block"


def test_two_adapters_on_one_base_have_different_weights():
    def side(adapter):
        run = run_of("base", [Outcome(Example("e"), scores={"score": 1.0})])
        return replace(run, manifest=replace(run.manifest, model=replace(run.manifest.model, adapter_sha256=adapter)))

    decision = decision_of(side("ab"), side("cd"))
    assert decision.baseline.weights_sha256 != decision.candidate.weights_sha256
