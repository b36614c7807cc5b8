"""`sweep`: builds a ladder of quantizations, and finds the smallest that passes."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from msgspec.structs import replace

from slmgate.checks.device.ladder import Ladder, Variant
from slmgate.checks.device.lane import DeviceLane
from slmgate.checks.device.resources import measure_resources, size_of
from slmgate.checks.device.targets import on_each, overall_agreement, targets_for
from slmgate.config.arguments import verb
from slmgate.config.device import DeviceSpec
from slmgate.errors import OutOfMemoryError
from slmgate.gating.scope import checked_scopes
from slmgate.progress import log
from slmgate.results.decision import Decision, Reason
from slmgate.results.device import Resources
from slmgate.results.sweep import Confirmation, Rung, Sweep
from slmgate.runs.model import Model
from slmgate.runs.options import RunOptions
from slmgate.runs.tasks import build_task
from slmgate.runs.workspace import Workspace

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
    remedies: bool = True,
    **options: Unpack[RunOptions],
) -> Sweep:
    """Finds the smallest GGUF build that passes the gate and the budgets, and confirms it on the held-out split.

    The builds run on the `target` in the options, or else on every target that the config lists, or else here.

    Args:
        checkpoint: A name from the config, a folder, a Hub id, an adapter or an F16 GGUF.
        quantizations: The builds to try, such as `Q4_0`, `Q4_0:output=Q8_0` or `Q4_0:imatrix`. The default is seven.
        reference: What each build is gated against. The default is the F16 build.
        output: The folder for the builds. The default is `sweep`.
        imatrix: An importance matrix from llama-imatrix, for all the builds.
        llama_cpp: Your own llama.cpp checkout.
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
    with Workspace(options) as project:
        checked_scopes(project)
        folder = Path(output).absolute() if output else project.config.root / "sweep"
        ladder = Ladder(project, checkpoint, folder, Path(imatrix).absolute() if imatrix else None, llama_cpp)
        search = _Search(project, ladder, project.model_here(reference) if reference else ladder.full)
        search.try_builds(names)
        if remedies:
            search.try_remedies()
        chosen = search.confirmed_choice()
        return Sweep(
            checkpoint=str(checkpoint),
            reference=search.baseline.name,
            reference_resources=search.resources_here(search.baseline),
            rungs=sorted(search.rungs.values(), key=lambda rung: -_size(rung)),
            smallest=chosen.quantization if chosen else None,
            proven=bool(chosen and chosen.proven),
        )


class _Search:
    def __init__(self, project: Workspace, ladder: Ladder, baseline: Model) -> None:
        self.baseline, self._targets = baseline, targets_for(project, ladder.full)
        self.spec = _brief(project.config.device, self._targets)
        self.rungs: dict[str, Rung] = {}
        self._project, self._ladder = project, ladder
        self._models: dict[str, Model] = {}

    def try_builds(self, names: Sequence[str]) -> None:
        paths = {name: self._ladder.build(name).path for name in names}
        models = {name: self._ladder.open(name, path) for name, path in paths.items()}
        self._project.generate_ahead([self.baseline, *(() if self._targets else models.values())])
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

    def resources_here(self, model: Model) -> Resources:
        """In a sweep for targets this is only the `model`'s size, since this machine's speed says nothing of theirs."""
        if self._targets:
            return size_of(model, "it was not run on the target")
        return measure_resources(model, self._project.tasks, self.spec)

    def _would_win(self, size: int) -> bool:
        return all(size < _size(rung) for rung in self.rungs.values() if rung.passes)

    def _add(self, model: Model, path: str, remedy_for: str | None = None) -> Rung:
        self._models[model.name] = model
        self.rungs[model.name] = rung = replace(self._judge(self._project, model, path), remedy_for=remedy_for)
        log.info("%s: %s.", model.name, rung.decision)
        return rung

    def _judge(self, project: Workspace, model: Model, path: str) -> Rung:
        def run(target: str | None) -> Decision:
            lane = DeviceLane(project, self.baseline, model, self.spec, target)
            return lane.decide("sweep", lane.gather())

        try:
            decision = on_each(project, self._targets, run) if self._targets else run(None)
        except OutOfMemoryError as error:
            return Rung(
                quantization=model.name,
                path=path,
                decision="block",
                passes=False,
                proven=False,
                reasons=[Reason(level="block", rule="budget", message=str(error))],
                rows=[],
                agreement=None,
                resources=self.resources_here(model),
            )
        passes = decision.decision in ("pass", "warn")
        return Rung(
            quantization=model.name,
            path=path,
            decision=decision.decision,
            passes=passes,
            proven=passes and decision.proven and not any(reason.rule == "underpowered" for reason in decision.reasons),
            reasons=decision.reasons,
            rows=[row for row in decision.rows if row.critical],
            agreement=overall_agreement(decision.agreement),
            resources=decision.resources or self.resources_here(model),
            targets=decision.targets,
        )


def _size(rung: Rung) -> int:
    return Path(rung.path).stat().st_size


def _is_curable(rung: Rung) -> bool:
    """No cure makes a build smaller or faster."""
    rules = {reason.rule for reason in rung.reasons if reason.level == "block"}
    return bool(rules) and rules.isdisjoint(_INCURABLE)


def _heldout(project: Workspace) -> Workspace | None:
    """The project with the held-out examples of the tasks that ran on their dev split alone."""
    limit = project.options.get("limit") or (project.suite.limit if project.suite else None)
    unseen = [t for t in project.tasks if t.split == "dev" and any(e.split == "heldout" for e in t.dataset.examples)]
    if not unseen:
        return None
    other = copy.copy(project)
    other.tasks = [build_task(project.config, t.name, t.spec, t.dataset, "heldout", limit) for t in unseen]
    return other


def _brief(spec: DeviceSpec, targets: list[str]) -> DeviceSpec:
    """The slow measurements are made only for a budget that needs them."""
    budgets = {key for target in (None, *targets) for key in spec.budgets_on(target)}
    needs_logits = "max_kl" in budgets or "min_top_token_agreement" in budgets
    return replace(
        spec,
        noise_examples=0,
        context_examples=0,
        timed_requests=min(spec.timed_requests, _MOST_TIMED_REQUESTS),
        divergence_examples=spec.divergence_examples if needs_logits else 0,
        sustained_seconds=spec.sustained_seconds if "min_sustained_ratio" in budgets else 0,
    )
