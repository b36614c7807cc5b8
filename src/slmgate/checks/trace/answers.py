"""The costly evidence: two stages' answers, judged by golds as in a gate, or by agreement as in a shadow.

Neither is written to the ledger, so a trace never allows a promotion.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Protocol

import msgspec

from slmgate.checks.registry import all_checks
from slmgate.checks.releases import gate_models, release_of
from slmgate.checks.shadow.evidence import evidence_of, runs_of, summarize
from slmgate.checks.shadow.session import Session
from slmgate.checks.shadow.sheet import Exchange
from slmgate.checks.trace.work import data_file
from slmgate.data.registry import to_row
from slmgate.data.versions import is_labelled
from slmgate.errors import DataError
from slmgate.files.tables import write_table
from slmgate.gating.comparison import Comparison
from slmgate.gating.decide import Checklist
from slmgate.gating.early import Sample
from slmgate.gating.scope import checked_scopes
from slmgate.gating.sequential import FEWEST_IN_A_ROUND, Watch, read_on
from slmgate.progress import track
from slmgate.records import OVERALL, SCORE, Outcome, digest
from slmgate.results.decision import Decision
from slmgate.results.shadow import Setup
from slmgate.runs.memory import Residence
from slmgate.runs.model import Model
from slmgate.runs.running import run_examples
from slmgate.runs.tasks import Task
from slmgate.runs.workspace import Workspace

_EXAMPLES_OF_A_KNOWN_FAULT = 8
# Below this score, golds leave too little to lose. They are then free text, which no answer matches exactly.
_LEAST_TELLING_SCORE = 0.2


class Examiner(Protocol):
    """`project.tasks` are the examples that count, once `read` has chosen them."""

    project: Workspace

    def read(self, first: Model, last: Model, *, briefly: bool) -> None:
        """Asks both models until there is a verdict or, `briefly`, only for some answers to show."""

    def compare(self, old: Model, new: Model) -> tuple[Decision, list[Comparison]]: ...


class GoldsTellNothingError(Exception):
    """The first stage hardly ever matches a gold."""


def has_golds(project: Workspace) -> bool:
    """Whether the work can be scored. Some scorers need no gold."""
    task, *others = project.tasks
    if others or task.spec.episode or any(map(is_labelled, task.examples)):
        return True
    try:
        return bool(task.spec.scorers and project.scoring(task))
    except DataError:
        return False


class ByGolds:
    """With `may_stop`, the examples are visited in a seeded order, and only those that were needed count."""

    def __init__(self, project: Workspace, *, may_stop: bool) -> None:
        self.project, self._may_stop = project, may_stop

    def read(self, first: Model, last: Model, *, briefly: bool) -> None:
        task = self.project.tasks[0]
        scoring = self.project.scoring(task)
        if not self._may_stop or task.spec.smoke or scoring.asking:
            return
        policy = checked_scopes(self.project)[0].policy
        sample = Sample(task.name, task.examples, scoring.metrics - scoring.corpus_metrics, policy, task.spec.cluster)
        residence, seen, scores = Residence([first, last]), list[int](), list[float]()

        def wanted() -> list[int]:
            if briefly:
                return [] if seen else sample.wanted(_EXAMPLES_OF_A_KNOWN_FAULT, may_pass=False)
            if seen and not task.spec.scorers and fmean(scores or [1]) < _LEAST_TELLING_SCORE:
                raise GoldsTellNothingError
            if seen and _rules_out_harm(sample.watch()) and self._passes(task, seen, first, last):
                return []
            # Rounds grow faster where each of them loads the models again.
            return sample.wanted(max(FEWEST_IN_A_ROUND, len(seen) if residence.swapped else 0), may_pass=False)

        def ask(clusters: list[int]) -> list[int]:
            places = sample.members(clusters)
            examples, outcomes = [task.examples[place] for place in places], dict[Model, list[Outcome]]()
            for model in residence.in_turn([first, last]):
                prompting = residence.use(model).prompting(task)
                outcomes[model] = run_examples(model, prompting, task, scoring, examples)
            sample.observe(clusters, outcomes[first], outcomes[last])
            scores.extend(one.scores[SCORE] for one in outcomes[first] if SCORE in one.scores)
            seen.extend(places)
            return places

        for _ in track(read_on(wanted, ask), f"{last.name} beside {first.name}", len(task.examples), may_stop=True):
            pass
        self._keep(task, seen)

    def _keep(self, task: Task, places: Sequence[int]) -> None:
        self.project.tasks = [replace(task, examples=[task.examples[place] for place in sorted(places)])]

    def _passes(self, task: Task, places: Sequence[int], first: Model, last: Model) -> bool:
        """Whether the checklist leaves nothing open on these examples that more of them could settle."""
        self._keep(task, places)
        [visited] = self.project.tasks
        checklist = Checklist(all_checks(), release_of(self.project, (), checked_scopes(self.project)))
        runs = [self.project.run_task(model, visited) for model in (first, last)]
        comparison = Comparison(runs[0], runs[1], checklist.release.scopes[0].policy, cluster=task.spec.cluster)
        return checklist.ruling_on([comparison]) != "inconclusive"

    def compare(self, old: Model, new: Model) -> tuple[Decision, list[Comparison]]:
        decision, evidence = gate_models(self.project, old, new)
        return decision, evidence.main


def _rules_out_harm(watch: Watch) -> bool:
    """Whether each critical row has ruled out the drop that a gate would not leave open."""
    policy = watch.policy
    rows = (test for test in watch.critical if policy.gates(test.metric))
    limits = ((test, test.proof.max_drop if policy.strict else policy.unproven_limit(test.slice)) for test in rows)
    return all(
        limit < 1 and watch.run_test("critical", t.metric, t.slice, t.order, limit, t.proof.alpha).verdict == "pass"
        for t, limit in limits
    )


class ByAgreement:
    """A shadow whose tolerance is the drop that a trace must rule out. A `sheet` takes labels where answers differ."""

    def __init__(self, project: Workspace, sheet: Path | None, cleanup: ExitStack) -> None:
        [task] = project.tasks
        rows = [to_row(example) | {"expected": None} for example in task.examples]
        self._traffic = project.config.store_folder / "trace" / digest(rows)[:12] / f"{task.name}.jsonl"
        write_table(self._traffic, rows)
        limit = task.policy.bounds(OVERALL)[0] if task.policy.strict else task.policy.unproven_limit(OVERALL)
        policy = {**(project.options.get("policy") or {}), "max_drop": limit if limit < 1 else task.policy.max_drop}
        prompts = {key: getattr(task.spec, key) for key in ("system", "prompt", "decoding")}
        own = {"name": task.name, "data": self._traffic, **msgspec.to_builtins(prompts)}
        is_configured = task.name in project.config.tasks and data_file(project) is None
        shadow = project.with_options(task=task.name if is_configured else own, data=None, policy=policy, limit=None)
        self._shadow = cleanup.enter_context(shadow)
        self.project, self._sheet = project, sheet
        self._sessions: dict[tuple[Model, Model], Session] = {}
        self._briefly = False

    def read(self, first: Model, last: Model, *, briefly: bool) -> None:
        self._briefly = briefly
        sheet = None if briefly else self._sheet
        session = self._session(first, last, sheet)
        if sheet:
            Exchange(session).refill(sheet)
        asked = {session.work.task.examples[number].id for number in session.visit.replies}
        [task] = self.project.tasks
        self.project.tasks = [replace(task, examples=[one for one in task.examples if one.id in asked])]

    def _session(self, old: Model, new: Model, sheet: Path | None = None) -> Session:
        if (old, new) not in self._sessions:
            critical = tuple(self.project.options.get("critical") or ())
            setup = Setup(candidate=new.name, baseline=old.name, traffic=str(self._traffic), critical=critical)
            session = self._sessions[old, new] = Session(self._shadow, setup, new, old)
            if sheet:
                Exchange(session).keep_sheet(sheet)
            if self._briefly:
                session.visit.ask(session.tally.unasked(_EXAMPLES_OF_A_KNOWN_FAULT))
            session.advance(stored_only=self._briefly)
        return self._sessions[old, new]

    def compare(self, old: Model, new: Model) -> tuple[Decision, list[Comparison]]:
        with closing(old), closing(new):
            session = self._session(old, new)
        summary = summarize(session.tally, session.setup, str(session.labels.path), None)
        evidence = evidence_of(session.tally, runs_of(session.visit), summary)
        checklist = session.work.hearing.checklist
        return Checklist(checklist.checks, checklist.release).decide(evidence), evidence.main
