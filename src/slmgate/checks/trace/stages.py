"""A stage as the result shows it: its inspection and its step, put together."""

from itertools import islice
from statistics import fmean

from msgspec.structs import replace

from slmgate.checks.device.agreement import first_differences, said
from slmgate.checks.trace.causes import faults, likely_cause
from slmgate.checks.trace.inspection import Inspection
from slmgate.checks.trace.steps import Hop
from slmgate.records import SCORE, Outcome, Run
from slmgate.results.decision import Reason
from slmgate.results.trace import ChangedAnswer, Stage, Status
from slmgate.runs.model import Model

_DIFFERENCES_SHOWN, _ANSWERS_SHOWN = 3, 2


def first_stage(name: str, model: Model, step: Hop | None) -> Stage:
    if step is None:
        return Stage(name=name, kind=str(model.spec.backend), status="start")
    runs = [pair.baseline for pair in step.pairs]
    return Stage(name=name, kind=_kind(model), status="start", scores=_scores(runs), runs=[run.id for run in runs])


def later_stage(name: str, model: Model, seen: Inspection, before: Inspection, step: Hop | None) -> Stage:
    """Each stage's files are compared with the first's, so a fault counts only where the one `before` lacks it."""
    earlier = {(fault.kind, fault.detail) for fault in before.faults}
    causes = [fault for fault in seen.faults if (fault.kind, fault.detail) not in earlier]
    weights = seen.weights.found if seen.weights and seen.weights.found.tensors else None
    status: Status = "harm" if causes else "inconclusive"
    stage = Stage(name=name, kind=str(model.spec.backend), status=status, causes=causes, weights=weights)
    stage = replace(stage, kept=weights.kept if weights else None)
    if step is None:
        return stage
    runs, reasons = [pair.candidate for pair in step.pairs], _reasons(step)
    blocks = any(reason.level == "block" for reason in reasons)
    causes = causes or faults(step, seen.settled, knows_weights=stage.kept is not None)
    status = "changed" if step.beyond_noise else "sound"
    differences = (one for pair in step.greedy_pairs if pair.task in step.tasks for one in first_differences(pair))
    return replace(
        stage,
        kind=_kind(model),
        status="harm" if causes or blocks else "inconclusive" if reasons else status,
        task=next(iter(step.tasks), None),
        scores=_scores(runs),
        runs=[run.id for run in runs],
        causes=causes or ([likely_cause(step, seen.weights.rounded_in if seen.weights else None)] if blocks else []),
        rows=step.rows,
        reasons=reasons,
        agreement=step.agreement,
        noise_floor=step.noise_floor,
        first_differences=list(islice(differences, _DIFFERENCES_SHOWN)),
        doctor=step.diagnosis,
    )


def _reasons(step: Hop) -> list[Reason]:
    reasons = list(step.reasons)
    least = step.tracer.project.config.device.budgets.min_agreement
    if least is not None and step.agreement and step.agreement.rate < least and step.beyond_noise:
        message = f"{step.agreement.rate:.1%} of the outputs are identical, and `min_agreement` is {least:.1%}."
        reasons.insert(0, Reason(level="block", rule="agreement", message=message))
    if step.decision.stopped == "smoke" and not step.blocks:
        message = "The smoke task fails in the stage before too, so the other tasks were not compared."
        reasons.append(Reason(level="inconclusive", rule="smoke", message=message))
    return reasons


def changed_answers(step: Hop) -> list[ChangedAnswer]:
    """Two answers that differ, from the task that broke. Those that lost the most come first."""

    def loss(both: tuple[Outcome, Outcome]) -> float:
        return both[1].scores.get(SCORE, 0) - both[0].scores.get(SCORE, 0)

    found = []
    for pair in sorted(
        (one for one in step.pairs if one.task in step.tasks), key=lambda one: step.tasks.index(one.task)
    ):
        shown = (both for place, both in enumerate(pair.outcomes) if pair.is_quotable(place))
        for old, new in sorted((both for both in shown if all(side.generations for side in both)), key=loss):
            before, after = (said(side.generations[0]) or side.generations[0].error or "" for side in (old, new))
            if before != after:
                example = new.example
                asked = {"task": pair.task, "id": example.id, "input": example.input, "expected": example.expected}
                found.append(ChangedAnswer(**asked, before=before, after=after))
    return found[:_ANSWERS_SHOWN]


def _scores(runs: list[Run]) -> dict[str, float | None]:
    scores = {run.task: [outcome.scores[SCORE] for outcome in run.outcomes if SCORE in outcome.scores] for run in runs}
    return {task: fmean(values) if values else None for task, values in scores.items()}


def _kind(model: Model) -> str:
    identity, quantization = model.identity, model.identity.quantization or {}
    bits = quantization.get("bits_per_weight")
    precision = quantization.get("name") or (f"{bits:.3g} bits" if bits else identity.settings.get("dtype"))
    return ", ".join(filter(None, [identity.backend, "adapter" if identity.adapter_sha256 else precision]))
