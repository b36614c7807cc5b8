"""Where a model, as it is now, stands with every requirement for replacing the baseline, as that is now."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace as replace_fields
from functools import cached_property
from typing import NamedTuple, cast

from msgspec.structs import replace

from slmgate.errors import SlmgateError
from slmgate.gating.check import FAIR, Check
from slmgate.gating.decide import Checklist, by_state
from slmgate.gating.past import with_waiver
from slmgate.gating.scope import Release, Scope, scope_of, trained_on
from slmgate.heldout import masked, protect
from slmgate.ledger.baseline import BASELINE_EDITED, configured_baseline, edited_baseline, has_baseline
from slmgate.ledger.fingerprints import declared_address, fingerprint, log_entry_of, scorers_of, terms_of, training_mark
from slmgate.ledger.history import ModelRecord, Promptings
from slmgate.ledger.next_steps import NextSteps
from slmgate.records import OVERALL, SCORE
from slmgate.results.checklist import Key, Requirement, Status
from slmgate.results.ledger import Entry, Failure, GatedTask
from slmgate.runs.model import Model
from slmgate.runs.options import RunOptions
from slmgate.runs.tasks import Task, prepare_tasks
from slmgate.runs.workspace import Workspace


class Sourced(NamedTuple):
    """A requirement as it stands, with the entry or the failure that its state comes from."""

    requirement: Requirement
    entry: Entry | None = None
    failure: Failure | None = None

    @property
    def is_gated_task(self) -> bool:
        """Whether this is the fairness of a task for which the model's outputs are on record."""
        return self.requirement.check == FAIR and self.entry is not None and self.requirement.task in self.entry.tasks


def _unwaived(item: Sourced) -> Sourced:
    if not item.requirement.waiver:
        return item
    message = "A model cannot be promoted on waivers alone, so at least one task must be gated."
    return Sourced(replace(item.requirement, state="open", waiver=None, tested=False, message=message))


