"""`trace`: checks what was made from a fine-tune against it, cheapest evidence first, and can mend the result."""

from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Unpack

from msgspec.structs import replace

from slmgate.backends.checkpoint import Checkpoint
from slmgate.checks.shadow.sheet import check_sheet
from slmgate.checks.trace import telling, work
from slmgate.checks.trace.answers import ByAgreement, ByGolds, Examiner, GoldsTellNothingError, has_golds
from slmgate.checks.trace.chain import earlier_stages
from slmgate.checks.trace.inspection import FineTune, Inspection, files_of, inspect, is_ollama
from slmgate.checks.trace.mending import CannotMendError, Mended, Mender, check_target
from slmgate.checks.trace.stages import changed_answers, first_stage, later_stage
from slmgate.checks.trace.steps import Hop, Tracer
from slmgate.config.arguments import verb
from slmgate.errors import MissingExtraError, SlmgateError, UsageError
from slmgate.gating.scope import checked_scopes
from slmgate.progress import log
from slmgate.records import OVERALL
from slmgate.results.trace import Cause, Fixed, Outcome, Stage, Trace
from slmgate.runs.doctor import compare_prompts, probe_requests
from slmgate.runs.model import Model
from slmgate.runs.options import ModelLike, RunOptions
from slmgate.runs.sources import find_model
from slmgate.runs.workspace import Workspace


@verb
def trace(
    *models: ModelLike,
    training_data: str | Path | None = None,
    base: str | Path | None = None,
    fix: str | Path | None = None,
    sheet: str | Path | None = None,
    answers: bool = True,
    llama_cpp: str | Path | None = None,
    show_heldout: bool = False,
    **options: Unpack[RunOptions],
) -> Trace:
    """Finds out whether an export broke a fine-tune, and in which step: by its files, its weights and its answers.

    Args:
        models: The fine-tune, and then what was made from it, in order. Or one model that `build` made.
        training_data: The training file, if `data` holds other inputs.
        base: The base of a full fine-tune, or of an adapter whose config does not lead to it.
        fix: Where to write a mended copy of the last model, which is then traced too.
        sheet: Where to write the answers that differ, if there are no golds. Its labels are read first.
        answers: Whether to run the models. Files and weights alone can find a fault, but never clear an export.
        llama_cpp: Your own llama.cpp checkout, for whatever has to be built.
        show_heldout: Whether the result may quote held-out examples.
        options: The inputs, as for `gate`. `data` needs no golds.

    Example:
        >>> slmgate.trace("prod", "fixed", "next").first_bad
        'next'
    """
    if not models:
        raise UsageError("Name the fine-tune and its export, or one model that `slmgate build` made.")
    if sheet:
        check_sheet(Path(sheet))
    with Workspace(options) as project, ExitStack() as cleanup:
        chain = [project.model_here(model) for model in models]
        if len(chain) == 1:
            chain = [*earlier_stages(project, chain[0], llama_cpp), *chain]
        names = [model.name for model in chain[: -len(models)]]
        given = zip(models, chain[-len(models) :], strict=True)
        names += [str(name) if isinstance(name, str | Path) and "://" not in str(name) else m.name for name, m in given]
        chain[0], base_folder = work.with_base(project, chain[0], base)
        if fix:
            check_target(Path(fix), [*map(files_of, chain), base_folder], files_of(chain[-1]))

        tuned, notes = work.find_fine_tune(project, chain[0], base_folder, training_data), list[str]()
        if tuned:
            tuned, notes = work.with_form_settled(tuned, chain[-1], may_run=answers)
        project.tasks = work.tasks_for(project, tuned)
        tuned = work.with_probes(tuned, chain[-1], project.tasks) if tuned else None
        case = _Case(project, tuned, answers, Path(sheet) if sheet else None, notes, cleanup)
        found, causes = case.examine(chain, names, offers_fix=not fix)
        return _mended(case, chain, found, causes, Path(fix), llama_cpp) if fix else found


