"""`sweep`: builds a ladder of quantizations, and finds the smallest that passes."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Unpack

from msgspec.structs import replace

from slmgate.config.device import DeviceSpec
from slmgate.devices.building.build import build
from slmgate.devices.building.quantize import FILE_TYPES, TENSOR_TYPES, known_type
from slmgate.devices.lane import DeviceLane
from slmgate.devices.resources import measure_resources
from slmgate.errors import UsageError
from slmgate.progress import log
from slmgate.records import OVERALL
from slmgate.release.preflight import check_policy
from slmgate.results.decision import Decision
from slmgate.results.sweep import Rung, Sweep
from slmgate.runs.model import Model
from slmgate.runs.options import RunOptions
from slmgate.runs.project import Project
from slmgate.runs.sources import find_model

LADDER = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0", "Q3_K_M", "Q2_K")
_LAYERS = ("output", "embedding")
_PROMPT_OPTIONS = ("chat_template", "template_args", "context")
_MOST_TIMED_REQUESTS = 5


def sweep(
    checkpoint: str | Path,
    *,
    quantizations: Sequence[str] = (),
    reference: str | Path | None = None,
    output: str | Path | None = None,
    imatrix: str | Path | None = None,
    llama_cpp: str | Path | None = None,
    critical: Sequence[str] = (),
    **options: Unpack[RunOptions],
) -> Sweep:
    """Gates every build against `reference`, or else the F16 build. Name one as `Q4_0` or `Q4_0:output=Q8_0`."""
    recipes = {
        name: _recipe(name) for name in ([quantizations] if isinstance(quantizations, str) else quantizations) or LADDER
    }
    with Project(options) as project:
        check_policy(project, critical)
        stem = Path(checkpoint).absolute().name.removesuffix(".gguf")
        folder = Path(output) if output else project.config.root / "sweep"

        def built(source: str | Path, name: str, **recipe: Any) -> str:
            path = folder / f"{stem}.{name.translate(str.maketrans(':,=', '..-'))}.gguf"
            return build(source, output=path, llama_cpp=llama_cpp, config=options.get("config"), **recipe).path

        full = built(checkpoint, "F16", quantization="F16")
        paths = {name: built(full, name, imatrix=imatrix, **recipe) for name, recipe in recipes.items()}
        baseline = project.model(reference) if reference else _opened(project, checkpoint, "F16", full)
        models = {name: _opened(project, checkpoint, name, path) for name, path in paths.items()}
        project.generate_ahead([baseline, *models.values()])
        spec, rungs = _brief(project.config.device), []
        for name, model in models.items():
            rungs.append(_rung(name, paths[name], DeviceLane(project, baseline, model, spec), critical, project, spec))
            log.info("%s: %s.", name, rungs[-1].decision)
        rungs.sort(key=lambda rung: -Path(rung.path).stat().st_size)
        smallest = next((rung for rung in reversed(rungs) if rung.passes), None)
        return Sweep(
            checkpoint=str(checkpoint),
            reference=baseline.name,
            reference_resources=measure_resources(baseline, project.tasks, spec),
            rungs=rungs,
            smallest=smallest.quantization if smallest else None,
            proven=bool(smallest and smallest.proven),
        )


def _recipe(name: str) -> dict[str, str]:
    kind, _, overrides = name.partition(":")
    recipe = {"quantization": known_type(kind, FILE_TYPES)}
    for override in filter(None, overrides.split(",")):
        layer, _, own = override.partition("=")
        if layer not in _LAYERS:
            raise UsageError(f"{name}: after the colon go output=TYPE or embedding=TYPE, as in Q4_0:output=Q8_0.")
        recipe[f"{layer}_type"] = known_type(own, TENSOR_TYPES)
    return recipe


def _opened(project: Project, checkpoint: str | Path, name: str, path: str) -> Model:
    """A build takes over what the config says of its checkpoint's prompts and training data."""
    _, source, source_place = find_model(project.config, str(checkpoint))
    _, spec, place = find_model(project.config, path)
    prompts = {key: value for key, value in source.options.items() if key in _PROMPT_OPTIONS}
    spec = replace(spec, tasks=source.tasks, training_data=source.training_data, options=prompts | spec.options)
    return project.open_model(name, spec, source_place if source.tasks else place)


def _brief(spec: DeviceSpec) -> DeviceSpec:
    """The slow measurements are made only for a budget that needs them."""
    budgets = spec.budgets
    needs_logits = budgets.max_kl is not None or budgets.min_top_token_agreement is not None
    return replace(
        spec,
        noise_examples=0,
        context_examples=0,
        timed_requests=min(spec.timed_requests, _MOST_TIMED_REQUESTS),
        divergence_examples=spec.divergence_examples if needs_logits else 0,
        sustained_seconds=0 if budgets.min_sustained_ratio is None else spec.sustained_seconds,
    )


def _rung(name: str, path: str, lane: DeviceLane, critical: Sequence[str], project: Project, spec: DeviceSpec) -> Rung:
    decision = lane.decide("sweep", lane.gather(critical), critical)
    rows = [row for row in decision.rows if row.critical]
    passes = decision.decision in ("pass", "warn")
    return Rung(
        quantization=name,
        path=path,
        decision=decision.decision,
        passes=passes,
        proven=passes and decision.proven and not any(reason.rule == "underpowered" for reason in decision.reasons),
        reasons=decision.reasons,
        rows=rows,
        agreement=_agreement(decision),
        resources=decision.resources or measure_resources(lane.candidate, project.tasks, spec),
    )


def _agreement(decision: Decision) -> float | None:
    whole = [one for one in decision.agreement or () if (one.slice, one.field) == (OVERALL, None)]
    return fmean([one.rate for one in whole], [one.n for one in whole]) if whole else None
