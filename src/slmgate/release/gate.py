"""`gate`: runs the work on a baseline and a candidate, and decides."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple, Unpack

from slmgate.config.arguments import verb
from slmgate.gating.decide import decide
from slmgate.gating.evidence import Evidence
from slmgate.gating.pairs import Pair
from slmgate.ledger.baseline import find_baseline
from slmgate.ledger.recording import record
from slmgate.release.checks import CHECKS
from slmgate.release.preflight import check_policy, with_critical
from slmgate.release.runtimes import RuntimeCheck
from slmgate.release.trial import Trial
from slmgate.results.decision import Decision
from slmgate.runs.model import Model
from slmgate.runs.options import ModelLike, RunOptions
from slmgate.runs.project import Project


class GateResult(NamedTuple):
    """`pairs` hold the two runs of each task that was reached, as `.baseline` and `.candidate`."""

    decision: Decision
    pairs: list[Pair]


@verb
def gate(
    model: ModelLike,
    baseline: ModelLike | None = None,
    *,
    critical: Sequence[str] = (),
    early_stop: bool = False,
    early_pass: bool = False,
    show_heldout: bool = False,
    **options: Unpack[RunOptions],
) -> Decision:
    """Decides whether a model may replace the baseline, and stores the decision in the ledger.

    Args:
        model: The candidate: a name from the config, a source, a run id, a packed run, a function, a list or mapping of
            outputs, or a loaded model.
        baseline: The baseline. By default it is the promoted model, or else the config's `gate.baseline`.
        critical: Slices that may block, beside those of the policy.
        early_stop: Whether to block as soon as a large drop is shown.
        early_pass: Whether also to pass as soon as every critical row has ruled out its tolerated drop.
        show_heldout: Whether the decision may quote held-out examples.
        options: What to run, and how. See `RunOptions`.

    Example:
        >>> def grade(output, example):
        ...     return output == example["expected"]
        >>> decision = slmgate.gate(new, old, data=rows, scorer=grade, policy={"critical": ["lang:de"]})
        >>> decision.decision, decision.passed
        ('block', False)
        >>> decision.save("report.html")
    """
    with Project(options) as project:
        candidate = project.model(model)
        reference, notes = find_baseline(project, baseline, project.tasks)
        runtimes = RuntimeCheck(project, reference, candidate)
        evidence = gather(
            project,
            reference,
            candidate,
            critical=critical,
            early_stop=early_stop,
            early_pass=early_pass,
            on_use=runtimes.look_at,
        )
        evidence += runtimes.evidence() + Evidence(findings=notes)
        policy = with_critical(project.config.gate, critical)
        return record(
            project, "gate", reference, candidate, evidence, policy, tasks=project.tasks, show_heldout=show_heldout
        )


def gate_models(
    project: Project,
    baseline: Model,
    candidate: Model,
    *,
    critical: Sequence[str] = (),
    early_stop: bool = False,
    show_heldout: bool = False,
) -> GateResult:
    """Gates two open models. It neither reads the ledger nor adds to it, so it cannot allow a promotion."""
    evidence = gather(project, baseline, candidate, critical=critical, early_stop=early_stop)
    decision = decide(evidence, with_critical(project.config.gate, critical), show_heldout=show_heldout)
    return GateResult(decision, evidence.main_pairs)


def gather(
    project: Project,
    baseline: Model,
    candidate: Model,
    *,
    critical: Sequence[str] = (),
    early_stop: bool = False,
    early_pass: bool = False,
    on_use: Callable[[Model], None] = lambda model: None,
) -> Evidence:
    """Runs the project's tasks and every check on two models. Neither model is loaded afterwards."""
    check_policy(project, critical)
    trial = Trial(project, baseline, candidate, critical, on_use)
    with closing(baseline), closing(candidate):
        project.check([baseline, candidate])
        checks = [check(trial) for check in CHECKS]
        evidence = sum((one for one in checks if isinstance(one, Evidence)), Evidence())
        evidence += trial.run(early_stop, early_pass)
        if evidence.stopped:
            return evidence
        return sum((later(evidence) for later in checks if not isinstance(later, Evidence)), evidence)
