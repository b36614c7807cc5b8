"""What the ledger says of a model as it is now, against the baseline as it is now."""

from contextlib import suppress
from functools import cached_property
from typing import cast

from slmgate.errors import SlmgateError
from slmgate.gating.waivers import with_waiver
from slmgate.ledger.baseline import configured_baseline
from slmgate.ledger.fingerprints import fingerprint
from slmgate.ledger.lock import read_lock
from slmgate.ledger.reading import entries
from slmgate.ledger.standing import DEVICE_COMMANDS, Refusal, standing_refusals
from slmgate.ledger.waivers import read_waivers, waivers_for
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

    @cached_property
    def refusals(self) -> list[Refusal]:
        """What stands in the way of a promotion, oldest first. A waived block is here as its warning."""
        waivers = read_waivers(self.project.config.root)
        return [
            Refusal(entry, with_waiver(reason, waivers_for(entry, waivers)))
            for entry, reason in standing_refusals(self.entries)
            if self._counts(Refusal(entry, reason))
        ]

    def _counts(self, refusal: Refusal) -> bool:
        entry, tasks = refusal.entry, refusal.tasks
        if refusal.reason.level == "inconclusive" and any(map(self._is_abandoned, tasks.values())):
            return False
        # A shadow that waits for labels has found nothing, so it does not stand in the way of a gate's pass.
        passed = {one.command for one in self.entries if one.decision in ("pass", "warn")}
        if (
            entry.command == "shadow"
            and refusal.reason.level == "inconclusive"
            and passed & {"gate", "shadow"} == {"gate"}
        ):
            return False
        if entry.command in DEVICE_COMMANDS:
            return True
        return any(self.is_against_baseline(entry, name) and self.has_same_prompt(one) for name, one in tasks.items())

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
