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
    assert "| `two words (critical)` |" in (project / "summary").read_text(encoding="utf-8")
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


def program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/bash\n{body}\n")
    path.chmod(0o755)


def bash(script, project, **env):
    env |= {"PATH": f"{project / 'bin'}{os.pathsep}{os.environ['PATH']}", "RUNNER_TEMP": str(project)}
    command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", script]
    return subprocess.run(command, env=os.environ | env, check=True, capture_output=True, text=True).stdout


def last_step(workflow):
    jobs = yaml.safe_load((ROOT / "examples" / "workflows" / workflow).read_text(encoding="utf-8"))["jobs"]
    return [*jobs.values()][-1]["steps"][-1]["run"]


@needs("openssl")
def test_the_full_suites_store_is_cached_only_in_encrypted_form(project):
    steps = yaml.safe_load((ROOT / "examples/workflows/full.yml").read_text(encoding="utf-8"))["jobs"]["gate"]["steps"]
    (cached,) = {project / step["with"]["path"] for step in steps if "actions/cache" in step.get("uses", "")}
    decrypt, encrypt = (step["run"] for step in steps if "run" in step)
    stored = project / ".slmgate/store"
    program(stored, "a held-out example")
    bash(encrypt, project, KEY="")
    assert not cached.exists()
    bash(encrypt, project, KEY="secret")
    encrypted = cached.read_bytes()
    assert b"held-out" not in encrypted
    stored.unlink()
    for key in ("", "another", "secret"):
        cached.write_bytes(encrypted)
        bash(decrypt, project, KEY=key)
        assert stored.exists() == (key == "secret")


def test_slmgate_runs_where_python_needs_its_library_path(project):
    python = project / "tool cache/x64/bin/python"
    finds_library = f'[[ $LD_LIBRARY_PATH == "{project}/tool cache/x64/lib"* ]] || exit 127'
    program(python, finds_library)
    program(project / "slmgate/bin/pip", finds_library)
    program(project / "slmgate/bin/slmgate", f'{finds_library}\necho "$1|$LD_LIBRARY_PATH"')
    bash(STEPS["install"]["run"], project, PYTHON=str(python), GITHUB_PATH="path")
    said = bash('"$(cat path)/slmgate" "a b"', project, LD_LIBRARY_PATH="/own")
    assert said == f"a b|{project}/tool cache/x64/lib:/own\n"


@pytest.mark.parametrize(
    ("found", "call"), [("", "repos/o/r/issues/7/comments"), ("12", "PATCH repos/o/r/issues/comments/12")]
)
def test_the_comment_replaces_only_an_earlier_one_with_its_mark(project, found, call):
    program(project / "bin/gh", f'if [[ $2 == --paginate ]]; then echo {found}; else echo "$@"; fi')
    (project / "slmgate-report").mkdir()
    (project / "slmgate-report/summary.md").write_text("PASS")
    assert f" {call} --field" in bash(last_step("fast.yml"), project, GITHUB_REPOSITORY="o/r", NUMBER="7")
    assert (project / "comment.md").read_text() == "<!-- slmgate: fast gate -->\nPASS"


@pytest.mark.skipif(sys.platform != "linux", reason="the workflow uses GNU's programs")
@pytest.mark.parametrize(("size", "uploaded"), [(2**31 - 1, "model.gguf"), (2**31, "model.gguf.part00")])
def test_a_model_of_two_gibibytes_is_released_in_parts(project, size, uploaded):
    program(project / "bin/gh", 'echo "$@"')
    program(project / "bin/stat", f"echo {size}")
    for file in ("reports/device/model.gguf", "reports/gate/summary.md"):
        program(project / file, "")
    assert f"create v1 {uploaded} model.gguf.sha256" in bash(last_step("release.yml"), project, GITHUB_REF_NAME="v1")
