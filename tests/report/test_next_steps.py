"""Each command that a report or a check can advise, run as it is printed."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import urllib.request

import pytest
from support.server import Server, prompt_of

import slmgate
from slmgate.checks.registry import all_checks
from slmgate.records import digest
from slmgate.report.documents import document_of

QUICK = {"timed_requests": 1, "noise_examples": 0, "context_examples": 0, "sustained_seconds": 0}


def steps(result):
    return {item.label: item for item in document_of(result).summary}


@pytest.fixture
def follow(cli):
    def follow(command, status=0):
        program, *arguments = shlex.split(command)
        assert program == "slmgate"
        return " ".join(cli(*arguments, status=status).stdout.split())

    return follow


@pytest.fixture
def shop(jsonl, configure):
    """Writes `n` examples and a config. `prod` is always right, and `new model` is wrong on the first `wrong`."""

    def write(n, wrong=0, tasks=None, ending="stop", **sections):
        jsonl("data.jsonl", [{"id": f"e{i}", "input": f"q {i}", "expected": f"a{i}"} for i in range(n)])
        for name, lost in (("prod", 0), ("new", wrong)):
            rows = [{"id": f"e{i}", "output": f"a{i}", "by": name} for i in range(n)]
            jsonl(f"{name}.jsonl", [r | {"output": "x", "finish_reason": ending} for r in rows[:lost]] + rows[lost:])
        models = {"prod": {"source": "prod.jsonl"}, "new model": {"source": "new.jsonl"}}
        tasks = tasks or {"t": {"data": "data.jsonl"}}
        configure(**{"models": models, "tasks": tasks, "gate": {"baseline": "prod"}} | sections)

    return write


def test_every_command_of_a_check_is_followed_below():
    rules = [rule for check in all_checks() for rule in check.rules.values()]
    assert {one.command for one in (*all_checks(), *rules)} - {None} == {
        "{gate}",
        "gate {model} --split all",
        "plan {task}",
        "view",
        "doctor {baseline} {model} {task}",
        "device {model} --reference {reference}",
        "canary {model} --suite {canary}",
    }


def test_advice_names_only_commands_that_run_after_any_decision(follow):
    advice = " ".join(rule.advice or "" for check in all_checks() for rule in check.rules.values())
    assert re.findall(r"`(slmgate [^`]*)`", advice) == ["slmgate judge --help"]
    assert "calibrate" in follow("slmgate judge --help")


def test_a_failure_leads_to_its_examples_and_to_a_waiver_and_a_pass_to_a_promotion(shop, follow, project):
    shop(200, wrong=40)
    blocked = steps(slmgate.gate("new model"))
    follow(blocked["next"].command)
    assert "40 worse" in next(project.glob("*.html")).read_text()
    follow(blocked["or"].command)
    assert "can be promoted" in follow(steps(slmgate.gate("new model"))["next"].command)
    assert "replaces prod" in follow(steps(slmgate.status("new model"))["next"].command)


def test_a_comparison_is_in_no_ledger_so_it_advises_no_command(shop):
    shop(200, wrong=40)
    old, new = slmgate.run("prod", "new model").runs
    advised = steps(slmgate.compare(old.id, new.id))
    assert "or" not in advised and advised["next"].command is None and "waive" not in advised["next"].text


def test_a_part_of_a_task_leads_to_the_whole_and_too_few_examples_to_a_plan(shop, follow):
    shop(30)
    step = steps(slmgate.gate("new model", limit=10))["next"]
    assert "all of its examples" in step.text and "overall* 30" in follow(step.command, status=3)
    assert "to rule out" in follow(steps(slmgate.gate("new model"))["next"].command)
    shop(60)
    assert slmgate.gate("new model").passed


def test_a_pooled_failure_that_the_store_has_lost_is_tested_again(shop, follow, jsonl, project):
    for name in "abcd":
        jsonl(f"{name}.jsonl", [{"id": f"e{i}", "input": f"{name} {i}", "expected": f"a{i}"} for i in range(100)])
    shop(100, wrong=3, tasks={name: {"data": f"{name}.jsonl"} for name in "abcd"})
    assert slmgate.gate("new model").reasons[0].rule == "pooled-regression"
    shutil.rmtree(project / ".slmgate")
    [pooled] = [one for one in slmgate.status("new model").requirements if one.check == "pooled"]
    assert "[pooled-regression]" in follow(pooled.next, status=1)


def test_outputs_that_were_cut_lead_to_the_token_limit_and_not_to_the_model(shop):
    shop(100, wrong=100, ending="length")
    advised = steps(slmgate.gate("new model"))
    assert "max_tokens" in advised["next"].text and "fix the model" not in advised["next"].text


def test_a_shadow_leads_to_the_viewer_which_has_its_disagreements(shop, jsonl):
    shop(300, wrong=150)
    jsonl("log.jsonl", [{"id": f"e{i}", "input": f"asked {i}"} for i in range(300)])
    command = shlex.split(steps(slmgate.shadow("new model", traffic="log.jsonl"))["next"].command)
    with subprocess.Popen([sys.executable, "-m", *command, "--no-open"], stdout=subprocess.PIPE, text=True) as viewer:
        try:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            page = opener.open(viewer.stdout.readline().strip() + "queues").read().decode()
        finally:
            viewer.terminate()
    assert "new model" in page


@pytest.fixture
def served(shop):
    """Writes the shop with two servers for models. The new one knows no answer if it is `broken`."""

    def right(body):
        return "a" + prompt_of(body).split()[-1]

    with Server(right) as old, Server(right) as good, Server(lambda body: prompt_of(body)[::-1]) as bad:

        def write(broken=False, **options):
            urls = {"prod": old.url, "new": bad.url if broken else good.url}
            shop(
                40,
                models={name: {"source": url, "weights": f"sha256:{digest(name)}"} for name, url in urls.items()},
                **options,
            )

        yield write


def test_a_failed_smoke_test_leads_to_the_doctor(served, follow):
    served(broken=True, tasks={"t": {"data": "data.jsonl", "smoke": True}})
    assert "prod against new Prompts" in follow(steps(slmgate.gate("new"))["next"].command, status=None)


def test_a_budget_leads_to_the_device_check_which_shows_it_met(served, follow):
    served(device=QUICK | {"budgets": {"max_first_token_seconds": 60}})
    [untested] = [one for one in slmgate.gate("new").requirements if not one.tested]
    assert re.search(r"max_first_token_seconds \S+ s 60 s met", follow(untested.next))
    assert slmgate.status("new").ready


def test_a_canary_that_blocks_is_run_by_its_command(served, follow, jsonl, project, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(project / "cache"))
    task = {"task": "facts", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "data.jsonl"}}}
    task |= {"test_split": "test", "output_type": "generate_until", "doc_to_text": "input", "doc_to_target": "expected"}
    (project / "tasks").mkdir()
    (project / "tasks/facts.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": "exact_match"}]}))
    served(suites={"full": {"tasks": ["t"], "canary": {"tasks": ["facts"], "task_folder": "tasks", "block": True}}})

    def canary():
        return next(one for one in slmgate.status("new").requirements if one.check == "canary")

    follow(canary().next)
    assert canary().state == "met"