@dataclass
class _Case:
    """What the trace of a chain and that of its mended copy share. Without its files, there is no `tuned`."""

    project: Workspace
    tuned: FineTune | None
    may_run: bool
    sheet: Path | None
    notes: list[str]
    cleanup: ExitStack

    def examine(self, chain: list[Model], names: list[str], *, offers_fix: bool) -> tuple[Trace, list[Cause]]:
        """The trace, and all that is wrong with its last stage. With --target, that is the last model on the device."""
        if target := self.project.options.get("target"):
            chain, names = [*chain, self.project.on_target(chain[-1], target)], [*names, f"{names[-1]} on {target}"]
        seen = [Inspection(), *(inspect(self.tuned, stage) if self.tuned else Inspection() for stage in chain[1:])]
        faults = [fault for one in seen for fault in one.faults]
        steps, whole, obstacle = self._answers(chain, faults)
        stages = [first_stage(names[0], chain[0], steps[0] if steps else None)]
        for place in range(1, len(chain)):
            step = steps[place - 1] if steps else None
            stages.append(later_stage(names[place], chain[place], seen[place], seen[place - 1], step))
        inputs = work.inputs_of(self.project, self.tuned)
        bad = next((place for place, stage in enumerate(stages) if stage.status == "harm"), None)
        shown = steps[bad - 1] if bad and steps else whole
        found = Trace(
            outcome=_outcome(stages, whole, inputs),
            first_bad=names[bad] if bad else None,
            inputs=inputs,
            task=next(iter(shown.tasks), None) if shown else None,
            stages=stages,
            rows=whole.rows if whole else [],
            reasons=whole.reasons if whole else [],
            agreement=whole.agreement if whole else None,
            requirements=whole.requirements if whole else [],
            changed=changed_answers(shown) if shown else [],
            warnings=seen[-1].warnings,
        )
        causes = [*seen[-1].faults, *(one for stage in stages for one in stage.causes if one not in faults)]
        labels = len(whole.decision.shadow.next) if whole and whole.decision.shadow else 0
        suggested = _path_for(chain[-1], seen[-1]) if offers_fix and self.tuned else None
        next_steps = [*telling.next_steps(found, causes, suggested, labels, str(self.sheet) if self.sheet else None)]
        notes = [*self.notes, *(note for one in seen if one.weights for note in one.weights.notes)]
        notes += [*(_inherited(steps[0]) if steps else ()), *telling.notes_on(found)]
        if obstacle and bad:
            notes.append(f"No answers were compared. {obstacle}")
        elif obstacle:
            next_steps.append(obstacle)
        told = replace(
            found,
            summary=telling.summary(found, max(task.policy.unproven_limit(OVERALL) for task in self.project.tasks)),
            evidence=[*telling.evidence(found, seen[bad or -1])],
            notes=[*dict.fromkeys(notes)],
            next=next_steps,
        )
        return told, causes

    def _answers(self, chain: list[Model], faults: list[Cause]) -> tuple[list[Hop], Hop | None, str | None]:
        """Each step and the whole chain. If the models cannot be run, what stands in the way."""
        if not self.may_run:
            return [], None, None if faults else "Run this again without --no-answers."
        tasks = self.project.tasks
        try:
            for model in chain:
                with closing(model):  # A runner loads its model to report its identity.
                    _ = model.identity
            if faults:
                log.info("%s A few answers will show what that does.", faults[0].message)
            return *self._steps([self._first(chain[0]), *chain[1:]], briefly=bool(faults)), None
        except SlmgateError as error:
            if faults or (self.tuned and isinstance(error, MissingExtraError)):
                return [], None, str(error).replace("This model needs", "Running the models needs")
            raise
        finally:
            self.project.tasks = tasks

    def _first(self, model: Model) -> Model:
        return work.as_trained(self.project, self.tuned) if self.tuned else model

    def _steps(self, chain: list[Model], *, briefly: bool) -> tuple[list[Hop], Hop]:
        project, is_bare = self.project, work.data_file(self.project) is not None
        judge: Examiner | None = None
        if has_golds(project):
            checked_scopes(project)
            project.check(chain)
            try:
                (judge := ByGolds(project, may_stop=is_bare)).read(chain[0], chain[-1], briefly=briefly)
            except GoldsTellNothingError:
                judge = None
                self.notes.append(f"{chain[0].name} seldom matches a gold, so the answers were judged by agreement.")
        if judge is None:
            (judge := ByAgreement(project, self.sheet, self.cleanup)).read(chain[0], chain[-1], briefly=briefly)
        wants_noise = not is_bare or project.config.device.budgets.min_agreement is not None
        tracer = Tracer(judge, probe_requests(chain[0], project.tasks), measures_noise=wants_noise)
        for model in dict.fromkeys([chain[-1], *chain] if is_bare else chain):
            tracer.visit(model)
        steps = [Hop(tracer, old, new) for old, new in pairwise(chain)]
        whole = Hop(tracer, chain[0], chain[-1]) if len(steps) > 1 else steps[0]
        for step in (*steps, whole):
            _ = step.reasons, step.noise_floor  # while the project's tasks are still the examples that were read
        return steps, whole


