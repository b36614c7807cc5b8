"""Makes a decision in the light of the earlier ones, and adds it to the ledger."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from slmgate.config.policy import LIST_KEYS
from slmgate.data.variants import originals
from slmgate.errors import SlmgateError
from slmgate.gating.check import Check
from slmgate.gating.comparison import Comparison
from slmgate.gating.decide import Checklist, comparisons_for
from slmgate.gating.evidence import Evidence
from slmgate.gating.past import dataset_of, failing_outputs, with_waiver
from slmgate.gating.scope import Release
from slmgate.heldout import is_revealed
from slmgate.ledger.baseline import has_baseline
from slmgate.ledger.files import add_failures, file_name
from slmgate.ledger.fingerprints import declared_address, fingerprint, log_entry_of, scorers_of, terms_of, training_mark
from slmgate.ledger.history import ModelRecord, Promptings
from slmgate.ledger.next_steps import NextSteps
from slmgate.records import OVERALL, SCORE, digest
from slmgate.results.checklist import Requirement
from slmgate.results.decision import Decision, Reason
from slmgate.results.ledger import Entry, Failure, Failures, GatedTask
from slmgate.runs.model import Model
from slmgate.runs.running import now
from slmgate.runs.scoring import scoring_for
from slmgate.runs.tasks import Task
from slmgate.runs.workspace import Workspace
from slmgate.scorers.loading import is_function
from slmgate.wording import count


class Hearing:
    """One candidate against one baseline, with all that the ledger holds on them.

    Args:
        project: The project whose ledger it is.
        checks: The checks.
        release: What they name their requirements from.
        baseline: The baseline.
        candidate: The candidate.
        tasks: The tasks that will be run. They let `status` see later edits.
    """

    def __init__(
        self,
        project: Workspace,
        checks: Sequence[type[Check]],
        release: Release,
        baseline: Model,
        candidate: Model,
        tasks: Sequence[Task] = (),
    ) -> None:
        self.project, self.baseline, self.candidate = project, baseline, candidate
        self._checks, self._release, self._tasks = checks, release, {task.name: task for task in tasks}

    def again(self) -> "Hearing":
        """The same hearing with the ledger read anew, for a decision that is made long after it began."""
        return Hearing(
            self.project, self._checks, self._release, self.baseline, self.candidate, [*self._tasks.values()]
        )

    @cached_property
    def history(self) -> ModelRecord:
        return ModelRecord(self.project, self.candidate)

    @cached_property
    def _baseline_fingerprint(self) -> str:
        lock = self.history.lock  # The source of a run id or a pack is its first run.
        return lock.fingerprint if lock and self.baseline.spec.source in lock.runs else fingerprint(self.baseline)

    @cached_property
    def _promptings(self) -> Promptings:
        sides = (self.baseline, self.candidate)
        return {name: (sides[0].prompting(t).sha256, sides[1].prompting(t).sha256) for name, t in self._tasks.items()}

    @cached_property
    def checklist(self) -> Checklist:
        past = self.history.past(self._baseline_fingerprint, self._promptings, self._is_own)
        return Checklist(self._checks, self._release, past)

    def _is_own(self, failure: Failure) -> bool:
        """Whether this comparison can test a failure again."""
        check = next((check for check in self._checks if check.name == failure.requirement.check), None)
        return failure.baseline_fingerprint in (None, self._baseline_fingerprint) or not (
            check and check.needs_baseline
        )

    def record(
        self,
        command: str,
        evidence: Evidence,
        *,
        any_baseline: bool = False,
        traffic: str | None = None,
        target: str | None = None,
    ) -> Decision:
        """Decides, and stores the decision and its failures.

        Args:
            command: The command that decides, such as "gate".
            evidence: What it has gathered. Its runs need manifests.
            any_baseline: Whether its failures stand whatever the project's baseline is.
            traffic: The log that the evidence is from, if it is not from the tasks' own examples.
            target: The listed target that the candidate ran on.
        """
        entry = Entry(
            id="",
            time=now(),
            command=command,
            decision="inconclusive",
            candidate=self.candidate.name,
            baseline=self.baseline.name,
            candidate_fingerprint=self.history.fingerprint,
            baseline_fingerprint=self._baseline_fingerprint,
            tasks={one.task: self._gated(one, traffic) for one in evidence.main},
            address=declared_address(self.candidate),
            training=training_mark(self._release.training_data),
            target=self.history.targets[target] if target else None,
        )
        tries, notes = _heldout_tries(self.project, entry)
        decision, found = self.checklist.judge(evidence + Evidence(facts=[*notes, *self._reminders()]))
        decision = replace(decision, command=command, heldout_tries=tries)
        decision_id = digest([decision, entry.candidate_fingerprint, is_revealed()])[:16]
        found = [replace(one, decision=decision_id) if one.tested else one for one in found]
        entry = _completed(replace(entry, id=decision_id, requirements=found), decision)

        steps = NextSteps(self.project, self.checklist, self.candidate, [entry], has_baseline(self.project))
        listed = (
            replace(one, decision=one.decision or decision_id) if one.tested else one for one in decision.requirements
        )
        requirements, status = list(map(steps.add_to, listed)), steps.on_the_model("status")
        decision = replace(decision, id=decision_id, requirements=requirements, status_command=status)
        store, failures = self.project.store, self._failures(entry, evidence, any_baseline)
        with store.transaction():
            store.add_decision(entry, decision)
            if failures.failures or failures.lifted:
                add_failures(
                    self.project.config.root, store, self.history.weights, file_name(entry.time, failures), failures
                )
        return decision

    def _reminders(self) -> Iterator[Reason]:
        """The failures against other models that `promote` will hold against this one."""
        history = self.history
        for failure in history.past(None, self._promptings, history.stands_against_any).standing:
            earlier = with_waiver(failure.requirement, history.waivers(failure.baseline_fingerprint, self._promptings))
            if not (self._is_own(failure) or earlier.waiver):
                message = (
                    f"An earlier failure (decision {earlier.decision}) still stands, so `promote` will refuse this "
                    f"model. It found: {earlier.message}"
                )
                yield Reason(
                    level="warn", rule=earlier.rules[0], task=earlier.task, message=message, standing=earlier.decision
                )

    def _failures(self, entry: Entry, evidence: Evidence, any_baseline: bool) -> Failures:
        standing = {failure.id: failure for failure in self.checklist.past.standing}
        failed = [
            self._failure(entry, one, evidence, any_baseline) for one in entry.requirements if one.state == "failed"
        ]
        known = {_content(failure) for failure in standing.values()}
        # Evidence under a flag or a looser bound lifts a failure only for as long as it counts itself.
        is_plain = not (
            self.project.config.overrides.keys() - LIST_KEYS or any(t.overridden for t in entry.tasks.values())
        )
        lifted = [id for one in entry.requirements for id in one.lifts if standing[id].requirement.bound == one.bound]
        return Failures(
            failures=[one for one in failed if _content(one) not in known], lifted=lifted if is_plain else []
        )

    def _failure(self, entry: Entry, requirement: Requirement, evidence: Evidence, any_baseline: bool) -> Failure:
        comparisons = comparisons_for(requirement, evidence)
        on_outputs = self.checklist.by_name[requirement.check].rests_on_outputs
        failure = Failure(
            id="",
            requirement=requirement,
            model=entry.candidate,
            time=entry.time,
            fingerprint=entry.candidate_fingerprint,
            baseline_fingerprint=entry.baseline_fingerprint,
            any_baseline=any_baseline,
            promptings={task: both for task, both in self._promptings.items() if requirement.task in (None, task)},
            configured=requirement.task in self.project.config.tasks,
            dataset=dataset_of(comparisons),
            outputs=failing_outputs(requirement, comparisons) if on_outputs else "",
            target=entry.target,
        )
        return replace(failure, id=digest(failure)[:16])

    def _gated(self, comparison: Comparison, traffic: str | None) -> GatedTask:
        old, new, task = comparison.baseline.manifest, comparison.candidate.manifest, self._tasks.get(comparison.task)
        assert old and new
        gated = GatedTask(
            run=new.run_id,
            baseline_run=old.run_id,
            dataset_sha256=new.dataset_sha256,
            split=new.selection.split,
            n=len(originals(comparison.candidate.outcomes)),
            prompting=new.prompting.sha256,
            baseline_prompting=old.prompting.sha256,
            scorers=scorers_of(new.scorers),
            terms=None,
            work=None,
            heldout=any(outcome.example.split == "heldout" for outcome in comparison.candidate.outcomes),
            traffic=traffic,
        )
        if task is None:
            return gated
        config, options = self.project.config, self.project.options
        is_named = task.name in config.tasks and (options.get("task") is not None or options.get("data") is None)
        gated = replace(
            gated,
            terms=terms_of(task),
            work={"task": task.name} if is_named else _data_options(self.project),
            overridden=is_named and any(options.get(flag) is not None for flag in ("data", "scorer", "max_tokens")),
        )
        if any(map(is_function, task.spec.scorers)):
            with suppress(SlmgateError):  # A log has no golds to grade.
                gated = replace(gated, scorers_after=scorers_of(scoring_for(task, self.project.model_here).manifest()))
        if traffic is None:
            return gated
        gated = replace(gated, dataset_sha256=task.dataset.sha256, scorers=None)
        if is_named and config.place.path(task.spec.data).resolve() == Path(traffic).resolve():
            return replace(gated, log_entry=log_entry_of(config, task.name, self.candidate))
        with suppress(SlmgateError):
            return replace(gated, scorers=scorers_of(self.project.scoring(task).manifest())) if is_named else gated
        return gated


def _content(failure: Failure) -> str:
    """Equal for two failures that say the same, whenever they were found."""
    requirement = replace(failure.requirement, decision=None, message="")
    return digest(replace(failure, id="", time="", model="", requirement=requirement))


def _data_options(project: Workspace) -> dict[str, Any] | None:
    """What makes the same task of a file again. Values that were passed from Python cannot be stored."""
    data, scorer = project.options.get("data"), project.options.get("scorer")
    if not (isinstance(data, str | Path) and isinstance(scorer, str | None)) or data in project.config.values:
        return None
    reference = str(Path(data).absolute() if Path(data).exists() else data)
    return {"data": reference, "scorer": scorer, "max_tokens": project.options.get("max_tokens")}


def _heldout_tries(project: Workspace, entry: Entry) -> tuple[int | None, list[Reason]]:
    """Each candidate that is tried on a held-out split makes it less held out."""
    if (name := next((name for name, task in entry.tasks.items() if task.heldout), None)) is None:
        return None, []

    def tried(one: Entry) -> set[tuple[str, str | None]]:
        return {(one.candidate_fingerprint, t.prompting) for own, t in one.tasks.items() if own == name and t.heldout}

    others = set().union(*map(tried, project.store.entries())) - tried(entry)
    message = (
        f"{name}: {count(len(others), 'other candidate')} had been tried on the held-out split before this one. "
        "Each further candidate makes it more likely that a pass is luck."
    )
    return len(others), [Reason(level="note", rule="heldout-tries", task=name, message=message)] if others else []


def _completed(entry: Entry, decision: Decision) -> Entry:
    rows = {row.task: row for row in decision.rows if (row.metric, row.slice) == (SCORE, OVERALL)}
    scored = {
        name: replace(task, score=rows[name].candidate, baseline_score=rows[name].baseline)
        for name, task in entry.tasks.items()
        if name in rows
    }
    return replace(
        entry,
        decision=decision.decision,
        tasks=entry.tasks | scored,
        reasons=[replace(reason, examples=()) for reason in decision.reasons if reason.level != "note"],
        open_drop=decision.open_drop,
        proven=decision.proven,
        shows_heldout=is_revealed() and any(task.heldout for task in entry.tasks.values()),
    )
