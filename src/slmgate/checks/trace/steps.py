"""One step of a chain: what the answers and the doctor say about two neighbouring stages."""

import re
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from slmgate.checks.device import agreement
from slmgate.checks.releases import brought_by
from slmgate.checks.trace.answers import ByGolds, Examiner
from slmgate.gating.comparison import Comparison
from slmgate.records import OVERALL, Generation, Request
from slmgate.report import selection
from slmgate.results.checklist import Requirement
from slmgate.results.decision import Decision, Reason, Row
from slmgate.results.device import Agreement, Diagnosis
from slmgate.runs.doctor import Prompts, compare_prompts, kept_prompts
from slmgate.runs.kept import kept
from slmgate.runs.model import Model
from slmgate.stats.intervals import wilson

_SIDE = re.compile(r"\b[Tt]he (baseline|candidate)\b")
_NOT_ABOUT_AN_EXPORT = ("contamination",)


class Tracer:
    """Runs the stages one at a time. What it learns of a verified model is kept, so a second trace loads none."""

    def __init__(self, judge: Examiner, probes: list[Request], *, measures_noise: bool) -> None:
        self.judge, self.project, self.probes = judge, judge.project, probes
        self.prompts: dict[Model, Prompts] = {}
        self._measures_noise = measures_noise

    def visit(self, model: Model) -> None:
        """Renders the prompts and runs the tasks with a single load."""
        with closing(model):
            self.prompts[model] = kept_prompts(self.project, model, self.probes)
            for task in self.project.tasks if isinstance(self.judge, ByGolds) else ():
                if not self.project.scoring(task).asking:  # A judge is loaded only once the model is closed.
                    self.project.run_task(model, task)

    def noise_floor(self, model: Model, comparisons: list[Comparison]) -> Agreement | None:
        if not self._measures_noise:
            return None
        tasks = [task for task in self.project.tasks if any(task.name == one.task for one in comparisons)]
        size = self.project.config.device.noise_examples
        key = [size, [one.candidate.id for one in comparisons]]
        return kept(self.project, model, key, Agreement | None, lambda: agreement.noise_floor(model, tasks, size))


@dataclass
class Hop:
    """From `old` to `new`. Each part is worked out when it is first needed."""

    tracer: Tracer
    old: Model
    new: Model

    @cached_property
    def _compared(self) -> tuple[Decision, list[Comparison]]:
        return self.tracer.judge.compare(self.old, self.new)

    @property
    def decision(self) -> Decision:
        return self._compared[0]

    @cached_property
    def pairs(self) -> list[Comparison]:
        return [pair for pair in self._compared[1] if pair.role in ("task", "smoke")]

    @cached_property
    def greedy_pairs(self) -> list[Comparison]:
        return [pair for pair in self.pairs if agreement.is_greedy(pair)]

    @cached_property
    def answers(self) -> list[tuple[Generation, Generation]]:
        """Each example's first generation in both stages, where neither failed."""
        outcomes = [both for pair in self.pairs for both in pair.outcomes if all(o.generations for o in both)]
        firsts = [(old.generations[0], new.generations[0]) for old, new in outcomes]
        return [(old, new) for old, new in firsts if not (old.failed or new.failed)]

    @cached_property
    def inherited(self) -> list[Reason]:
        """What blocks the old stage against itself, such as a floor. This step is not the cause of that."""
        if self.decision.decision != "block" or not isinstance(self.tracer.judge, ByGolds):
            return []
        own = self.tracer.judge.compare(self.old, self.old)[0].reasons
        return [one for one in own if one.level == "block" and one.check not in _NOT_ABOUT_AN_EXPORT]

    @cached_property
    def reasons(self) -> list[Reason]:
        """The blocks that this step brought, and the reasons for which it could not be judged."""
        brought = (one for one in brought_by(self.decision, self.inherited) if one.check not in _NOT_ABOUT_AN_EXPORT)
        return [replace(one, message=self.named(one.message), advice=None) for one in brought]

    @property
    def requirements(self) -> list[Requirement]:
        return [replace(one, message=self.named(one.message)) for one in self.decision.requirements]

    def named(self, message: str) -> str:
        """A gate's message with the names of the stages in place of its two sides."""
        return _SIDE.sub(lambda side: self.old.name if side[1] == "baseline" else self.new.name, message)

    @property
    def blocks(self) -> bool:
        return any(reason.level == "block" for reason in self.reasons)

    @cached_property
    def tasks(self) -> list[str]:
        """The tasks that broke. If none did, all of them: first those that are open, and then the largest."""
        sizes = {pair.task: len(pair.outcomes) for pair in self.pairs}
        broken = [one.task for one in self.reasons if one.level == "block" and one.task and one.task in sizes]
        open_tasks = {one.task for one in self.reasons}
        return [*dict.fromkeys(broken)] or sorted(sizes, key=lambda task: (task not in open_tasks, -sizes[task]))

    @property
    def rows(self) -> list[Row]:
        """The overall score of each of `tasks`, and then the rows that block."""
        named = {selection.key(reason) for reason in self.reasons}
        leading = [
            row for task in self.tasks for row in self.decision.rows if row.task == task and selection.leads(row)
        ]
        return leading + [row for row in self.decision.rows if selection.key(row) in named and not selection.leads(row)]

    @cached_property
    def diagnosis(self) -> Diagnosis:
        return compare_prompts(self.tracer.probes, self.tracer.prompts[self.old], self.tracer.prompts[self.new])

    @cached_property
    def agreement(self) -> Agreement | None:
        rates = [rate for pair in self.greedy_pairs if pair.task in self.tasks for rate in agreement.agreement(pair)]
        if not (whole := [rate for rate in rates if (rate.slice, rate.field) == (OVERALL, None)]):
            return None
        n, same = sum(rate.n for rate in whole), round(sum(rate.rate * rate.n for rate in whole))
        (lo, hi), tasks = wilson(same, n), ", ".join(rate.task for rate in whole)
        return Agreement(task=tasks, slice=OVERALL, field=None, n=n, rate=same / n, lo=lo, hi=hi)

    @property
    def outputs_differ(self) -> bool:
        return self.agreement is not None and self.agreement.rate < 1

    @cached_property
    def noise_floor(self) -> Agreement | None:
        return self.tracer.noise_floor(self.new, self.greedy_pairs) if self.outputs_differ else None

    @property
    def beyond_noise(self) -> bool:
        """Whether the stages agree less than the new one does with itself. Without a floor, any difference counts."""
        if self.agreement is None or not self.outputs_differ:
            return False
        return self.noise_floor is None or self.agreement.hi < self.noise_floor.lo
