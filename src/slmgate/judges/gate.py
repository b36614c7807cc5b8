"""What a gate needs from a task's judges: pairwise scores, calibrations and warnings."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from slmgate.judges import archive
from slmgate.judges.family import kinship
from slmgate.judges.pairwise import judge_runs
from slmgate.judges.scorer import Judge
from slmgate.records import Run
from slmgate.results.decision import Level, Reason
from slmgate.results.judging import Calibration, PassRate
from slmgate.runs.project import Project
from slmgate.runs.tasks import Task
from slmgate.scorers.base import Answer
from slmgate.scorers.text import answer_of

Remark = tuple[Level, str, str]


@dataclass
class JudgedPair:
    """`uncalibrated` says, for each metric that may not gate, why."""

    baseline: Run
    candidate: Run
    calibrations: list[Calibration] = field(default_factory=list)
    uncalibrated: dict[str, str] = field(default_factory=dict)
    reasons: list[Reason] = field(default_factory=list)


def judge_pair(project: Project, task: Task, baseline: Run, candidate: Run) -> JudgedPair:
    pair = JudgedPair(baseline, candidate)
    scoring = project.scoring(task)
    for judge in (scorer for scorer in scoring.asking if isinstance(scorer, Judge)):
        from slmgate.judges.agreement import refusal  # Import NumPy only for tasks with a judge.

        metrics, model = scoring.metrics_of(judge), project.model(judge.settings.model)
        if judge.pairwise:
            runs = judge_runs(judge, model, metrics, pair.baseline, pair.candidate, task.policy.seed)
            pair.baseline, pair.candidate = runs
        remarks = [*_about_the_model(project, judge, candidate), *_about_length(judge, pair)]
        pinned = archive.pin(judge, model.identity)
        if calibration := archive.find(project.config.root, pinned):
            why = refusal(calibration, judge.settings)
            rates = [] if judge.pairwise else list(_pass_rates(calibration, pair, metrics[0]))
            pair.calibrations.append(replace(calibration, task=task.name, refusal=why, pass_rates=rates))
        else:
            why = _never_calibrated(judge, task, archive.changes_since_calibration(project.config.root, pinned))
        if why:
            pair.uncalibrated |= dict.fromkeys(metrics, why)
        pair.reasons += [
            Reason(level=level, rule=rule, task=task.name, metric=metrics[0], message=message)
            for level, rule, message in remarks
        ]
    return pair


def _never_calibrated(judge: Judge, task: Task, changes: list[str]) -> str:
    nearest = f" (the nearest one differs in {', '.join(changes[:5])})" if changes else ""
    command = f"slmgate judge calibrate LABELS --judge {judge.settings.name or task.name}"
    return f"this exact judge has no calibration{nearest}; run `{command}`"


def _pass_rates(calibration: Calibration, pair: JudgedPair, metric: str) -> Iterator[PassRate]:
    from slmgate.judges.agreement import corrected_pass_rate

    for side in ("baseline", "candidate"):
        run: Run = getattr(pair, side)
        if scores := [outcome.scores[metric] for outcome in run.outcomes if metric in outcome.scores]:
            corrected, lo, hi = corrected_pass_rate(sum(scores), len(scores), calibration.confusion)
            yield PassRate(side=side, raw=sum(scores) / len(scores), corrected=corrected, lo=lo, hi=hi)


def _about_the_model(project: Project, judge: Judge, candidate: Run) -> Iterator[Remark]:
    model = project.model(judge.settings.model)
    names = _names(project, model.name), _names(project, candidate.model)
    if candidate.manifest and (sign := kinship(model.identity, names[0], candidate.manifest.model, names[1])):
        message = f"The judge {model.name} and the candidate look like one model family: {sign}."
        yield "warn", "judge-family", f"{message} Judges tend to prefer answers from their own family."
    if model.identity.pinned != "verified":
        level: Level = "warn" if model.identity.pinned == "unpinned" else "note"
        message = f"The weights of the judge {model.name} are {model.identity.pinned}"
        yield level, "unverified-judge", f"{message}, so it may not be the model that was calibrated."


def _names(project: Project, name: str) -> list[str]:
    spec = project.config.models.get(name)
    if spec is None:
        return [name]
    return [name, spec.source, *(str(spec.options.get(key) or "") for key in ("name", "weights", "base"))]


def _about_length(judge: Judge, pair: JudgedPair) -> Iterator[Remark]:
    if (cap := judge.max_chars) is None:
        return
    before, after = (_longer_than(cap, run) for run in (pair.baseline, pair.candidate))
    if before or after:
        message = f"The judge saw only the first {cap} characters of {before} baseline and {after} candidate answers."
        yield "warn" if after > before else "note", "judge-length", message


def _longer_than(cap: int, run: Run) -> int:
    answers = (answer_of(g) for outcome in run.outcomes for g in outcome.generations if len(g.text) > cap)
    return sum(isinstance(answer, Answer) and len(answer.text) > cap for answer in answers)
