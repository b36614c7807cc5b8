"""`sweep`: builds a ladder of quantizations, and finds the smallest that passes."""

import copy
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Unpack

from msgspec.structs import replace

from slmgate.config.arguments import verb
from slmgate.config.device import DeviceSpec
from slmgate.devices.ladder import Ladder, Variant
from slmgate.devices.lane import DeviceLane
from slmgate.devices.resources import measure_resources
from slmgate.progress import log
from slmgate.records import OVERALL
from slmgate.release.preflight import check_policy
from slmgate.results.decision import Decision
from slmgate.results.sweep import Confirmation, Rung, Sweep
from slmgate.runs.model import Model
from slmgate.runs.options import RunOptions
from slmgate.runs.project import Project
from slmgate.runs.tasks import build_task

LADDER = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0", "Q3_K_M", "Q2_K")
_MOST_TIMED_REQUESTS = 5
_INCURABLE = ("budget", "contamination")


@verb
def sweep(
    checkpoint: str | Path,
    *,
    quantizations: Sequence[str] = (),
    reference: str | Path | None = None,
    output: str | Path | None = None,
    imatrix: str | Path | None = None,
    llama_cpp: str | Path | None = None,
    critical: Sequence[str] = (),
    remedies: bool = True,
    **options: Unpack[RunOptions],
) -> Sweep:
    """Finds the smallest GGUF build that passes the gate and the budgets, and confirms it on the held-out split.

    Args:
        checkpoint: A name from the config, a folder, a Hub id, an adapter or an F16 GGUF.
        quantizations: The builds to try, such as `Q4_0`, `Q4_0:output=Q8_0` or `Q4_0:imatrix`. The default is seven.
        reference: What each build is gated against. The default is the F16 build.
        output: The folder for the builds. The default is `sweep`.
        imatrix: An importance matrix from llama-imatrix, for all the builds.
        llama_cpp: Your own llama.cpp checkout.
        critical: Slices that may block, beside those of the policy.
        remedies: Whether to try an importance matrix and 8-bit outer layers on the builds that are blocked.
        options: What to run, and how. See `RunOptions`.

    Example:
        >>> found = slmgate.sweep("model.F16.gguf", quantizations=["Q8_0"], limit=1, max_tokens=1)
        >>> [rung.quantization for rung in found.rungs]
        ['Q8_0']
    """
    names = ([quantizations] if isinstance(quantizations, str) else quantizations) or LADDER
    for name in names:
        Variant.parse(name)
    with Project(options) as project:
        check_policy(project, critical)
        folder = Path(output).absolute() if output else project.config.root / "sweep"
        ladder = Ladder(project, checkpoint, folder, Path(imatrix).absolute() if imatrix else None, llama_cpp)
        search = _Search(project, ladder, project.model(reference) if reference else ladder.full, critical)
        search.try_builds(names)
        if remedies:
            search.try_remedies()
        chosen = search.confirmed_choice()
        return Sweep(
            checkpoint=str(checkpoint),
            reference=search.baseline.name,
            reference_resources=measure_resources(search.baseline, project.tasks, search.spec),
            rungs=sorted(search.rungs.values(), key=lambda rung: -_size(rung)),
            smallest=chosen.quantization if chosen else None,
            proven=bool(chosen and chosen.proven),
        )


class _Search:
    def __init__(self, project: Project, ladder: Ladder, baseline: Model, critical: Sequence[str]) -> None:
        self.baseline, self.spec = baseline, _brief(project.config.device)
        self.rungs: dict[str, Rung] = {}
        self._project, self._ladder, self._critical = project, ladder, critical
        self._models: dict[str, Model] = {}

    def try_builds(self, names: Sequence[str]) -> None:
        paths = {name: self._ladder.build(name).path for name in names}
        models = {name: self._ladder.open(name, path) for name, path in paths.items()}
        self._project.generate_ahead([self.baseline, *models.values()])
        for name, model in models.items():
            self._add(model, paths[name])

    def try_remedies(self) -> None:
        """Only a build that would be smaller than the best so far is worth the time."""
        for blocked in sorted(filter(_is_curable, self.rungs.values()), key=_size):
            for name in self._ladder.cures(blocked.quantization) if self._would_win(_size(blocked)) else ():
                built = self._ladder.build(name)
                if built.sha256 in {model.identity.weights_sha256 for model in self._models.values()}:
                    log.info("%s is the same file as a build that was tried.", name)
                elif (
                    not self._would_win(built.size_bytes)
                    or self._add(self._ladder.open(name, built.path), built.path, blocked.quantization).passes
                ):
                    break

    def confirmed_choice(self) -> Rung | None:
        """The smallest build that passes, on the held-out split too if there is one that took no part in the choice."""
        heldout = _heldout(self._project)
        for rung in sorted((rung for rung in self.rungs.values() if rung.passes), key=_size):
            if heldout is None:
                return rung
            again = self._judge(heldout, self._models[rung.quantization], rung.path)
            log.info("%s on the held-out split: %s.", rung.quantization, again.decision)
            confirmation = Confirmation(decision=again.decision, reasons=again.reasons, rows=again.rows)
            if again.passes:
                self.rungs[rung.quantization] = rung = replace(rung, heldout=confirmation)
                return rung
            failed = replace(rung, heldout=confirmation, decision=again.decision, passes=False, proven=False)
            self.rungs[rung.quantization] = failed
        return None

    def _would_win(self, size: int) -> bool:
        return all(size < _size(rung) for rung in self.rungs.values() if rung.passes)

    def _add(self, model: Model, path: str, remedy_for: str | None = None) -> Rung:
        self._models[model.name] = model
        self.rungs[model.name] = rung = replace(self._judge(self._project, model, path), remedy_for=remedy_for)
        log.info("%s: %s.", model.name, rung.decision)
        return rung

    def _judge(self, project: Project, model: Model, path: str) -> Rung:
        lane = DeviceLane(project, self.baseline, model, self.spec)
        decision = lane.decide("sweep", lane.gather(self._critical), self._critical)
        passes = decision.decision in ("pass", "warn")
        return Rung(
            quantization=model.name,
            path=path,
            decision=decision.decision,
            passes=passes,
            proven=passes and decision.proven and not any(reason.rule == "underpowered" for reason in decision.reasons),
            reasons=decision.reasons,
            rows=[row for row in decision.rows if row.critical],
            agreement=_agreement(decision),
            resources=decision.resources or measure_resources(model, project.tasks, self.spec),
        )


def _size(rung: Rung) -> int:
    return Path(rung.path).stat().st_size


def _is_curable(rung: Rung) -> bool:
    """No cure makes a build smaller or faster."""
    rules = {reason.rule for reason in rung.reasons if reason.level == "block"}
    return bool(rules) and rules.isdisjoint(_INCURABLE)


def _heldout(project: Project) -> Project | None:
    """The project with the held-out examples of the tasks that ran on their dev split alone."""
    limit = project.options.get("limit") or (project.suite.limit if project.suite else None)
    unseen = [t for t in project.tasks if t.split == "dev" and any(e.split == "heldout" for e in t.dataset.examples)]
    if not unseen:
        return None
    other = copy.copy(project)
    other.tasks = [build_task(project.config, t.name, t.spec, t.dataset, "heldout", limit) for t in unseen]
    return other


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


def _agreement(decision: Decision) -> float | None:
    whole = [one for one in decision.agreement or () if (one.slice, one.field) == (OVERALL, None)]
    return fmean([one.rate for one in whole], [one.n for one in whole]) if whole else None
