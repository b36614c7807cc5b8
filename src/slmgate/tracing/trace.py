"""`trace`: compares each stage of a chain with the one before, and names the first that does harm."""

from collections.abc import Sequence
from contextlib import closing
from itertools import islice, pairwise
from pathlib import Path
from statistics import fmean
from typing import Literal, Unpack

from slmgate.config.arguments import verb
from slmgate.devices.agreement import first_differences
from slmgate.errors import UsageError
from slmgate.records import SCORE, Run
from slmgate.release.preflight import check_policy
from slmgate.results.decision import Reason
from slmgate.results.trace import Stage, Status, Trace
from slmgate.runs.doctor import compare_prompts, probe_requests
from slmgate.runs.model import Model
from slmgate.runs.options import ModelLike, RunOptions
from slmgate.runs.project import Project
from slmgate.tracing.causes import faults, likely_cause
from slmgate.tracing.chain import earlier_stages
from slmgate.tracing.steps import Step, Tracer

_DIFFERENCES_SHOWN = 3


@verb
def trace(
    *models: ModelLike,
    critical: Sequence[str] = (),
    llama_cpp: str | Path | None = None,
    show_heldout: bool = False,
    **options: Unpack[RunOptions],
) -> Trace:
    """Finds the step that made a model worse: the merge, the export, the quantization or the server.

    Args:
        models: The stages in order. Or one model that `build` made, or a server of one: its record gives the chain.
        critical: Slices that may block, beside those of the policy.
        llama_cpp: Your own llama.cpp checkout, for the stages that have to be built again.
        show_heldout: Whether the result may quote held-out examples.
        options: The work to run, as for `gate`.

    Example:
        >>> slmgate.trace("prod", "fixed", "next").first_bad
        'next'
    """
    if not models:
        raise UsageError("Name the stages in order, or one model that `slmgate build` made.")
    with Project(options) as project:
        check_policy(project, critical)
        chain = [project.model(model) for model in models]
        _pin(chain)
        if len(chain) == 1:
            _pin(chain := [*earlier_stages(project, chain[0], llama_cpp), *chain])
        project.check(chain)
        tracer = Tracer(project, probe_requests(chain[0], project.tasks), critical, show_heldout)
        for model in dict.fromkeys(chain):
            tracer.visit(model)
        steps = [Step(tracer, old, new) for old, new in pairwise(chain)]
        whole = Step(tracer, chain[0], chain[-1]) if len(steps) > 1 else steps[0]
        names = [model.name for model in chain[: -len(models)]]
        given = zip(models, chain[-len(models) :], strict=True)
        names += [str(name) if isinstance(name, str | Path) and "://" not in str(name) else m.name for name, m in given]
        stages = [_first_stage(names[0], steps[0]), *map(_later_stage, names[1:], steps)]
        return Trace(
            outcome=_outcome(stages, whole),
            first_bad=next((stage.name for stage in stages if stage.status == "harm"), None),
            stages=stages,
            rows=whole.rows,
            reasons=whole.reasons,
            notes=_notes(steps[0]),
        )


def _pin(chain: list[Model]) -> None:
    for model in chain:
        with closing(model):  # A runner loads its model to report its identity.
            _ = model.identity


def _outcome(stages: list[Stage], whole: Step) -> Literal["sound", "harm", "cumulative", "inconclusive"]:
    statuses = {stage.status for stage in stages}
    if "harm" in statuses:
        return "harm"
    if whole.blocks:
        return "cumulative"
    return "inconclusive" if "inconclusive" in statuses or whole.reasons else "sound"


def _first_stage(name: str, step: Step) -> Stage:
    runs = [pair.baseline for pair in step.pairs]
    return Stage(name=name, kind=_kind(step.old), status="start", scores=_scores(runs), runs=[run.id for run in runs])


def _later_stage(name: str, step: Step) -> Stage:
    runs, causes, reasons = [pair.candidate for pair in step.pairs], faults(step), _reasons(step)
    blocks = any(reason.level == "block" for reason in reasons)
    status: Status = "changed" if step.beyond_noise else "sound"
    status = "harm" if causes or blocks else "inconclusive" if reasons else status
    differences = (one for pair in step.greedy_pairs for one in first_differences(pair, step.tracer.show_heldout))
    return Stage(
        name=name,
        kind=_kind(step.new),
        status=status,
        scores=_scores(runs),
        runs=[run.id for run in runs],
        causes=causes or ([likely_cause(step)] if blocks else []),
        rows=step.rows,
        reasons=reasons,
        agreement=step.agreement,
        noise_floor=step.noise_floor,
        first_differences=list(islice(differences, _DIFFERENCES_SHOWN)),
        doctor=step.diagnosis,
    )


def _reasons(step: Step) -> list[Reason]:
    reasons = list(step.reasons)
    least = step.tracer.project.config.device.budgets.min_agreement
    if least is not None and step.agreement and step.agreement.rate < least and step.beyond_noise:
        message = f"{step.agreement.rate:.1%} of the outputs are identical, and `min_agreement` is {least:.1%}."
        reasons.insert(0, Reason(level="block", rule="agreement", message=message))
    if step.decision.stopped and not step.blocks:
        message = "The smoke task fails in the stage before too, so the other tasks were not compared."
        reasons.append(Reason(level="inconclusive", rule="smoke", message=message))
    return reasons


def _notes(first: Step) -> list[str]:
    own = first.tracer.prompts[first.old]
    findings = compare_prompts(first.tracer.probes, own, own).findings
    return [one.message for one in findings] + [f"Already in {first.old.name}: {r.message}" for r in first.inherited]


def _scores(runs: list[Run]) -> dict[str, float | None]:
    scores = {run.task: [outcome.scores[SCORE] for outcome in run.outcomes if SCORE in outcome.scores] for run in runs}
    return {task: fmean(values) if values else None for task, values in scores.items()}


def _kind(model: Model) -> str:
    identity, quantization = model.identity, model.identity.quantization or {}
    bits = quantization.get("bits_per_weight")
    precision = quantization.get("name") or (f"{bits:.3g} bits" if bits else identity.settings.get("dtype"))
    return ", ".join(filter(None, [identity.backend, "adapter" if identity.adapter_sha256 else precision]))
