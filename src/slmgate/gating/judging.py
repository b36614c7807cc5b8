"""What a gate needs from a task's judges: pairwise scores, calibrations and warnings."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace as replace_fields

from msgspec.structs import replace

from slmgate.gating.comparison import Comparison
from slmgate.gating.evidence import Evidence
from slmgate.gating.pairwise import Flips, judge_runs
from slmgate.records import OVERALL, Identity, Outcome, Run
from slmgate.results.decision import Level, Reason
from slmgate.results.judging import Calibration, PassRate
from slmgate.runs.tasks import Task
from slmgate.runs.workspace import Workspace
from slmgate.scorers.base import Answer
from slmgate.scorers.judge import archive
from slmgate.scorers.judge.agreement import corrected_pass_rate, refusal
from slmgate.scorers.judge.scorer import Judge, judged_text
from slmgate.scorers.text import answer_of
from slmgate.stats.intervals import wilson

Remark = tuple[Level, str, str]
# A judge that flips this much more often than it did in its calibration is guessing.
_MORE_FLIPS = 0.2


def judged(project: Workspace, task: Task, comparison: Comparison) -> Evidence:
    """A `comparison` of one of the `project`'s tasks, with what the `task`'s judges say and are worth."""
    scoring, facts = project.scoring(task), list[object]()
    for judge in (scorer for scorer in scoring.asking if isinstance(scorer, Judge)):
        metrics, model, flips = scoring.metrics_of(judge), project.model_here(judge.settings.model), None
        if judge.pairwise:
            old, new, flips = judge_runs(
                judge, model, metrics, comparison.baseline, comparison.candidate, task.policy.seed
            )
            comparison = replace_fields(comparison, baseline=old, candidate=new)

        pinned = archive.pin(judge, model.identity)
        if calibration := archive.find(project.config.root, pinned):
            why = refusal(calibration, judge.settings)
            rates = [] if judge.pairwise else list(_pass_rates(calibration, comparison, metrics[0]))
            facts.append(replace(calibration, task=task.name, refusal=why, pass_rates=rates))
        else:
            why = _never_calibrated(judge, task, archive.changes_since_calibration(project.config.root, pinned))
        if why:
            comparison = replace_fields(comparison, uncalibrated=comparison.uncalibrated | dict.fromkeys(metrics, why))

        remarks = [*_about_the_model(project, judge, comparison.candidate), *_about_length(judge, comparison)]
        remarks += _about_flips(flips, calibration) if flips and calibration and not why else []
        gates = any(map(comparison.is_gated, metrics))
        facts += [
            Reason(
                level=level if gates or level == "note" else "warn",
                rule=rule,
                task=task.name,
                metric=metrics[0],
                message=message,
            )
            for level, rule, message in remarks
        ]
    return Evidence([comparison], facts)


def _about_flips(flips: Flips, calibration: Calibration) -> Iterator[Remark]:
    """A verdict that flips with the order counts as a tie, so a judge that cannot tell would pass any model."""
    usual = 1 - (calibration.consistent.rate if calibration.consistent else 1)
    if wilson(flips.flipped, flips.contests)[0] > usual + _MORE_FLIPS:
        message = (
            f"the judge changed its verdict with the order of the answers on {flips.flipped:,} of {flips.contests:,} "
            f"pairs, against {usual:.0%} in its calibration. It cannot tell these answers apart."
        )
        yield "inconclusive", "judge-unsure", message


def _never_calibrated(judge: Judge, task: Task, changes: list[str]) -> str:
    nearest = f" (the nearest one differs in {', '.join(changes[:5])})" if changes else ""
    command = f"slmgate judge calibrate LABELS --judge {judge.settings.name or task.name}"
    return f"this exact judge has no calibration{nearest}; run `{command}`"


def _pass_rates(calibration: Calibration, comparison: Comparison, metric: str) -> Iterator[PassRate]:
    for side in ("baseline", "candidate"):
        run: Run = getattr(comparison, side)
        if scores := [outcome.scores[metric] for outcome in run.outcomes if metric in outcome.scores]:
            corrected, lo, hi = corrected_pass_rate(sum(scores), len(scores), calibration.confusion)
            yield PassRate(side=side, raw=sum(scores) / len(scores), corrected=corrected, lo=lo, hi=hi)


def _about_the_model(project: Workspace, judge: Judge, candidate: Run) -> Iterator[Remark]:
    model = project.model_here(judge.settings.model)
    names = _names(project, model.name), _names(project, candidate.model)
    if candidate.manifest and (sign := kinship(model.identity, names[0], candidate.manifest.model, names[1])):
        message = f"the judge {model.name} and the candidate look like one model family: {sign}."
        yield "warn", "judge-family", f"{message} Judges tend to prefer answers from their own family."
    if model.identity.pinned != "verified":
        level: Level = "warn" if model.identity.pinned == "unpinned" else "note"
        message = f"the weights of the judge {model.name} are {model.identity.pinned}"
        yield level, "unverified-judge", f"{message}, so it may not be the model that was calibrated."


def _names(project: Workspace, name: str) -> list[str]:
    spec = project.config.models.get(name)
    if spec is None:
        return [name]
    return [name, spec.source, *(str(spec.options.get(key) or "") for key in ("name", "weights", "base"))]


def _about_length(judge: Judge, comparison: Comparison) -> Iterator[Remark]:
    if (cap := judge.max_chars) is None:
        return
    before, after = (_longer_than(cap, run) for run in (comparison.baseline, comparison.candidate))
    if not (before or after):
        return
    message = f"the judge saw only the first {cap} characters of {before} baseline and {after} candidate answers."
    unseen = sum(_differ_only_after(cap, old, new) for old, new in comparison.outcomes)
    if unseen > comparison.policy.bounds(OVERALL)[0] * len(comparison.outcomes):
        yield "inconclusive", "judge-length", f"{message} In {unseen:,} examples it did not see where they differ."
    else:
        yield "warn" if after > before else "note", "judge-length", message


def _differ_only_after(cap: int, old: Outcome, new: Outcome) -> bool:
    for generations in zip(old.generations, new.generations, strict=False):
        first, second = (judged_text(one) if isinstance(one, Answer) else "" for one in map(answer_of, generations))
        if first != second and first[:cap] == second[:cap]:
            return True
    return False


def _longer_than(cap: int, run: Run) -> int:
    answers = (answer_of(g) for outcome in run.outcomes for g in outcome.generations if len(g.text) > cap)
    return sum(isinstance(answer, Answer) and len(answer.text) > cap for answer in answers)


_FAMILIES = re.compile(
    r"(?<![a-z])(?:tiny|code)?(llama(?![-._]?(?:cpp|server))|qwen|gemma|mistral|phi(?![a-z])|smollm|granite|olmo|falcon"
    r"|deepseek|gpt|claude|gemini|glm|internlm|minicpm|lfm|exaone|nemotron|stablelm|pythia)"
)
_OTHER_NAMES = re.compile(r"mixtral|ministral|codestral|magistral")


def kinship(judge: Identity, judge_names: Iterable[str], other: Identity, other_names: Iterable[str]) -> str | None:
    """The evidence that the two share a family. A fine-tune keeps its base's tokenizer and template even if renamed."""
    shared = {"weights_sha256": "weights", "tokenizer_sha256": "tokenizer", "chat_template": "chat template"}
    for field, part in shared.items():
        if getattr(judge, field) and getattr(judge, field) == getattr(other, field):
            return f"they have the same {part}"
    families = _families(judge_names) & _families(other_names)
    return f"both are named {min(families)}" if families else None


def _families(names: Iterable[str]) -> set[str]:
    last_parts = (re.split(r"[/\\]", name.lower().rstrip("/"))[-1] for name in names)
    return {family for part in last_parts for family in _FAMILIES.findall(_OTHER_NAMES.sub("mistral", part))}
