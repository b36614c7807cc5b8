"""`bisect`: finds where an ordered list of checkpoints turns bad."""

from pathlib import Path
from typing import Literal, Unpack

from slmgate.checks.releases import brought_by, gate_models
from slmgate.config.arguments import verb
from slmgate.errors import UsageError
from slmgate.gating.evidence import Evidence
from slmgate.progress import log
from slmgate.records import OVERALL, SCORE
from slmgate.results.decision import Decision, Reason
from slmgate.results.history import Bisection, Probe
from slmgate.runs.options import RunOptions
from slmgate.runs.workspace import Workspace
from slmgate.settings import suggest
from slmgate.wording import movement

Judgement = tuple[Literal["good", "bad", "unknown"], list[str]]


@verb
def bisect(
    *models: str | Path,
    metric: str | None = None,
    slice: str | None = None,
    **options: Unpack[RunOptions],
) -> Bisection:
    """Finds the first bad checkpoint, on the assumption that every one after it is bad too.

    A checkpoint is bad if the gate blocks it against the first one.

    Args:
        models: The checkpoints in order, starting with a good one.
        metric: Call a checkpoint bad only if this metric regresses.
        slice: Call a checkpoint bad only if this slice regresses.
        options: What to run, and how. See `RunOptions`.

    Example:
        >>> slmgate.bisect("prod", "fixed", "next").first_bad
        'next'
    """
    names = list(map(str, models))
    if len(set(names)) < max(2, len(names)):
        raise UsageError("Name at least two models in order, each once, with a good one first.")
    row = (metric or SCORE, slice or OVERALL) if metric or slice else None
    probes: dict[int, Probe] = {}
    with Workspace(options) as project:
        opened = [project.model(name) for name in names]
        if row:
            _check_row(project, *row)
        while (place := _next(probes, len(names))) is not None:
            decision, evidence = gate_models(project, opened[0], opened[place])
            if row and not decision.stopped:
                verdict, why = _by_row(evidence, *row)
            else:
                inherited = gate_models(project, opened[0], opened[0])[0].reasons if not decision.passed else []
                verdict, why = _by_gate(decision, inherited)
            runs = decision.candidate.runs
            probes[place] = Probe(position=place + 1, model=names[place], verdict=verdict, why=why, runs=runs)
            log.info("%s is %s.", names[place], verdict)
    good, bad = _bounds(probes, len(names))
    suspects = names[good + 1 : bad + 1]
    found = bad == good + 1 < len(names)
    return Bisection(
        result="found" if found else "inconclusive" if suspects else "all-good",
        first_bad=names[bad] if found else None,
        last_good=names[good],
        suspects=suspects,
        models=names,
        probes=list(probes.values()),
    )


def _bounds(probes: dict[int, Probe], count: int) -> tuple[int, int]:
    """The last index known to be good, and the first known to be bad (or `count` if none is)."""
    good = max((place for place, probe in probes.items() if probe.verdict == "good"), default=0)
    return good, min((place for place, probe in probes.items() if probe.verdict == "bad"), default=count)


def _next(probes: dict[int, Probe], count: int) -> int | None:
    """Picks the last checkpoint until one is bad, then the middle one. Checkpoints with no verdict are skipped."""
    good, bad = _bounds(probes, count)
    aim = count if bad == count else (good + bad) / 2
    untried = (place for place in range(good + 1, bad) if place not in probes)
    return min(untried, key=lambda place: abs(place - aim), default=None)


def _check_row(project: Workspace, metric: str, slice: str) -> None:
    metrics = {name for task in project.tasks for name in project.scoring(task).metrics}
    slices = {OVERALL, *(name for task in project.tasks for example in task.examples for name in example.slices)}
    for flag, name, known in (("--metric", metric, metrics), ("--slice", slice, slices)):
        if name not in known:
            raise UsageError(f"{flag}: the selected tasks have no {name!r}. {suggest(name, known)}")


def _by_gate(decision: Decision, inherited: list[Reason]) -> Judgement:
    """A floor that the good checkpoint also misses would make every checkpoint look bad."""
    reasons = brought_by(decision, inherited)
    if blocks := [reason.message for reason in reasons if reason.level == "block"]:
        return "bad", blocks
    if reasons:
        return "unknown", [reason.message for reason in reasons]
    return "good", [reason.message for reason in decision.reasons if reason.rule in ("regression", "canary")]


def _by_row(evidence: Evidence, metric: str, slice: str) -> Judgement:
    found = [
        f for f in evidence.results if f.comparison.role == "task" and (f.row.metric, f.row.slice) == (metric, slice)
    ]
    if fallen := [movement(f.row) for f in found if f.regressed]:
        return "bad", fallen
    if not found or any(f.row.missing for f in found):
        return "unknown", [f"Not every example in {slice} has {metric} on both sides."]
    return "good", [movement(f.row) for f in found]