def _outcome(stages: list[Stage], whole: Hop | None, inputs: work.Inputs) -> Outcome:
    if any(stage.status == "harm" for stage in stages):
        return "harm"
    if whole and whole.blocks:
        return "cumulative"
    # A step need not rule out a drop by itself, once the whole chain has.
    is_open = any(reason.rule not in ("unproven", "needs-labels") for stage in stages for reason in stage.reasons)
    return "inconclusive" if not whole or whole.reasons or is_open or inputs == "built-in" else "sound"


def _inherited(first: Hop) -> list[str]:
    own = first.tracer.prompts[first.old]
    findings = compare_prompts(first.tracer.probes, own, own).findings
    already = [f"Already in {first.old.name}: {first.named(reason.message)}" for reason in first.inherited]
    return [one.message for one in findings] + already


def _path_for(artifact: Model, seen: Inspection) -> str | None:
    if is_ollama(artifact):
        return "fixed.Modelfile"
    return None if seen.files is None else "fixed" if isinstance(seen.files, Checkpoint) else "fixed.gguf"


def _mended(
    case: _Case, chain: list[Model], found: Trace, causes: list[Cause], path: Path, llama_cpp: str | Path | None
) -> Trace:
    """The trace with its `fixed`. A sound artifact is copied as it is, so that a script can always ship `path`."""
    project, artifact, causes = case.project, chain[-1], [*causes, *found.warnings]
    fixed = None
    try:
        if case.tuned is None:
            raise CannotMendError(f"{chain[0].name} is no checkpoint or GGUF on this machine.")
        if not causes and found.outcome != "sound":
            raise CannotMendError("No fault was found to mend.")
        mender = Mender(
            case.tuned, artifact, files_of(artifact), causes, project.config.store_folder / "trace", llama_cpp
        )
        for mended in mender.attempts(path):
            fixed = _traced(case, chain[0], artifact, mended, path)
            if fixed.outcome == "sound":
                break
    except CannotMendError as error:
        return replace(found, fix_asked=True, next=[*found.next, f"{path} was not written. {error}"])
    return replace(found, fix_asked=True, fixed=fixed, next=[])


def _traced(case: _Case, source: Model, artifact: Model, mended: Mended, path: Path) -> Fixed:
    if mended.spec is None:
        summary = f"{path} was not traced, since its weights are not on this machine. Create the model, and trace that."
        return Fixed(path=str(path), changes=mended.changes, outcome="inconclusive", summary=summary)
    project, spec = case.project, mended.spec
    spec = spec if spec.backend else find_model(project.config, spec.source)[1]
    arguments = {key: value for key, value in artifact.spec.options.items() if key == "template_args"}
    spec = replace(spec, tasks=artifact.spec.tasks, options=spec.options | arguments)
    log.info("Tracing %s.", path)
    chain = [source, project.open_model(str(path), spec, artifact.place)]
    again, _ = case.examine(chain, [source.name, str(path)], offers_fix=False)
    told = {key: getattr(again, key) for key in ("outcome", "summary", "evidence", "notes", "next")}
    return Fixed(path=str(path), changes=mended.changes, **told)
