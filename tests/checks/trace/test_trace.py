"""`trace`: faults that a scripted runner injects, and chains of real builds of a tiny model."""

import json
import re
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml
from support.asking import ask
from support.browser import chromium
from support.tiny_models import plain_texts, saved, tiny_model

import slmgate
from slmgate.checks.trace.chain import earlier_stages
from slmgate.errors import UsageError
from slmgate.runs.workspace import Workspace

RUNNER = Path(__file__).parents[2] / "support/stage_runner.py"


@pytest.fixture
def chain(project, jsonl, configure):
    """Configures a stage for each keyword. A stage keeps the faults of those before it, as a real one would."""
    jsonl("data.jsonl", [{"input": f"q {n} {'x' * n}", "expected": f"a {n}"} for n in range(60)])

    def write(gate=None, device=None, **stages):
        models, faults = {}, {}
        for number, (name, own) in enumerate(stages.items()):
            (project / f"{number}.json").write_text(json.dumps(faults := faults | own))
            command = shlex.join([sys.executable, "-S", str(RUNNER), f"{number}.json"])
            models[name] = {"backend": "command", "source": command}
        tasks = {"t": {"data": "data.jsonl", "scorers": [{"type": "exact"}]}}
        configure(models=models, tasks=tasks, gate=gate or {}, device=device or {})
        return list(stages)

    return write


def statuses(found):
    return [stage.status for stage in found.stages]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"template": "{}"}, "template"),
        ({"template": "### The user asks the following: {}"}, "template"),
        ({"bos": 0}, "missing-bos"),
        ({"bos": 2}, "double-bos"),
        ({"shift": 1}, "tokenizer"),
        ({"stops": [3]}, "stop-token"),
        ({"stops": None, "ending": " and so on"}, "stop-token"),
        ({"context": 30}, "cut-prompts"),
        ({"bits": 4, "wrong": 20}, "quantization"),
        ({"weights": "w", "wrong": 20}, "runtime"),
        ({"weights": "other", "wrong": 20}, "weights"),
    ],
)
def test_the_stage_of_a_fault_is_named_with_its_cause(chain, fault, cause):
    found = slmgate.trace(*chain(first={"weights": "w", "stops": [2]}, faulty=fault, after={}))
    assert (found.first_bad, statuses(found).count("harm")) == ("faulty", 1)
    assert [one.kind for one in found.stages[1].causes] == [cause]


def test_a_sound_chain_has_no_find_and_a_second_trace_asks_nothing(chain, project):
    stages = chain(a={}, b={"bits": 8}, c={"bits": 4, "wrong": 1})
    found = slmgate.trace(*stages)
    assert (found.outcome, found.first_bad, found.passed) == ("sound", None, True)
    assert (found.stages[2].agreement.rate, found.stages[2].noise_floor.rate) == (59 / 60, 1)
    assert "a drop of more than 10.0 points is ruled out" in found.summary
    (project / "asked.log").unlink()
    assert slmgate.trace(*stages) == found
    assert not (project / "asked.log").exists()


def test_small_steps_that_add_up_are_told_apart_from_one_bad_step(chain, cli):
    found = cli("trace", *chain(a={}, b={"wrong": 3}, c={"wrong": 6}, d={"wrong": 9}), "--json", status=1).json
    assert (found["outcome"], found["first_bad"]) == ("cumulative", None)
    assert found["rows"][0]["delta"] == pytest.approx(-9 / 60)


def test_what_the_first_stage_has_wrong_is_not_blamed_on_the_next(chain):
    found = slmgate.trace(*chain(gate={"floors": {"score": 0.9}}, a={"wrong": 20, "bos": 2}, b={}))
    assert found.first_bad is None
    assert "2 BOS tokens" in found.notes[0] and "Already in a" in found.notes[1]


def test_other_outputs_with_the_same_score_are_harm_only_under_a_budget(chain):
    stages = {"a": {"wrong": 60}, "b": {"ending": "", "wrong": 30}}
    assert statuses(slmgate.trace(*chain(**stages))) == ["start", "changed"]
    assert slmgate.trace(*chain(device={"budgets": {"min_agreement": 0.9}}, **stages)).first_bad == "b"


def test_the_terminal_and_the_page_show_the_chain(chain, cli, project):
    stages = chain(**{"first": {}, "<b>second": {"template": "<i>{}"}, "third": {"wrong": 30}})
    printed = cli("trace", *stages, "--html", "t.html", status=1).stdout
    assert "The first stage that does harm is <b>second (template)." in " ".join(printed.split())
    with chromium() as browser:
        page = browser.new_page()
        page.goto((project / "t.html").as_uri())
        assert page.locator("#stages tbody th").all_inner_texts() == stages
        assert page.locator("#stages .toned").all_text_contents()[2].startswith("harm")
        assert "<i>q 0" in page.locator("main").inner_text()


def test_a_prompt_fault_is_shown_without_quoting_a_heldout_example(chain, project):
    stages = chain(a={}, b={"template": "{}"})
    slmgate.data_add("data.jsonl", name="released", heldout=0.8)
    found = slmgate.trace(*stages, data="released", scorer="exact", split="heldout")
    with Workspace({"data": "released", "scorer": "exact"}) as opened:
        assert found.stages[1].causes[0].after == opened.tasks[0].examples[0].input


