"""The docs' commands and code run as they are written."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
import yaml
from support.manual import PAGES, ROOT, blocks, command_lines, shell_blocks

import slmgate
from slmgate.checks import targets
from slmgate.cli.main import app
from slmgate.config.loading import load_config
from slmgate.data import shapes


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_command_has_the_options_that_it_is_given(page):
    for arguments, _ in command_lines("".join(blocks(page, "(?:sh|console)"))):
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        command.make_context(page.name, arguments)


@pytest.fixture(scope="module")
def readers_project(tmp_path_factory):
    """A project with the files and names that the manual uses. Recorded outputs stand in for its models."""
    folder = tmp_path_factory.mktemp("reader")

    def write(name, rows):
        if name.endswith(".csv"):
            lines = [",".join(rows[0]), *(",".join(row.values()) for row in rows)]
        else:
            lines = map(json.dumps, rows)
        (folder / name).write_text("\n".join(lines) + "\n")

    def answers(wrong):
        return [{"id": row["id"], "output": "no" if i < wrong else row["expected"]} for i, row in enumerate(rows)]

    rows = [
        {"id": f"e{i}", "input": f"Where is order {i}?", "expected": str(i), "lang": "de" if i < 70 else "en"}
        for i in range(1200)
    ]
    write("test.csv", rows)
    write("questions.jsonl", [row | {"meta": {"document": row["id"][:3]}} for row in rows])
    write("log.jsonl", [{"id": row["id"], "input": row["input"]} for row in rows] + [{"id": "new", "input": "Hi"}])
    write("train.jsonl", rows[:1])
    write("corrections.csv", [{"id": "e1", "expected": "one"}])
    write("failures.csv", [{"input": "Where is it?", "expected": "?"}])
    for name in ("old", "new", "mmlu_fp16", "mmlu_q4_K_M"):
        write(f"{name}.jsonl", [{"id": row["id"], "score": 1, "slices": [f"lang:{row['lang']}"]} for row in rows])
    wrong = {"prod": 2, "checkpoints/v6": 2, "step-100": 2, "candidate": 1, "checkpoints/v7": 0}
    wrong |= {"small": 14, "step-200": 14, "step-300": 200}
    for count in set(wrong.values()):
        write(f"outputs-{count}.jsonl", answers(count))
    config = {
        "models": {name: {"source": f"outputs-{count}.jsonl"} for name, count in wrong.items()},
        "tasks": {"tickets": {"data": "tickets"}},
        "suites": {"fast": {"tasks": ["tickets"], "limit": 300}, "full": {"tasks": ["tickets"], "split": "all"}},
        "gate": {"baseline": "prod", "critical": ["lang:de"]},
    }
    (file := folder / "slmgate.yaml").write_text(yaml.safe_dump(config))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.delenv("SLMGATE_HOME", raising=False)
        write("first.jsonl", [row | {"slices": [f"lang:{row['lang']}"]} for row in rows[1:]])
        write("second.jsonl", [row | {"slices": [f"lang:{row['lang']}"]} for row in rows])
        slmgate.data_add("first.jsonl", name="tickets")
        slmgate.data_add("second.jsonl", name="tickets")
        slmgate.gate("small", suite="full")
        assert slmgate.gate("checkpoints/v7", suite="full", config=file)
        run = slmgate.list_runs().runs[0].id
        slmgate.pack(run, output="baseline.slmpack")
    return folder, run


@pytest.mark.parametrize("block", **shell_blocks(on_models=False))
@pytest.mark.slow
def test_the_commands_run(block, readers_project, project, capsys):
    """A command must end as its comment says. Without one, any verdict will do, but no error."""
    folder, run = readers_project
    shutil.copytree(folder, project, dirs_exist_ok=True)
    if "slmgate init" in block:
        (project / "slmgate.yaml").unlink()
    for arguments, stated in command_lines(block):
        arguments = [run if argument in ("RUN", "ID", "3f9a1c") else argument for argument in arguments]
        status = app(arguments, standalone_mode=False) or 0
        assert status in ((0, 1, 3) if stated is None else (stated,)), capsys.readouterr()


@pytest.mark.weights
def test_the_tutorial(project, shared):
    """A step that ends in `# exits N` must do so, and any other must succeed. Its YAML is the reader's edit."""
    for name in ("test.csv", "train.csv"):
        (project / name).symlink_to(shared / "data/banking77" / name)
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, step in blocks(ROOT / "docs/tutorial.md", "(sh|yaml)"):
        if language == "yaml":
            (project / "slmgate.yaml").write_text(step)
            continue
        done = subprocess.run(["bash", "-ec", step], capture_output=True, text=True, env=os.environ | path)
        status = re.search(r"# exits (\d)\n\Z", step)
        assert done.returncode == int(status[1] if status else 0), step + done.stdout + done.stderr
    assert (project / "report.html").exists()


def test_the_python_scorer_scores(project, jsonl):
    page = ROOT / "docs/scorers.md"
    [config] = [block for block in blocks(page, "yaml") if "scorers.py:grade" in block]
    (project / "slmgate.yaml").write_text(config)
    (project / "scorers.py").write_text("".join(blocks(page, "python")))
    [task] = load_config().tasks.values()
    jsonl(task.data, [{"input": "Hi", "expected": "GOOD DAY"}])
    metrics = slmgate.run(["GOOD NIGHT"]).runs[0].metrics
    assert (metrics["shouts"], metrics["word_error_rate"]) == (1, 0.5)


def test_the_example_backend_and_scorer_work_as_a_plugin(cli, configure, jsonl, project):
    (project / "my_package.py").write_text("\n".join(blocks(ROOT / "docs/architecture.md", "python")))
    (info := project / "my_package-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-package\nVersion: 1\n")
    points = "[slmgate.backends]\nshouting = my_package:Shouting\n[slmgate.scorers]\nbrief = my_package:Brief\n"
    (info / "entry_points.txt").write_text(points)
    jsonl("data.jsonl", [{"input": "hi"}, {"input": "long " * 20}])
    configure(
        models={"m": {"backend": "shouting", "source": "!"}}, tasks={"t": {"data": "data.jsonl", "scorers": ["brief"]}}
    )
    assert cli("run", "m", "--json", env={"PYTHONPATH": str(project)}).json["runs"][0]["metrics"] == {"score": 0.5}


def test_the_example_check_and_shape_work(team, jsonl, monkeypatch):
    check, shape = blocks("docs/architecture.md", "py")
    exec(check, variables := {})
    checks = (*targets.all_checks(), variables["Length"])
    monkeypatch.setattr(targets, "all_checks", lambda: checks)
    team.record("good", [0], output="long " * 3_000)
    assert [(one.rule, one.examples) for one in slmgate.gate("good").reasons if one.level == "block"] == [
        ("long-answer", ("e0",))
    ]
    monkeypatch.setattr(shapes, "SHAPES", shapes.SHAPES + eval(shape, vars(shapes)))
    tickets = jsonl("desk.jsonl", [{"ticket": {"body": "It broke."}, "triage": {"queue": "repairs"}}])
    assert slmgate.run({"It broke.": "repairs"}, data=tickets).runs[0].metrics["score"] == 1


def test_the_example_tool_changes_the_state():
    exec(*blocks("docs/tool-calls.md", "python"), tools := {})
    assert tools["cancel_order"]("A-1", state := {"cancelled": []}) and state == {"cancelled": ["A-1"]}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_configs_load_and_links_lead_somewhere(page, project):
    for block in blocks(page, "yaml"):
        if isinstance(yaml.safe_load(block), dict):
            (project / "slmgate.yaml").write_text(block)
            load_config()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], file
