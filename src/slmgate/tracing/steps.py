"""One step of a chain: what the gate and the doctor say about two neighbouring stages."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property

from slmgate.devices import agreement
from slmgate.gating.pairs import Pair
from slmgate.records import OVERALL, Generation, Request
from slmgate.release.gate import gate_models
from slmgate.report import selection
from slmgate.results.decision import Decision, Reason, Row
from slmgate.results.device import Agreement, Diagnosis
from slmgate.runs.doctor import Prompts, compare_prompts, kept_prompts
from slmgate.runs.kept import kept
from slmgate.runs.model import Model
from slmgate.runs.project import Project
from slmgate.stats.intervals import wilson


class Tracer:
    """Runs the stages one at a time. What it learns of a verified model is kept, so a second trace loads none."""

    def __init__(self, project: Project, probes: list[Request], critical: Sequence[str], show_heldout: bool) -> None:
        self.project, self.probes, self.show_heldout = project, probes, show_heldout
        self.prompts: dict[Model, Prompts] = {}
        self._critical = critical

    def visit(self, model: Model) -> None:
        """Renders the prompts and runs the tasks with a single load."""
        with closing(model):
            self.prompts[model] = kept_prompts(self.project, model, self.probes)
            for task in self.project.tasks:
                if not self.project.scoring(task).asking:  # A judge is loaded only once the model is closed.
                    self.project.run_task(model, task)

    def gate(self, old: Model, new: Model) -> tuple[Decision, list[Pair]]:
        return gate_models(self.project, old, new, critical=self._critical, show_heldout=self.show_heldout)

    def noise_floor(self, model: Model, pairs: list[Pair]) -> Agreement | None:
        tasks = [task for task in self.project.tasks if any(task.name == pair.task for pair in pairs)]
        size = self.project.config.device.noise_examples
        key = [size, [pair.candidate.id for pair in pairs]]
        return kept(self.project, model, key, Agreement | None, lambda: agreement.noise_floor(model, tasks, size))


@dataclass
class Step:
    """From `old` to `new`. Each part is worked out when it is first needed."""

    tracer: Tracer
    old: Model
    new: Model

    @cached_property
    def _gated(self) -> tuple[Decision, list[Pair]]:
        return self.tracer.gate(self.old, self.new)

    @property
    def decision(self) -> Decision:
        return self._gated[0]

    @cached_property
    def pairs(self) -> list[Pair]:
        return [pair for pair in self._gated[1] if pair.role in ("task", "smoke")]

    @cached_property
    def greedy_pairs(self) -> list[Pair]:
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
        if self.decision.decision != "block":
            return []
        return [reason for reason in self.tracer.gate(self.old, self.old)[0].reasons if reason.level == "block"]

    @cached_property
    def reasons(self) -> list[Reason]:
        """The blocks that this step brought, and the reasons for which it could not be judged."""
        inherited = {(reason.rule, selection.key(reason)) for reason in self.inherited}
        grave = [reason for reason in self.decision.reasons if reason.level in ("block", "inconclusive")]
        return [reason for reason in grave if (reason.rule, selection.key(reason)) not in inherited]

    @property
    def blocks(self) -> bool:
        return any(reason.level == "block" for reason in self.reasons)

    @property
    def rows(self) -> list[Row]:
        """Each task's overall score, and then the rows that block."""
        named = {selection.key(reason) for reason in self.reasons}
        rows = [row for row in self.decision.rows if selection.leads(row) or selection.key(row) in named]
        return sorted(rows, key=lambda row: not selection.leads(row))

    @cached_property
    def diagnosis(self) -> Diagnosis:
        return compare_prompts(self.tracer.probes, self.tracer.prompts[self.old], self.tracer.prompts[self.new])

    @cached_property
    def agreement(self) -> Agreement | None:
        rates = [rate for pair in self.greedy_pairs for rate in agreement.agreement(pair)]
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
