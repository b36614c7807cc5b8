"""A shadow in progress: it runs the models as far as needed, takes labels, and decides."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from slmgate.errors import DataError, SlmgateError, UsageError
from slmgate.gating.evidence import Evidence
from slmgate.ledger.recording import record
from slmgate.progress import track
from slmgate.records import digest
from slmgate.release.preflight import contamination
from slmgate.results.decision import Decision, Row, Side
from slmgate.results.shadow import Setup, State
from slmgate.runs.model import Model
from slmgate.runs.options import RunOptions
from slmgate.runs.project import Project
from slmgate.shadowing.earlier_logs import EarlierLogs
from slmgate.shadowing.evidence import evidence_of, runs_of, summarize
from slmgate.shadowing.judging import JudgeLabeller
from slmgate.shadowing.labels import Label, LabelFile, current_user
from slmgate.shadowing.logged import LOGGED
from slmgate.shadowing.sheet import Item, item_of, make_label
from slmgate.shadowing.standing import BATCH, Standing
from slmgate.shadowing.visit import Visit
from slmgate.shadowing.work import prepare

_FEWEST_IN_A_ROUND = 32


class Progress(Struct, frozen=True, kw_only=True):
    """The critical rows with their intervals as they are now. Labelling can stop once `state` is a verdict."""

    state: State
    rows: list[Row]
    labelled: int
    labels_left: int | None


class Session:
    """One shadow, for one thread. It sees the labels that other processes add to the task's file."""

    def __init__(self, project: Project, setup: Setup, candidate: Model, baseline: Model | None) -> None:
        self.project, self.setup = project, setup
        self.work = prepare(project, setup, candidate, baseline)
        self._judge = JudgeLabeller(project, self.work) if setup.judge_audit else None
        self.visit = Visit(self.work, *((self._judge.model, self._judge.key) if self._judge else ()))
        self.labels = LabelFile(project.config.root, self.work.task.name, project.store.folder)
        self._earlier = EarlierLogs(project.store, self.work)
        self._stamp: tuple[int, ...] | None = None
        self._standing: Standing | None = None

    @property
    def standing(self) -> Standing:
        if (stamp := self.labels.stamp()) != self._stamp:
            self.visit.use(self.labels.read())
            self._stamp, self._standing = stamp, None
        if self._standing is None:
            self._standing = Standing(self.visit, self.setup.judge_audit, self._earlier.arrivals)
        return self._standing

    def advance(self, wanted: int = BATCH, *, stored_only: bool = False) -> None:
        """Goes on through the traffic until there is a verdict, or enough disagreements to label.

        Args:
            wanted: How many disagreements should wait for a label.
            stored_only: Whether to stop at the first output that is not stored, so that no model is loaded.
        """
        self.standing.visit.recall_labelled()
        self._standing = None
        visited = self._rounds(wanted, stored_only)
        label = f"{self.work.candidate.name} beside {self.work.baseline.name}"
        for _ in visited if stored_only else track(visited, label, int(np.sum(~self.visit.asked)), may_stop=True):
            pass

    def _rounds(self, wanted: int, stored_only: bool) -> Iterator[int]:
        visit = self.visit
        in_flight = (int(model.spec.options.get("concurrency") or 0) for model in self.work.promptings)
        fewest = max(_FEWEST_IN_A_ROUND, *in_flight)
        self._ask_judge(np.flatnonzero(visit.differs).tolist(), stored_only)
        while self.standing.state in ("labels", "outputs") and len(self.standing.waiting) < wanted:
            # Rounds grow with the visit, and faster where each of them loads a model again.
            numbers = self.standing.unasked(max(fewest, len(visit.replies) // (1 if visit.residence.swapped else 8)))
            new = visit.ask(numbers, stored_only=stored_only)
            self._standing = None
            self._ask_judge(new, stored_only)
            yield from new
            if not new or 2 * sum(map(visit.failed, new)) > max(len(new), fewest):
                return

    def _ask_judge(self, numbers: Sequence[int], stored_only: bool) -> None:
        if self._judge and not stored_only:
            visit = self.standing.visit
            unjudged = [number for number in numbers if visit.differs[number] and np.isnan(visit.predicted[number])]
            self.labels.add(self._judge.label(visit, unjudged))

    def next_item(self) -> Item | None:
        """The next disagreement to label, from stored outputs. With None, `progress` says why there is none."""
        self.advance(1, stored_only=True)
        return next((item_of(self.visit, number) for number in self.standing.waiting), None)

    def label(self, id: str, *, right: str | None = None, expected: Any = None, by: str | None = None) -> None:
        """Keeps one label, and returns once it is on the disk.

        Args:
            id: The item's id.
            right: Which of its answers is right: `A`, `B`, `both` or `neither`. `skip` counts as the worst case.
            expected: The gold, in place of a mark.
            by: Who gave the label. The default is the user's login name.
        """
        if right is None and expected in (None, ""):
            raise UsageError("A label needs `right` or `expected`.")
        if (number := self._number(id)) not in self.visit.replies:
            raise DataError(f"The models have not been asked {id!r} yet.")
        try:
            self.add([make_label(self.visit, number, right, expected, by or current_user())])
        except ValueError as error:
            raise DataError(f"The label of {id!r} cannot be used: {error}.") from None

    def add(self, labels: Sequence[Label]) -> None:
        """Keeps labels that were read from a file."""
        self.labels.add(labels)
        self._stamp = None

    def undo(self, id: str) -> bool:
        """Removes the last label that a person gave the item with this `id`, and says whether there was one."""
        self._stamp = None
        return self.labels.undo(self.work.traffic.keys[self._number(id)])

    def _number(self, id: str) -> int:
        if id not in self.work.traffic.by_id:
            raise DataError(f"The traffic has no id {id!r}.")
        return self.work.traffic.by_id[id]

    def progress(self) -> Progress:
        """Where the shadow stands with the labels and the stored outputs that there are now."""
        self.advance(1, stored_only=True)
        standing = self.standing
        return Progress(
            state=standing.state,
            rows=[standing.row(test) for test in standing.tests],
            labelled=sum(gain.labelled for gain in self.visit.gains.values()),
            labels_left=standing.labels_left,
        )

    def decide(self, sheet: Path | None = None) -> Decision:
        """Makes the decision, and stores it in the ledger. `sheet` is where the next items were written."""
        work, standing, runs = self.work, self.standing, runs_of(self.visit)
        self._earlier.remember()
        for run in runs:
            # Under a name of their own, these runs without scores stay out of the task's history.
            self.project.store.save_run(replace(run, task=f"{run.task} (shadow)"))
        summary = summarize(standing, self.setup, str(self.labels.path), str(sheet) if sheet else None)
        evidence = evidence_of(standing, runs, summary) + Evidence(
            findings=list(contamination(work.candidate, [work.task])),
            calibrations=[self._judge.calibration] if self._judge else [],
        )
        # A block is lifted by corrected labels or a changed policy, and not by another seed.
        labels = sorted(label.content + key for key, given in self.labels.read().items() for label in given)
        return record(
            self.project,
            "shadow",
            work.baseline,
            work.candidate,
            evidence,
            work.policy,
            tasks=[work.configured] if work.configured else [],
            terms=None if work.configured else replace(work.policy, seed=0),
            drawn_from=(len(work.task.examples), digest([work.task.dataset.sha256, labels])),
        )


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
    with Project(cast(RunOptions, setup.options), config=config, allow_unpinned=True, resume=True) as project:
        candidate = _model_of(project, setup.candidate, decision.candidate)
        baseline = None if setup.baseline == LOGGED else _model_of(project, setup.baseline, decision.baseline)
        session = Session(project, setup, candidate, baseline)
        session.advance(stored_only=True)
        yield session


def _model_of(project: Project, reference: str | None, side: Side) -> Model:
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
