"""A decision as flat numbers for experiment trackers, and in the user's MLflow."""

import os
import re
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from slmgate.config.arguments import verb
from slmgate.errors import MissingExtraError, UsageError
from slmgate.progress import log
from slmgate.records import OVERALL, SCORE, digest
from slmgate.results.base import rendered
from slmgate.results.decision import Decision, Row

_LONGEST_PART = 60


def figures(decision: Decision, parts: Iterable[str] = ("candidate", "delta")) -> dict[str, float]:
    """`passed`, `score`, and `TASK/SLICE/METRIC/PART` for each row of `score`, and each critical or overall row.

    Args:
        decision: The decision.
        parts: The fields of a row to give.
    """
    found = {"passed": float(decision.passed)}
    if (score := overall_score(decision)) is not None:
        found[SCORE] = score
    for row in decision.rows:
        if row.metric == SCORE or row.critical or row.slice == OVERALL:
            values = {part: getattr(row, part) for part in parts}
            found |= {f"{_row_key(row)}/{part}": float(value) for part, value in values.items() if value is not None}
    return found


def overall_score(decision: Decision) -> float | None:
    """The candidate's mean score over all examples. A task on which lower is better counts as 1 minus its score."""
    scores = [
        (row.n, 1 - row.candidate if row.lower_is_better else row.candidate)
        for row in decision.rows
        if (row.slice, row.metric) == (OVERALL, SCORE) and row.critical and not row.canary and row.candidate is not None
    ]
    return sum(n * score for n, score in scores) / sum(n for n, _ in scores) if scores else None


def _row_key(row: Row) -> str:
    return "/".join([key_part(row.task, "."), key_part(row.slice), key_part(row.metric, ".")])


def key_part(name: str, separator: str = ":") -> str:
    """MLflow takes few characters, and uses names as paths. A hash keeps two names apart that lost some.

    The `separator` of a name's own parts, as in `lang:de` or `field.total`, is written as a dot.
    """
    if len(name) <= _LONGEST_PART and re.fullmatch(rf"\w[\w-]*({re.escape(separator)}[\w-]+)*", name):
        return name.replace(":", ".")
    return re.sub(r"[^\w-]+", "_", name)[:_LONGEST_PART] + "-" + digest(name)[:6]


_ROW_PARTS = ("baseline", "candidate", "delta", "lo", "hi")
_REPORTS = ("report.html", "decision.json")


@verb
def log_to_mlflow(decision: Decision) -> str:
    """Logs a decision's metrics, hashes and report to MLflow, and returns the id of the MLflow run.

    The decision goes into the active run if there is one, and else into a new run. MLflow's own settings choose the
    server and the experiment: `MLFLOW_TRACKING_URI`, `MLFLOW_EXPERIMENT_NAME` and `MLFLOW_RUN_ID`.

    Args:
        decision: What `gate`, `compare`, `device` or `shadow` returned.

    Example:
        >>> run_id = slmgate.log_to_mlflow(slmgate.gate(new, old, data=rows))
    """
    mlflow = import_mlflow()
    try:
        if active := mlflow.active_run():
            return _log(mlflow, active.info.run_id, decision)
        name = None if os.environ.get("MLFLOW_RUN_ID") else f"{decision.candidate.model} vs {decision.baseline.model}"
        with mlflow.start_run(run_name=name) as run:
            return _log(mlflow, run.info.run_id, decision)
    except Exception as error:  # Each of MLflow's stores raises errors of its own.
        raise UsageError(f"The decision cannot be logged to MLflow: {type(error).__name__}: {error}") from error


def import_mlflow() -> Any:
    """MLflow reports its use to its makers, from the moment that it is imported, unless this variable says not to."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    try:
        import mlflow
    except ImportError:
        raise MissingExtraError.naming("Logging to MLflow", "mlflow") from None
    return mlflow


def _log(mlflow: Any, run_id: str, decision: Decision) -> str:
    client, now = mlflow.MlflowClient(), int(time.time() * 1000)
    metrics = figures(decision, _ROW_PARTS)
    client.log_batch(
        run_id,
        metrics=[mlflow.entities.Metric(f"gate/{name}", value, now, 0) for name, value in metrics.items()],
        # Tags, because a run's parameters cannot be set twice, and one run may hold several gates.
        tags=[mlflow.entities.RunTag(f"slmgate.{name}", value) for name, value in _tags(decision).items() if value],
        synchronous=True,
    )
    with tempfile.TemporaryDirectory() as folder:
        for name in _REPORTS:
            Path(folder, name).write_text(rendered(decision, Path(name)), encoding="utf-8", errors="backslashreplace")
        client.log_artifacts(run_id, folder, "slmgate")
    log.info("Logged the decision to the MLflow run %s.", run_id)
    return run_id


def _tags(decision: Decision) -> dict[str, str | None]:
    tags: dict[str, str | None] = {"decision": decision.decision, "decision_id": decision.id}
    for role, side in (("baseline", decision.baseline), ("candidate", decision.candidate)):
        tags |= {role: side.model, f"{role}.weights_sha256": side.weights_sha256, f"{role}.pinned": side.pinned}
        for task, manifest in side.manifests.items():
            tags[f"{role}.adapter_sha256"] = manifest.model.adapter_sha256
            tags[f"{role}.run.{key_part(task, '.')}"] = manifest.run_id
            tags[f"dataset_sha256.{key_part(task, '.')}"] = manifest.dataset_sha256
    return tags
