"""The composite action's own shell text, run as a runner would run it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support.programs import needs

ROOT = Path(__file__).parents[2]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text(encoding="utf-8"))
STEPS = {step["id"]: step for step in ACTION["runs"]["steps"]}
CONFIG = """
models: {prod: {source: old.jsonl}, same: {source: same.jsonl}, worse: {source: worse.jsonl}}
tasks: {echo: {data: data.jsonl}}
suites: {fast: {tasks: [echo]}}
gate: {baseline: prod}
"""


@pytest.fixture
def act(project, jsonl):
    (project / "slmgate.yaml").write_text(CONFIG)
    slices = ["lang:de", "two words"]
    jsonl("data.jsonl", [{"id": str(n), "input": f"q{n}", "expected": "a", "slices": slices} for n in range(200)])
    for name, lost in {"old": 0, "same": 1, "worse": 40}.items():
        jsonl(f"{name}.jsonl", [{"id": str(n), "output": "b" if n < lost else "a"} for n in range(200)])

    def act(**given):
        inputs = {name: spec.get("default") for name, spec in ACTION["inputs"].items()} | {"suite": "fast"} | given
        env = {name: inputs[value.split()[1].removeprefix("inputs.")] for name, value in STEPS["gate"]["env"].items()}
        env |= {"GITHUB_OUTPUT": "outputs", "GITHUB_STEP_SUMMARY": "summary"}
        env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", STEPS["gate"]["run"]]
        done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
        done.outputs = dict(line.split("=") for line in (project / "outputs").read_text().splitlines())
        return done

    return act


def test_a_block_fails_the_step_and_leaves_every_report(act, project):
    done = act(model="worse", critical="lang:*\n two words\n")
    assert (done.returncode, done.outputs) == (1, {"decision": "block", "status": "1"})
    assert "| `two words` (critical) |" in (project / "summary").read_text(encoding="utf-8")
    written = {path.name for path in (project / "slmgate-report").iterdir()}
    assert written == {"decision.json", "report.html", "summary.md", "junit.xml"}
    first, *_, last = done.stdout.splitlines()
    assert last == f"::{first.removeprefix('::stop-commands::')}::"


@pytest.mark.parametrize(("fail_on", "status"), [("block", 0), ("warn", 1)])
def test_a_warning_fails_the_step_only_when_asked(act, fail_on, status):
    done = act(model="same", baseline="old.jsonl", config="slmgate.yaml", **{"fail-on": fail_on})
    assert (done.returncode, done.outputs["decision"]) == (status, "warn")


def test_an_input_is_never_shell_text_and_an_error_shows_no_stale_report(act, project):
    act(model="worse")
    done = act(model="--help $(touch ran); touch ran")
    assert (done.returncode, done.outputs) == (2, {"decision": "", "status": "2"})
    assert not (project / "ran").exists()
    assert not (project / "slmgate-report" / "summary.md").exists()
    assert not [step for step in STEPS.values() if "${{" in step.get("run", "")]


@needs("actionlint")
def test_the_example_workflows_pass_actionlint(project):
    workflows = shutil.copytree(ROOT / "examples" / "workflows", project / ".github" / "workflows")
    (project / ".git").mkdir()
    (project / "tools" / "slmgate").mkdir(parents=True)
    shutil.copy(ROOT / "action.yml", project / "tools" / "slmgate")

    def lint():
        return subprocess.run(["actionlint", "-oneline"], capture_output=True, text=True)

    done = lint()
    assert (done.returncode, done.stdout) == (0, "")
    # It does check the workflows against the action's inputs.
    (workflows / "fast.yml").write_text((workflows / "fast.yml").read_text().replace("suite:", "suit:"))
    assert 'input "suit" is not defined' in lint().stdout
