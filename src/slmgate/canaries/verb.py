"""`canary`: looks for general damage with public benchmarks."""

from collections.abc import Sequence
from pathlib import Path

from slmgate.canaries.check import Canary, as_spec
from slmgate.config.loading import overridden
from slmgate.gating.evidence import Evidence
from slmgate.ledger.baseline import find_baseline
from slmgate.ledger.recording import record
from slmgate.results.decision import Decision
from slmgate.runs.options import RunOptions
from slmgate.runs.project import Project
from slmgate.settings import Place


def canary(
    model: str | Path,
    baseline: str | Path | None = None,
    *,
    suite: str | None = None,
    tasks: Sequence[str] = (),
    limit: int | None = None,
    fewshot: int | None = None,
    task_folder: str | Path | None = None,
    metric: str | None = None,
    block: bool = False,
    concurrency: int | None = None,
    allow_unpinned: bool = False,
    resume: bool = False,
    config: str | Path | None = None,
) -> Decision:
    """Runs the benchmarks on both models. What is named here wins over the suite's `canary`."""
    options = RunOptions(
        suite=suite, limit=limit, concurrency=concurrency, allow_unpinned=allow_unpinned, resume=resume, config=config
    )
    named = {
        "tasks": ([tasks] if isinstance(tasks, str) else list(tasks)) or None,
        "fewshot": fewshot,
        "task_folder": task_folder and str(Path(task_folder).absolute()),
        "metric": metric,
        "block": block or None,
    }
    with Project(options) as project:
        spec = as_spec(project.suite.canary if project.suite else None)
        spec = overridden(spec, {key: value for key, value in named.items() if value is not None}, Place())
        candidate = project.model(model)
        reference, notes = find_baseline(project, baseline)
        trial = Canary(project, reference, candidate, spec)
        return record(project, "canary", reference, candidate, trial.run() + Evidence(findings=notes), trial.policy)
