"""What a new user does first, on real weights."""

import json

import pytest
import yaml

pytestmark = pytest.mark.weights


def test_init_overwrites_nothing(cli, project):
    cli("init")
    (project / "slmgate.yaml").write_text("# mine")
    assert "exists already" in cli("init", status=2).stderr
    assert (project / "slmgate.yaml").read_text() == "# mine"


def test_the_demo_keeps_edits_points_to_its_report_and_reruns_from_the_store(cli, project, small_model):
    cli("init", "slmgate-demo")
    file = project / "slmgate-demo/slmgate.yaml"
    config = yaml.safe_load(file.read_text())
    config["models"] = {"prod": {"source": small_model}, "small": {"source": small_model, "chat_template": "plain"}}
    config["suites"]["full"]["limit"] = 8
    file.write_text(yaml.safe_dump(config))
    first, second = cli("demo"), cli("demo")
    assert "would exit with status 1" in first.stdout
    assert first.stdout.endswith(f"The report: {project}/slmgate-demo/report.html\n")
    assert (second.stdout, "Loading" in second.stderr) == (first.stdout, False)


def test_a_file_of_checks_runs_unchanged_with_a_score_for_each_category(cli, shared, gguf):
    data = shared / "data/smoke/small_eval.jsonl"
    categories = {f"category:{json.loads(line)['category']}" for line in data.read_text(encoding="utf-8").splitlines()}
    (run,) = cli("run", gguf("Q8_0"), "--data", data, "--max-tokens", 48, "--json").json["runs"]
    assert {row["slice"] for row in run["slices"]} == {"overall", *categories}
    assert run["metrics"]["score"] > 0.2