class Candidate:
    """A `model` of a `project`, its entries in the ledger, and what they show of the requirements of these `checks`."""

    def __init__(self, project: Workspace, checks: Sequence[type[Check]], model: Model) -> None:
        self.project, self.model, self._checks = project, model, checks
        self.history = ModelRecord(project, model)
        self.lock = self.history.lock
        self.entries = project.store.entries(self.history.fingerprint)
        self._tasks: dict[str, Task | None] = {}
        self._faults: dict[str, str] = {}
        self._objections: dict[tuple[str, str, bool], str | None] = {}

    def status(self) -> Status:
        """The checklist for a promotion."""
        steps = NextSteps(self.project, self.checklist, self.model, self.entries, has_baseline(self.project))
        requirements = by_state(steps.add_to(item.requirement) for item in self.items)
        named = self.lock.model if self.lock else self.project.config.gate.baseline
        ready = all(one.is_settled for one in requirements)
        return Status(
            model=self.model.name,
            baseline=named or next((entry.baseline for entry in reversed(self.entries)), None),
            ready=ready,
            requirements=requirements,
            next=steps.on_the_model("promote") if ready else next(filter(None, (r.next for r in requirements)), None),
        )

    @cached_property
    def items(self) -> list[Sourced]:
        """Every requirement of every task."""
        listed: dict[Key, Requirement] = {}
        for requirement in (*self._of_unconfigured_work(), *self.checklist.requirements):
            listed.setdefault(requirement.key, requirement)
        if not any(one.task and not one.discovered for one in listed.values()):
            never = Requirement(task=None, check=FAIR, message="It has not been gated, and the config has no task.")
            listed[never.key] = never
        items = {key: self._item(requirement, list(listed.values())) for key, requirement in listed.items()}
        for item in list(items.values()):
            for part in self._open_parts(item):
                items.setdefault(part.key, Sourced(self._waived(part, item.entry), item.entry))
        settled = [self._with_failures(item) for item in items.values()]
        if not any(item.is_gated_task for item in settled):
            settled = [_unwaived(item) if item.requirement.check == FAIR else item for item in settled]
        return [item for item in settled if not (item.requirement.discovered and item.requirement.state == "met")]

    @cached_property
    def checklist(self) -> Checklist:
        config, scopes = self.project.config, []
        for name in config.tasks.keys() - self._logs.keys():
            if task := self.task_of({"task": name}):
                try:
                    scopes.append(scope_of(self.project, task))
                except SlmgateError as error:
                    self._faults[name] = masked(str(error))
        scopes.sort(key=lambda scope: list(config.tasks).index(scope.task))
        promoted = frozenset(score.task for score in self.lock.scores) if self.lock else frozenset()
        release = Release(config, scopes, trained_on(config, self.model), promoted, pools=self._has_fallen())
        return Checklist(self._checks, release, self.history.past(self.baseline, self.promptings, self._counts))

    def _has_fallen(self) -> bool:
        """Whether a gate that still counts saw a task's score fall beyond its bound, though it may have been chance."""
        return any(
            (one.metric, one.slice) == (SCORE, OVERALL)
            and one.task in entry.tasks
            and one.final
            and one.state != "failed"
            and (one.amount or 0) > (one.bound or 0)
            and not self._objection(entry, one.task or "", True)
            for entry in self.entries
            for one in entry.requirements
        )

    def _counts(self, failure: Failure) -> bool:
        is_baseline = self.baseline is None or failure.baseline_fingerprint in (None, self.baseline)
        check = next((check for check in self._checks if check.name == failure.requirement.check), None)
        return is_baseline or self.history.stands_against_any(failure) or not (check and check.needs_baseline)

    @cached_property
    def _logs(self) -> dict[str, Entry]:
        """The configured tasks whose data is a log with no labels, each with its latest shadow."""
        own = ((name, entry) for entry in self.entries for name, gated in entry.tasks.items() if gated.log_entry)
        return {
            name: entry for name, entry in own if name in self.project.config.tasks and not self._edited(entry, name)
        }

    def _other_work(self) -> dict[str, Entry]:
        """The tasks that the model was gated on to their end, or else the last try, each with its latest entry."""
        tried = [
            (one, entry)
            for entry in self.entries
            for one in entry.requirements
            if one.check == FAIR and one.tested and not one.discovered and one.task in entry.tasks
        ]
        current = [(one, entry) for one, entry in tried if not self._objection(entry, one.task or "", True)]
        # A shadow is inconclusive for as long as it waits for labels, which must not hold up other work.
        ended = [
            (one, e)
            for one, e in current
            if one.final and not (e.decision == "inconclusive" and e.tasks[one.task or ""].traffic)
        ]
        return {one.task or "": entry for one, entry in ended or current[-1:] or tried[-1:]}

    def _of_unconfigured_work(self) -> Iterator[Requirement]:
        """A task with no labelled data in the config has the requirements that its latest decision had."""
        latest = self._logs if self.project.config.tasks else self._other_work()
        yield from () if self.project.config.tasks else self._left_out_of(latest)
        for name, entry in latest.items():
            own = (one for one in entry.requirements if one.task == name and not one.discovered)
            yield from (
                Requirement(task=name, check=r.check, metric=r.metric, slice=r.slice, bound=r.bound) for r in own
            )
            scope = Scope(name, self.project.config.gate, set(), set())
            release = replace_fields(self.checklist.release, scopes=[scope])
            yield from (
                one
                for check in self._checks
                if check.underpins
                for one in check.requirements(release)
                if one.task == name
            )

    def _left_out_of(self, gated: dict[str, Entry]) -> Iterator[Requirement]:
        """Without a config, only the lock says what a release is tested on. Less data must not take its place."""
        if not (self.lock and gated) or any(entry.tasks[name].traffic for name, entry in gated.items()):
            return
        promoted = [score for score in self.lock.scores if score.run in self.lock.runs]
        if sum(entry.tasks[name].n for name, entry in gated.items()) < sum(score.n for score in promoted):
            for score in (score for score in promoted if score.task not in gated):
                message = (
                    f"The baseline was promoted on the {score.n:,} examples of {score.task}, and this model was gated "
                    "on fewer. Gate it on that data too, or waive this with `--check fair`."
                )
                yield Requirement(task=score.task, check=FAIR, message=message)

    def _item(self, requirement: Requirement, listed: list[Requirement]) -> Sourced:
        """The best of the latest evidence of each kind. Failures are added later."""
        check = self.checklist.by_name.get(requirement.check)
        latest: dict[tuple[str, bool], Sourced] = {}
        why = self._faults.get(requirement.task or "", requirement.message or "It has not been tested.")
        for entry in self.entries:
            found = self._found(entry, requirement.key)
            if found is None or not found.tested or check is None:
                continue
            if objection := self._objection_to(entry, found, requirement, check):
                why = f"Its {entry.command} does not count, because {objection}."
                continue
            found = self._waived(replace(found, discovered=requirement.discovered), entry)
            unfair = None if check.underpins else self._unsettled_ground(entry, found.task, check.target, listed)
            if found.is_settled and (unfair or not found.final):
                partly = "It holds so far, but a promotion needs a gate on all of the task's examples."
                message = f"It counts once `{unfair}` is settled." if unfair else found.message or partly
                found = replace(found, state="open", message=message, waiver=None, rules=(), amount=None, final=False)
            latest.pop((entry.command, found.final), None)
            latest[entry.command, found.final] = Sourced(found, entry)

        def merit(item: Sourced) -> tuple[bool, ...]:
            is_whole = item.requirement.is_settled and not any(
                not self._waived(p, item.entry).is_settled for p in self._open_parts(item)
            )
            return (
                is_whole,
                item.requirement.is_settled,
                item.requirement.final,
                not item.entry or item.entry.command != "shadow",
            )

        best = max(reversed(latest.values()), key=merit, default=Sourced(replace(requirement, message=why)))
        if best.requirement.state == "open" and not best.requirement.final:
            return best._replace(requirement=self._waived(replace(best.requirement, tested=False, rules=()), None))
        return best

    def _found(self, entry: Entry, key: Key) -> Requirement | None:
        return next((one for one in entry.requirements if one.key == key), None)

    def _open_parts(self, item: Sourced) -> list[Requirement]:
        """What the item's evidence brought up beside it, and left open."""
        own, found = item.requirement, item.entry.requirements if item.entry else []
        parts = (one for one in found if one.discovered and one.tested and one.state == "open")
        return [one for one in parts if one.check == own.check and own.task in (None, one.task) and not own.discovered]

    def _unsettled_ground(
        self, entry: Entry, task: str | None, target: str | None, listed: list[Requirement]
    ) -> str | None:
        """A check that underpins the others on this task and target, and that this entry has not settled."""
        for ground in listed:
            check = self.checklist.by_name.get(ground.check)
            if task and ground.task == task and check and check.underpins and check.target == target:
                found = self._found(entry, ground.key) or ground
                if not self._waived(found, entry).is_settled:
                    return ground.check
        return None

    def _waived(self, requirement: Requirement, entry: Entry | None) -> Requirement:
        baseline = entry.baseline_fingerprint if entry else self.latest_baseline
        return with_waiver(requirement, self.history.waivers(baseline, self.promptings))

    def _with_failures(self, item: Sourced) -> Sourced:
        own = item.requirement
        failures = [one for one in self.checklist.past.failures_of(own.key) if one.id not in own.lifts]
        for failure in failures:
            earlier = with_waiver(
                failure.requirement, self.history.waivers(failure.baseline_fingerprint, self.promptings)
            )
            if earlier.state == "failed":
                return Sourced(self._with_fate(earlier), None, failure)
            if item.requirement.state == "met" or (own.discovered and not own.tested):
                item = Sourced(replace(earlier, discovered=False), item.entry, failure)
        return item

    def _with_fate(self, failed: Requirement) -> Requirement:
        """A failure that no gate can test again says so."""
        scope, tasks = self.checklist.release.scope(failed.task), self.project.config.tasks
        if scope and failed.slice and failed.slice not in scope.slices:
            gone = f"The data has no slice {failed.slice}"
        elif tasks and failed.task and failed.task not in tasks:
            gone = f"The config has no task {failed.task}"
        else:
            return failed
        return replace(failed, message=f"{failed.message} {gone}, so test it under that name again, or waive it.")

    def _objection_to(self, entry: Entry, found: Requirement, wanted: Requirement, check: type[Check]) -> str | None:
        if wanted.bound not in (None, found.bound):
            return "it was held to another limit than the one that the config has now"
        if not self.history.is_current(entry.target):
            return "the target has another address or other settings now"
        is_of_all_tasks = wanted.key[2:] == (SCORE, OVERALL) and wanted.task is None and not wanted.discovered
        if is_of_all_tasks and any(scope.task not in entry.tasks for scope in self.checklist.release.tasks):
            return "it did not run all the tasks"
        if entry.training and self._training not in (None, entry.training):
            return "the training data has changed since"
        names = [found.task] if found.task in entry.tasks else list(entry.tasks)
        return next(filter(None, (self._objection(entry, name or "", check.needs_baseline) for name in names)), None)

    def _objection(self, entry: Entry, name: str, needs_baseline: bool) -> str | None:
        """Why this task of this entry says nothing of the model as it is now."""
        if (key := (entry.id, name, needs_baseline)) not in self._objections:
            against = self._other_baseline(entry, name) if needs_baseline else None
            self._objections[key] = self._edited(entry, name) or against
        return self._objections[key]

    def _edited(self, entry: Entry, name: str) -> str | None:
        gated, config, address = entry.tasks[name], self.project.config, declared_address(self.model)
        if gated.overridden or (name in config.tasks and gated.work != {"task": name}):
            return "it was run with --data, --scorer or --max-tokens in place of the task's own"
        if address and entry.address not in (None, address):
            return "it was run at another address or under another name, and the weights are only declared"
        if gated.log_entry and name in config.tasks:
            return None if gated.log_entry == log_entry_of(config, name, self.model) else "the task has changed since"
        if (task := self.task_now(gated)) is None:
            return None
        if gated.prompting != self.model.prompting(task).sha256:
            return "the prompt, few-shot examples or decoding have changed since"
        if task.dataset.sha256 != gated.dataset_sha256:
            return "the dataset has changed since"
        # Without a configured task, the policy may have been an argument.
        if name in config.tasks and gated.terms != terms_of(task):
            return "it had another policy, or other scorers, schema, variants or cluster, than the config has now"
        if gated.scorers and self._scorers_now(task) not in (None, gated.scorers, gated.scorers_after):
            return "a scorer's code or the episode settings have changed since"
        return None

    def _other_baseline(self, entry: Entry, name: str) -> str | None:
        lock, gated = self.lock, entry.tasks[name]
        if not has_baseline(self.project):
            return None
        is_same = entry.baseline_fingerprint == self.baseline
        prompting = self.promptings.get(name, (None, None))[0] if gated.work == {"task": name} else None
        # A server that is not verified keeps its fingerprint when it is redeployed and promoted again.
        is_stale = lock is not None and lock.pinned != "verified" and entry.time < lock.time
        if not is_same or is_stale or prompting not in (None, gated.baseline_prompting):
            return f"it was against {entry.baseline}, which is not the current baseline, or not as that is now"
        if self._baseline_is_edited and not any(reason.rule == BASELINE_EDITED for reason in entry.reasons):
            return "`gate.baseline` has been changed since"
        return None

    @cached_property
    def _training(self) -> str | None:
        return training_mark(self.checklist.release.training_data)

    @cached_property
    def _baseline_is_edited(self) -> bool:
        return self.lock is not None and bool(edited_baseline(self.project, self.lock, self.model))

    def _scorers_now(self, task: Task) -> str | None:
        """None if it cannot be told, as when a judge is out of reach."""
        with suppress(SlmgateError):
            return scorers_of(self.project.scoring(task).manifest())
        return None

    def task_now(self, gated: GatedTask) -> Task | None:
        """A `gated` task as the config and its files define it today, or None if it cannot be found."""
        return self.task_of(gated.work) if gated.work else None

    def task_of(self, work: dict[str, object]) -> Task | None:
        """The task that the options in `work` name, with all its examples, or None if it cannot be read."""
        if (key := repr(work)) not in self._tasks:
            self._tasks[key] = None
            try:
                task, *_ = prepare_tasks(self.project.config, cast(RunOptions, work | {"split": "all"}))
                self._tasks[key] = task
                protect(task.dataset.examples)
            except SlmgateError as error:
                self._faults[str(work.get("task"))] = str(error)
        return self._tasks[key]

    @cached_property
    def promptings(self) -> Promptings:
        """Today's prompts on the config's tasks, and on the other work that can be found again."""
        works = {
            name: gated.work
            for entry in self.entries
            for name, gated in entry.tasks.items()
            if gated.work and not gated.overridden
        }
        works |= {name: {"task": name} for name in self.project.config.tasks}
        found = {}
        for name, work in works.items():
            if name not in self._logs and (task := self.task_of(work)):
                promoted = self.lock.promptings.get(name) if self.lock else None
                old = self._configured.prompting(task) if self._configured else promoted
                found[name] = (old.sha256 if old else None, self.model.prompting(task).sha256)
        return found

    @cached_property
    def baseline(self) -> str | None:
        """The fingerprint of the project's baseline. Without one, any model may have been the baseline."""
        if self.lock:
            return self.lock.fingerprint
        if (named := self.project.config.gate.baseline) is None:
            return None
        if self._configured:
            return fingerprint(self._configured)
        # It is out of reach, so it is known by its name.
        return next((e.baseline_fingerprint for e in reversed(self.entries) if e.baseline == named), None)

    @property
    def latest_baseline(self) -> str | None:
        """The project's baseline or, if it has none, the model that this one was last compared with."""
        return self.baseline or next((entry.baseline_fingerprint for entry in reversed(self.entries)), None)

    @cached_property
    def _configured(self) -> Model | None:
        """The config's baseline, unless a lock overrules it or it cannot be reached."""
        with suppress(SlmgateError):
            if not self.lock and (model := configured_baseline(self.project)) and model.identity:
                return model
        return None
