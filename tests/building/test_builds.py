"""Real builds of the small model against each other."""

import pytest
from support.browser import chromium

import slmgate

pytestmark = pytest.mark.weights

BRIEFLY = {"timed_requests": 1, "noise_examples": 0, "context_examples": 0, "sustained_seconds": 0}


@pytest.fixture
def numbers(jsonl, configure):
    jsonl(
        "n.jsonl",
        [{"input": f"Repeat this number: {n}", "check": {"type": "word", "value": str(n)}} for n in (17, 42, 88)],
    )
    task = {"data": "n.jsonl", "decoding": {"max_tokens": 16}}
    gate = {"max_unproven_drop": None}  # Three examples rule out no drop.
    return lambda **budgets: configure(tasks={"numbers": task}, device=BRIEFLY | {"budgets": budgets}, gate=gate)


def test_divergence_is_nil_for_the_same_weights_and_grows_with_coarser_ones(numbers, gguf, small_model):
    numbers(max_kl=0.05)
    converted, coarse = slmgate.device(gguf("F16"), small_model), slmgate.device(gguf("Q2_K"), gguf("F16"))
    assert converted.divergence[0].kl_mean < 0.001 < 0.05 < coarse.divergence[0].kl_mean
    assert converted.divergence[0].top_token_agreement > 0.95
    blocks = [[r.rule for r in decision.reasons if r.level == "block"] for decision in (converted, coarse)]
    assert blocks == [[], ["agreement"]]


def test_a_sweep_names_the_smallest_that_passes_even_if_a_larger_one_fails(cli, numbers, gguf, project):
    numbers(max_file_mb=120)
    ladder = ("-q", "Q4_0", "-q", "Q8_0", "-q", "Q4_0:embedding=Q4_0")
    found = cli("sweep", gguf("F16"), *ladder, "--json", "--html", "s.html").json
    rungs = [(rung["quantization"], rung["passes"]) for rung in found["rungs"]]
    assert rungs == [("Q8_0", False), ("Q4_0", True), ("Q4_0:embedding=Q4_0", True)]
    assert (found["smallest"], found["proven"]) == ("Q4_0:embedding=Q4_0", False)
    with chromium() as browser:
        page = browser.new_page()
        page.goto((project / "s.html").as_uri())
        assert page.locator("#builds tbody tr").count() == 1 + len(rungs)
    numbers(max_file_mb=1)
    assert "No build passes." in cli("sweep", gguf("F16"), "-q", "Q4_0", status=1).stdout


def test_a_misspelt_build_is_refused_before_any_is_made(cli, numbers, gguf, project):
    numbers()
    assert "output=TYPE" in cli("sweep", gguf("F16"), "-q", "Q4_0", "-q", "Q4_0:outptu=Q8_0", status=2).stderr
    assert not (project / "sweep").exists()
