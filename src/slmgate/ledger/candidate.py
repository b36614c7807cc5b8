"""What the ledger says of a model as it is now, against the baseline as it is now."""

from contextlib import suppress
from functools import cached_property
from typing import cast

from slmgate.errors import SlmgateError
from slmgate.gating.waivers import with_waiver
from slmgate.ledger.baseline import configured_baseline
from slmgate.ledger.fingerprints import fingerprint, policy_hash, scorers_of, terms_of
from slmgate.ledger.lock import read_lock
from slmgate.ledger.reading import entries
from slmgate.ledger.standing import DEVICE_COMMANDS, LOGGED, Refusal, as_found, standing_refusals
from slmgate.ledger.waivers import read_waivers, waivers_for
from slmgate.results.decision import Reason
from slmgate.results.ledger import Entry, GatedTask
from slmgate.runs.model import Model
from slmgate.runs.options import RunOptions
from slmgate.runs.project import Project
from slmgate.runs.tasks import Task, prepare_tasks


class Candidate:
    """A model, its entries in the ledger, and which of them still count."""

    def __init__(self, project: Project, model: Model) -> None:
        self.project, self.model = project, model
        self.lock = read_lock(project)
        self.entries = entries(project.store, model)
        self._waivers = read_waivers(project.config.root)
        self._tasks: dict[str, Task | None] = {}

    def task_now(self, gated: GatedTask) -> Task | None:
        """A gated task as the config and its files define it today, or None if it cannot be found."""
        return self.task_of(gated.work) if gated.work else None

    def task_of(self, work: dict[str, object]) -> Task | None:
        if (key := repr(work)) not in self._tasks:
            self._tasks[key] = None
            with suppress(SlmgateError):
                self._tasks[key] = prepare_tasks(self.project.config, cast(RunOptions, work | {"split": "all"}))[0]
        return self._tasks[key]

    def has_same_prompt(self, gated: GatedTask) -> bool:
        """Whether the model would get the prompt that it was gated with. With no task to look at, that is assumed."""
        task = self.task_now(gated)
        return task is None or gated.prompting in (None, self.model.prompting(task).sha256)

    def is_against_baseline(self, entry: Entry, name: str) -> bool:
        """Whether this task of the entry was compared with today's baseline, under the baseline's own prompt."""
        gated, lock = entry.tasks[name], self.lock
        if lock:
            # A server that is not verified keeps its fingerprint when it is redeployed and promoted again.
            by_time = entry.baseline_fingerprint is None or lock.pinned != "verified"
            same = (
                entry.baseline_fingerprint == lock.fingerprint
                if entry.baseline_fingerprint
                else entry.baseline == lock.model
            )
            prompting = lock.promptings.get(name) if gated.work and not gated.overridden else None
            same_prompt = prompting is None or gated.baseline_prompting in (None, prompting.sha256)
            return same and same_prompt and not (by_time and entry.time < lock.time)
        if (named := self.project.config.gate.baseline) is None:
            return True
        if self._baseline is None or entry.baseline_fingerprint is None:
            return entry.baseline == named
        task = None if gated.overridden else self.task_now(gated)
        same_prompt = task is None or gated.baseline_prompting == self._baseline.prompting(task).sha256
        return entry.baseline_fingerprint == fingerprint(self._baseline) and same_prompt

    def change_since(self, entry: Entry, name: str) -> str | None:
        """What the config or its files have changed in this task of the entry, apart from the prompts."""
        gated, config = entry.tasks[name], self.project.config
        if (task := self.task_now(gated)) is None:
            return None
        # A shadow has examples of its own. Without a configured task, the policy may have been an argument.
        on_own_data, configured = entry.command != "shadow", name in config.tasks
        if on_own_data and task.dataset.sha256 != gated.dataset_sha256:
            return "the dataset has changed since it was gated"
        if configured and gated.policy not in (None, policy_hash(config, entry.command, task)):
            return "it was gated under another policy than the one that the config has now"
        if configured and entry.command not in DEVICE_COMMANDS and gated.terms not in (None, terms_of(task)):
            return "the task's scorers, schema, variants or cluster have changed since it was gated"
        if on_own_data and gated.scorers and self._scorers_now(task) not in (None, gated.scorers):
            return "a scorer's files or the episode settings have changed since it was gated"
        return None

    def _scorers_now(self, task: Task) -> str | None:
        """None if it cannot be told: a judge may be out of reach, and a function's hash follows its cache."""
        if not any(isinstance(spec, dict) and callable(spec.get("function")) for spec in task.spec.scorers):
            with suppress(SlmgateError):
                return scorers_of(self.project.scoring(task).manifest())
        return None

    def as_waived(self, entry: Entry, reason: Reason) -> Reason:
        """One of the entry's reasons under today's waivers."""
        return with_waiver(as_found(reason), waivers_for(entry, self._waivers))

    @cached_property
    def refusals(self) -> list[Refusal]:
        """What stands in the way of a promotion, oldest first. A waived block is here as its warning."""
        standing = filter(self._counts, standing_refusals(self.entries, self.change_since))
        return [Refusal(entry, self.as_waived(entry, reason)) for entry, reason in standing]

    def _counts(self, refusal: Refusal) -> bool:
        entry, tasks = refusal.entry, refusal.tasks
        # A shadow is inconclusive for as long as it waits for labels or traffic, which says nothing of the model.
        is_optional = entry.command == "shadow" or any(map(self._is_abandoned, tasks.values()))
        if refusal.reason.level == "inconclusive" and is_optional:
            return False
        if entry.command in DEVICE_COMMANDS:
            return True
        # A log's answers are those of the model in production, until the next promotion.
        in_production = entry.baseline_fingerprint == LOGGED and not (self.lock and entry.time < self.lock.time)
        return any(
            (in_production or self.is_against_baseline(entry, name)) and self.has_same_prompt(gated)
            for name, gated in tasks.items()
        )

    def _is_abandoned(self, gated: GatedTask) -> bool:
        """An experiment with flags, or on a task that is gone, cannot be completed, and need not be."""
        return gated.overridden or (gated.work is not None and gated.terms is not None and self.task_now(gated) is None)

    @cached_property
    def _baseline(self) -> Model | None:
        """The config's baseline. If it cannot be reached, entries are matched by its name."""
        with suppress(SlmgateError):
            if (model := configured_baseline(self.project)) and model.identity:
                return model
        return None
