import pytest


@pytest.fixture
def rows(project):
    """200 questions in two languages, each of which expects its input in capitals."""
    return [
        {"id": f"e{i}", "input": f"word {i}", "expected": f"WORD {i}", "slices": ["lang:de" if i % 2 else "lang:en"]}
        for i in range(200)
    ]


@pytest.fixture
def mlflow(project, monkeypatch):
    """MLflow with its telemetry off, on a store in the project's folder."""
    from slmgate.api.tracking import import_mlflow

    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (project / "mlruns").as_uri())
    return import_mlflow()