def test_only_the_task_that_broke_is_shown_and_no_baseline_is_named(chain, cli, jsonl, project):
    chain(a={}, b={"wrong": 30}, c={"context": 20})
    jsonl("large.jsonl", [{"input": f"q {n}", "expected": f"a {n}"} for n in range(29, 329)])
    config = yaml.safe_load((project / "slmgate.yaml").read_text())
    config["tasks"] = {"large": {"data": "large.jsonl"}, **config["tasks"]}
    (project / "slmgate.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    found = slmgate.trace("a", "b")
    stage = found.stages[1]
    shown = [found, stage, stage.agreement, *found.changed, *stage.rows, *stage.first_differences]
    assert {one.task for one in shown} == {"t"} and len(found.changed) == 2
    printed = cli("trace", "a", "b", "c", status=1).stdout
    assert "from 100.0% to 50.0%" in " ".join(printed.split()) and not re.search("large|baseline|candidate", printed)


def asked(project):
    return len((project / "asked.log").read_text().splitlines())


def test_a_file_is_read_only_until_there_is_a_verdict(chain, jsonl, project):
    chain(a={}, b={}, c={"wrong": 1000})
    jsonl("long.jsonl", [{"input": f"q {n}", "expected": f"a {n}"} for n in range(3000)])
    for artifact, outcome, read in [("b", "sound", 64), ("c", "harm", 64)]:
        found = slmgate.trace("a", artifact, data="long.jsonl")
        assert (found.outcome, found.rows[0].n) == (outcome, read)
    assert asked(project) < 250 and not slmgate.decisions().decisions


def test_a_drop_that_is_not_ruled_out_is_no_pass(chain, cli, jsonl):
    chain(a={}, b={"wrong": 2})
    jsonl("short.jsonl", [{"input": f"q {n}", "expected": f"a {n}"} for n in range(30)])
    found = cli("trace", "a", "b", "--data", "short.jsonl", "--json", status=3).json
    assert "a drop of 10.0 points is not ruled out" in found["summary"] and "more examples" in found["next"][0]
    assert [(one["before"], one["after"]) for one in found["changed"]] == [("a 0", "no"), ("a 1", "no")]


@pytest.mark.parametrize("gold", [{}, {"expected": "Free text, which no answer matches."}])
def test_without_telling_golds_agreement_bounds_the_drop(chain, jsonl, gold):
    chain(a={}, b={"wrong": 2}, c={"wrong": 100})
    jsonl("inputs.jsonl", [{"input": f"q {n}", **gold} for n in range(200)])
    assert slmgate.trace("a", "b", data="inputs.jsonl").outcome == "sound"
    found = slmgate.trace("a", "c", data="inputs.jsonl")
    assert (found.outcome, len(found.changed)) == ("inconclusive", 2) and "--sheet" in found.next[0]


def test_answers_that_differ_are_labelled_on_a_sheet_until_there_is_a_verdict(chain, jsonl, project):
    chain(a={}, b={"wrong": 120})
    jsonl("inputs.jsonl", [{"input": f"q {n}"} for n in range(200)])
    for _ in range(4):
        if (found := slmgate.trace("a", "b", data="inputs.jsonl", sheet="sheet.jsonl")).outcome == "inconclusive":
            rows = map(json.loads, (project / "sheet.jsonl").read_text().splitlines())
            jsonl("sheet.jsonl", [row | {"right": "B" if row["A"] == "no" else "A"} for row in rows])
    assert (found.outcome, found.first_bad, slmgate.decisions().decisions) == ("harm", "b", [])


def test_one_model_without_a_build_record_has_no_chain(chain):
    with pytest.raises(UsageError, match="Name the stages in order"):
        slmgate.trace(*chain(only={}))


@pytest.fixture
def adapter(project, jsonl, configure):
    import peft

    model = tiny_model("llama", hidden_size=64, intermediate_size=64)
    saved(model, project / "base")
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    tuned.peft_config["default"].base_model_name_or_path = str(project / "base")
    tuned.save_pretrained(project / "lora", save_embedding_layers=False)
    questions = [f"question {n}" for n in range(6)]
    answers = plain_texts(tuned.eval(), [ask(question, max_tokens=3) for question in questions])
    jsonl("data.jsonl", [{"input": q, "expected": a or "-"} for q, a in zip(questions, answers, strict=True)])
    configure(tasks={"t": {"data": "data.jsonl", "decoding": {"max_tokens": 3}}}, device={"noise_examples": 0})
    return project / "lora"


@pytest.mark.weights
def test_an_adapter_that_the_merge_dropped_is_found_from_the_bases_answers(adapter, project):
    import torch
    from safetensors.torch import load_file

    # Another config makes another hash, as saving a checkpoint again does.
    saved(tiny_model("llama", hidden_size=64, intermediate_size=64, use_cache=False), project / "merged")
    # Without torch, weights in this form cannot be read.
    torch.save(load_file(adapter / "adapter_model.safetensors"), adapter / "adapter_model.bin")
    (adapter / "adapter_model.safetensors").unlink()
    found = slmgate.trace("lora", "merged")
    assert found.stages[1].kept is None and "The weights were not compared" in found.notes[0]
    assert (found.first_bad, found.stages[1].causes[0].kind) == ("merged", "lost-adapter")
    assert "gives the base's answer in 5 of them" in found.stages[1].causes[0].message


@pytest.mark.weights
@pytest.mark.skipif(not find_spec("mlx_lm"), reason="mlx-lm is not installed")
def test_a_builds_record_gives_its_chain_until_its_source_changes(adapter, project):
    slmgate.build("lora", format="mlx", output="out/small")
    with Workspace({}) as opened:
        stages = earlier_stages(opened, opened.model("out/small"), None)
        assert [(stage.name, stage.identity.backend) for stage in stages] == [
            ("lora", "transformers"),
            ("merged (rebuilt)", "transformers"),
            ("F16 (rebuilt)", "mlx"),
        ]
        assert [bool(stage.identity.adapter_sha256) for stage in stages] == [True, False, False]
    config = adapter / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 99}))
    with pytest.raises(UsageError, match="lora has changed since small was built"):
        slmgate.trace("out/small")
