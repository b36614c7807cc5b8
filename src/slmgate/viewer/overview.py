"""The project at a glance."""

from collections import defaultdict
from itertools import islice
from typing import NamedTuple

from slmgate.ledger.baseline import read_lock
from slmgate.ledger.files import read_waivers
from slmgate.ledger.reading import stored_decision
from slmgate.records import OVERALL, Run
from slmgate.report.decision import decision_document
from slmgate.report.document import Document
from slmgate.report.selection import Axis
from slmgate.results.ledger import Entry
from slmgate.results.runs import SliceScore
from slmgate.runs.workspace import Workspace
from slmgate.viewer import decisions
from slmgate.viewer.visit import Page, Visit

_MOST_TASKS = 12
_MOST_RUNS = 20
_MOST_SLICES = 200
_MOST_DECISIONS = 5


class Trend(NamedTuple):
    """A task's latest runs. Each of `slices` has a score for each run that has the slice, by the run's place."""

    task: str
    runs: list[Run]
    has_earlier: bool
    slices: dict[str, dict[int, SliceScore]]
    chosen: str

    @property
    def axis(self) -> Axis:
        """In percent. It holds the chosen slice's intervals."""
        ends = [end for one in self.slices[self.chosen].values() for end in (one.lo, one.score, one.hi)]
        known = [100 * end for end in ends if end is not None] or [0, 100]
        return Axis(max(min(known) - 3, min(*known, 0)), min(max(known) + 3, max(*known, 100)))

    def across(self, place: int) -> float:
        """How far from the left a run is drawn, from 0 to 1."""
        return (place + 0.5) / len(self.runs)


def overview(visit: Visit) -> Page:
    """The task that was run last comes first."""
    if not visit.has_store:
        return Page("empty.html", {})
    by_task = defaultdict(list)
    for run in reversed(visit.catalog.runs.values()):
        by_task[run.task].append(run)
    recent = decisions.newest_first(visit)[:_MOST_DECISIONS]
    if not by_task and not recent:
        return Page("empty.html", {})
    tasks = list(by_task)[:_MOST_TASKS]
    if visit["task"] in by_task.keys() - tasks:
        tasks.insert(0, visit["task"])
    with Workspace({"config": visit.site.config}) as project:
        lock = read_lock(project)
    return Page(
        "overview.html",
        {
            "trends": [trend for task in tasks if (trend := _trend(visit, task, by_task[task])).runs],
            "tasks": len(by_task),
            "other_tasks": [task for task in by_task if task not in tasks],
            "recent": recent,
            "latest": _latest(visit, recent[0]) if recent else None,
            "lock": lock,
            "waivers": read_waivers(visit.config.root),
        },
    )


def _latest(visit: Visit, entry: Entry) -> Document | None:
    """The oldest stores kept only a ruling, and no decision."""
    decision = stored_decision(visit.config.root, visit.catalog.store, entry.id)
    return None if decision is None else decision_document(decision)


def _trend(visit: Visit, task: str, newest_first: list[Run]) -> Trend:
    """A shadow's runs have no scores, and are left out."""
    scored = (run for run in newest_first if visit.catalog.figures(run).slices[OVERALL].score is not None)
    runs = list(islice(scored, _MOST_RUNS))[::-1]
    slices: dict[str, dict[int, SliceScore]] = defaultdict(dict, {OVERALL: {}})
    for place, run in enumerate(runs):
        for name, score in visit.catalog.figures(run).slices.items():
            if score.score is not None:
                slices[name][place] = score
    shown = dict(list(slices.items())[:_MOST_SLICES])
    chosen = visit["slice"] if visit["task"] == task and visit["slice"] in shown else OVERALL
    return Trend(task, runs, len(runs) == _MOST_RUNS, shown, chosen)
