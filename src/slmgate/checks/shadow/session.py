"""A shadow in progress: it runs the models as far as needed, takes labels, and decides."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from slmgate.checks.contamination import training_overlap
from slmgate.checks.shadow.disagreement import Disagreement
from slmgate.checks.shadow.earlier_logs import EarlierLogs
from slmgate.checks.shadow.evidence import evidence_of, runs_of, summarize, traffic_needed
from slmgate.checks.shadow.judging import JudgeLabeller
from slmgate.checks.shadow.logged import LOGGED
from slmgate.checks.shadow.tally import BATCH, Tally
from slmgate.checks.shadow.visit import LogVisit
from slmgate.checks.shadow.work import prepare
from slmgate.data.labels import SHADOWS, Label, LabelFile
from slmgate.errors import DataError, SlmgateError, UsageError
from slmgate.gating.evidence import Evidence
from slmgate.gating.sequential import FEWEST_IN_A_ROUND, read_on
from slmgate.progress import track
from slmgate.results.decision import Decision, Row, Side
from slmgate.results.shadow import Setup, State
from slmgate.runs.model import Model
from slmgate.runs.options import RunOptions
from slmgate.runs.workspace import Workspace


class Progress(Struct, frozen=True, kw_only=True):
    """The critical rows with their intervals as they are now. Labelling can stop once `state` is a verdict."""

    state: State
    rows: list[Row]
    labelled: int
    labels_left: int | None
    traffic_needed: int | None
    skipped: list[str]


class Session:
    """One shadow, for one thread. It sees the labels that other processes add to the task's file."""

    def __init__(self, project: Workspace, setup: Setup, candidate: Model, baseline: Model | None) -> None:
        self.project, self.setup = project, setup
        self.work = prepare(project, setup, candidate, baseline)
        self._judge = JudgeLabeller(project, self.work) if setup.judge_audit else None
        self.visit = LogVisit(self.work, *((self._judge.model, self._judge.key) if self._judge else ()))
        self.labels = LabelFile(project.config.root / SHADOWS, self.work.task.name)
        self._earlier = EarlierLogs(project.store, self.work)
        self._tally: Tally | None = None

    @property
    def tally(self) -> Tally:
        if (labels := self.labels.read()) is not self.visit.labels:
            self.visit.use(labels)
            self._tally = None
        if self._tally is None:
            self._tally = Tally(self.visit, self.setup.judge_audit, self._earlier.arrivals)
        return self._tally

    def advance(self, wanted: int = BATCH, *, stored_only: bool = False) -> None:
        """Goes on through the traffic until there is a verdict, or enough disagreements to label.

        Args:
            wanted: How many disagreements should wait for a label.
            stored_only: Whether to stop at the first output that is not stored, so that no model is loaded.
        """
        self.tally.visit.recall_labelled()
        self._tally = None
        visited = self._rounds(wanted, stored_only)
        label = f"{self.work.candidate.name} beside {self.work.baseline.name}"
        for _ in visited if stored_only else track(visited, label, int(np.sum(~self.visit.asked)), may_stop=True):
            pass

    def _rounds(self, wanted: int, stored_only: bool) -> Iterator[int]:
        visit = self.visit
        in_flight = (int(model.spec.options.get("concurrency") or 0) for model in self.work.promptings)
        fewest = max(FEWEST_IN_A_ROUND, *in_flight)

        def next_round() -> list[int]:
            # Rounds grow with the visit, and faster where each of them loads a model again.
            most = max(fewest, len(visit.replies) // (1 if visit.residence.swapped else 8))
            return self.tally.unasked(most) if len(self.tally.waiting) < wanted else []

        def ask(numbers: list[int]) -> list[int] | None:
            new = visit.ask(numbers, stored_only=stored_only)
            self._tally = None
            self._ask_judge(new, stored_only)
            return None if 2 * sum(map(visit.failed, new)) > max(len(new), fewest) else new

        self._ask_judge(np.flatnonzero(visit.differs).tolist(), stored_only)
        return read_on(next_round, ask)

    def _ask_judge(self, numbers: Sequence[int], stored_only: bool) -> None:
        if self._judge and not stored_only:
            visit = self.tally.visit
            unjudged = [number for number in numbers if visit.differs[number] and np.isnan(visit.predicted[number])]
            given = self._judge.label(visit, unjudged)
            said = {(one.key, one.content) for label in given for one in visit.labels.get(label.key, ())}
            self.labels.add([label for label in given if (label.key, label.content) not in said])

    def next_disagreement(self) -> Disagreement | None:
        """The next one to label, from stored outputs. With None, `progress` says why there is none."""
        self.advance(1, stored_only=True)
        return next((Disagreement.at(self.visit, number) for number in self.tally.waiting), None)

    def disagreement(self, id: str) -> Disagreement:
        """The stored answers to the input with this `id`."""
        if (number := self.work.traffic.by_id.get(id)) is None:
            raise DataError(f"The traffic has no id {id!r}.")
        if self.visit.ask([number], stored_only=True):
            self._tally = None
        if number not in self.visit.replies:
            raise DataError(f"The models have not been asked {id!r} yet.")
        return Disagreement.at(self.visit, number)

    def label(
        self, shown: Disagreement, *, right: str | None = None, expected: Any = None, by: str = "", seen: str = ""
    ) -> Label:
        """Keeps one label, and returns it once it is on the disk.

        Args:
            shown: What the person saw.
            right: Which of its answers is right: `A`, `B`, `both` or `neither`. `skip` counts as the worst case.
            expected: The gold, in place of a mark.
            by: Who gave the label. The default is the user's login name.
            seen: The entry of the label that this one may replace.
        """
        try:
            return self.labels.give(shown.label(self.work.grader, right, expected, by), seen)
        except ValueError as error:
            raise DataError(f"The label of {shown.id!r} cannot be used: {error}.") from None

    def progress(self) -> Progress:
        """Where the shadow stands with the labels and the stored outputs that there are now."""
        self.advance(1, stored_only=True)
        tally = self.tally
        return Progress(
            state=tally.state,
            rows=[tally.row(test) for test in tally.critical],
            labelled=sum(gain.labelled for gain in self.visit.gains.values()),
            labels_left=tally.labels_left,
            traffic_needed=traffic_needed(tally) if tally.state == "traffic" else None,
            skipped=[self.work.task.examples[number].id for number, gain in self.visit.gains.items() if gain.skipped],
        )

    def decide(self, sheet: Path | None = None) -> Decision:
        """Makes the decision, and stores it in the ledger. `sheet` is where the next items were written."""
        work, tally, runs = self.work, self.tally, runs_of(self.visit)
        self._earlier.remember()
        for run in runs:
            # Under a name of their own, these runs without scores stay out of the task's history.
            self.project.store.save_run(replace(run, task=f"{run.task} (shadow)"))
        summary = summarize(tally, self.setup, str(self.labels.path), str(sheet) if sheet else None)
        facts: list[object] = [*training_overlap(work.hearing.checklist.release.training_data, [work.task])]
        evidence = evidence_of(tally, runs, summary) + Evidence(
            facts=facts + ([self._judge.calibration] if self._judge else [])
        )
        return work.hearing.again().record("shadow", evidence, traffic=self.setup.traffic)


@contextmanager
def reopen(decision: Decision, config: str | Path | None = None) -> Iterator[Session]:
    """The shadow that made a decision, with the labels that there are now. It loads no model.

    Args:
        decision: A decision of `slmgate.shadow`.
        config: The project's config, if it is not in this folder or above.
    """
    if decision.shadow is None:
        raise UsageError("This decision was not made by `slmgate shadow`.")
    setup = decision.shadow.setup
    if setup.options is None:
        raise UsageError(
            "This shadow was given a Python function as its scorer, so only that program can go on with it."
        )
    options = setup.options | {"config": config, "allow_unpinned": True, "resume": True}
    with Workspace(cast(RunOptions, options)) as project:
        candidate = _model_of(project, setup.candidate, decision.candidate)
        baseline = None if setup.baseline == LOGGED else _model_of(project, setup.baseline, decision.baseline)
        session = Session(project, setup, candidate, baseline)
        session.advance(stored_only=True)
        yield session


def _model_of(project: Workspace, reference: str | None, side: Side) -> Model:
    """The model itself if it is still the same, and else its stored outputs."""
    with suppress(SlmgateError):
        model = project.model(reference or side.model)
        if all(manifest.model == model.identity for manifest in side.manifests.values()):
            return model
    (task,) = side.manifests
    runs = [replace(run, task=task) for run in project.store.headers() if run.id in side.runs]
    if not runs:
        raise DataError(f"{side.model} has changed or cannot be found, and the store lacks its outputs.")
    return project.stored_model(runs[:1])
