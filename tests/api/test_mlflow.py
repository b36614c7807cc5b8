"""Decisions in a real local MLflow store."""

import json
import os
from pathlib import Path

import pytest

import slmgate
from slmgate.api.tracking import import_mlflow

pytestmark = pytest.mark.slow


def test_telemetry_is_switched_off_before_the_import(monkeypatch):
    import_mlflow()
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    import_mlflow()
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"


@pytest.fixture
def recorded(rows, jsonl):
    odd = ["../..", "a b/ü?", "a b/ü!", "lang:de"]
    jsonl("data.jsonl", [row | {"slices": [odd[i % 4]]} for i, row in enumerate(rows)])
    jsonl("old.jsonl", [{"id": row["id"], "output": row["expected"]} for row in rows])
    jsonl("new.jsonl", [{"id": row["id"], "output": row["expected"] * (i % 4 < 3)} for i, row in enumerate(rows)])
    return ("new.jsonl", "--baseline", "old.jsonl", "--data", "data.jsonl")


def test_the_flag_logs_metrics_hashes_and_the_report(cli, recorded, mlflow):
    decision = cli("gate", *recorded, "--mlflow", "--json", status=1).json
    (run,) = mlflow.search_runs(search_all_experiments=True, output_format="list")
    metrics, tags = run.data.metrics, run.data.tags
    assert (metrics["gate/passed"], metrics["gate/score"], metrics["gate/data/lang.de/score/delta"]) == (0, 0.75, -1)
    assert sum(name.endswith("/delta") for name in metrics) == 5
    assert tags["slmgate.decision"] == "block"
    assert tags["slmgate.candidate.weights_sha256"] == decision["candidate"]["weights_sha256"]
    assert tags["slmgate.dataset_sha256.data"] == decision["candidate"]["manifests"]["data"]["dataset_sha256"]
    folder = Path(mlflow.MlflowClient().download_artifacts(run.info.run_id, "slmgate"))
    assert json.loads((folder / "decision.json").read_text()) == decision
    assert "lang:de" in (folder / "report.html").read_text()


def test_decisions_go_into_the_active_run(recorded, mlflow):
    with mlflow.start_run() as run:
        for model in ("new.jsonl", "old.jsonl"):
            assert slmgate.log_to_mlflow(slmgate.gate(model, "old.jsonl", data="data.jsonl")) == run.info.run_id
        assert mlflow.active_run() is run
    assert mlflow.get_run(run.info.run_id).data.tags["slmgate.candidate"] == "old.jsonl"


def test_a_store_that_fails_is_an_error_and_the_reports_are_still_written(cli, recorded, mlflow, project):
    arguments = ("gate", "old.jsonl", *recorded[1:], "--mlflow", "--html", "gate.html")
    assert "cannot be logged to MLflow" in cli(*arguments, env={"MLFLOW_RUN_ID": "0" * 32}, status=2).stderr
    assert (project / "gate.html").exists()
