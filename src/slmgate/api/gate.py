"""`gate`: may this model replace the baseline?"""

from typing import Unpack

from slmgate.checks.releases import hearing_of
from slmgate.checks.runtimes import RuntimeDoctor
from slmgate.config.arguments import verb
from slmgate.gating.evidence import Evidence
from slmgate.gating.trial import Trial
from slmgate.ledger.baseline import find_baseline
from slmgate.results.decision import Decision
from slmgate.runs.options import ModelLike, RunOptions
from slmgate.runs.workspace import Workspace


@verb
def gate(
    model: ModelLike,
    baseline: ModelLike | None = None,
    *,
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
    with Workspace(options) as project:
        candidate = project.model(model)
        reference, notes = find_baseline(project, baseline, project.tasks, candidate)
        hearing, runtimes = hearing_of(project, reference, candidate), RuntimeDoctor(project, reference, candidate)
        checklist = hearing.checklist
        trial = Trial(
            project,
            reference,
            candidate,
            checklist.release,
            lock=hearing.history.lock,
            early_stop=early_stop,
            early_pass=early_pass,
            waivers=checklist.past.waivers,
            on_use=runtimes.look_at,
        )
        return hearing.record("gate", checklist.gather(trial) + runtimes.evidence() + Evidence(facts=[*notes]))
