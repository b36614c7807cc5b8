"""`canary`: looks for general damage with public benchmarks."""

from collections.abc import Sequence
from pathlib import Path

from slmgate.checks.canary.check import Canary
from slmgate.checks.canary.running import Benchmarks, as_spec
from slmgate.checks.registry import all_checks
from slmgate.checks.releases import release_of
from slmgate.config.arguments import verb
from slmgate.config.loading import overridden
from slmgate.gating.evidence import Evidence
from slmgate.ledger.baseline import find_baseline
from slmgate.ledger.recording import Hearing
from slmgate.results.decision import Decision
from slmgate.runs.options import ModelLike, RunOptions
from slmgate.runs.workspace import Workspace
from slmgate.settings import Place


@verb
def canary(
    model: ModelLike,
    baseline: ModelLike | None = None,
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
    """Runs public benchmarks on two models through lm-evaluation-harness. The arguments win over the suite's `canary`.

    Args:
        model: The candidate.
        baseline: The baseline. By default it is the promoted model, or else the config's `gate.baseline`.
        suite: The suite whose `canary` to run.
        tasks: The harness's names of the benchmarks.
        limit: At most this many examples of each benchmark.
        fewshot: The number of solved examples before each question.
        task_folder: A folder with harness tasks of your own.
        metric: The harness's metric to take as the score.
        block: Whether a regression blocks. By default it only warns.
        concurrency: The number of requests or sequences at a time.
        allow_unpinned: Whether to accept a server whose weights are unknown.
        resume: Whether to continue the last run on a server whose weights are not verified.
        config: The config file, if it is not slmgate.yaml in this folder or above.

    Example:
        >>> decision = slmgate.canary("checkpoint", "checkpoint", tasks=["facts"], task_folder="harness")
        >>> decision.rows[0].task
        'facts'
    """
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
    with Workspace(options) as project:
        spec = as_spec(project.suite.canary if project.suite else None)
        spec = overridden(spec, {key: value for key, value in named.items() if value is not None}, Place())
        candidate = project.model(model)
        reference, notes = find_baseline(project, baseline, candidate=candidate)
        release = release_of(project, [], [], also=Canary.of_spec(spec) if spec.block else [])
        evidence = Benchmarks(project, reference, candidate, spec).run() + Evidence(facts=[*notes])
        return Hearing(project, all_checks(), release, reference, candidate).record("canary", evidence)
