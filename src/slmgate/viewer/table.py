"""Several runs side by side: a row for each example and a column for each model."""

from statistics import fmean

from slmgate.errors import UsageError
from slmgate.heldout import is_revealed
from slmgate.records import OVERALL, Run
from slmgate.report import wording
from slmgate.report.listings import distinctions
from slmgate.store import excerpts
from slmgate.store.excerpts import Excerpt
from slmgate.viewer.catalog import folded, is_variant
from slmgate.viewer.runs import grade_of, matching, outputs_of
from slmgate.viewer.visit import Page, Paged, Visit

_MOST_RUNS = 8
_ROWS_PER_PAGE = 40
_LONGEST_NAME = 60


def examples_by_model(visit: Visit) -> Page:
    """Only the examples that all the runs have are shown. The scores are over those, in the chosen slice."""
    catalog = visit.catalog
    runs = sorted(map(catalog.run, dict.fromkeys(visit.every("run"))), key=lambda run: run.time)
    if not 2 <= len(runs) <= _MOST_RUNS:
        raise UsageError(f"Pick 2 to {_MOST_RUNS} runs for a table.")
    has_versions = len({run.manifest and run.manifest.dataset_sha256 for run in runs}) > 1
    if has_versions and len({run.task for run in runs}) > 1:
        raise UsageError(
            "These runs are of different tasks, so they have no examples in common. Pick runs of one task."
        )
    columns = [{entry.id: entry for entry in catalog.entries(run)} for run in runs]
    shared = [name for name in columns[0] if all(name in column for column in columns)]
    edited = _edited(visit, runs, shared) if has_versions else set()
    chosen = visit["slice"] or OVERALL
    counted = [name for name in shared if name not in edited and _counts_in(columns[-1][name], chosen)]

    found = {entry.id for run in runs for entry in matching(visit, run)}
    names = [
        name
        for name in shared
        if name in found
        and name not in edited
        and (is_revealed() or not any(column[name].heldout for column in columns))
        and (not visit["differing"] or len({column[name].score for column in columns}) > 1)
    ]
    if wanted := folded(visit["search"].strip()):
        names.sort(key=lambda name: folded(name) != wanted)
    paged = Paged(names, visit, _ROWS_PER_PAGE)
    outcomes = [
        excerpts.outcomes_at(catalog.store, run, [column[name].position for name in paged.items])
        for run, column in zip(runs, columns, strict=True)
    ]
    return Page(
        "table.html",
        {
            "runs": runs,
            "names": wording.told_apart((run.model for run in runs), _LONGEST_NAME),
            "distinctions": distinctions(runs),
            "means": [_mean([column[name] for name in counted]) for column in columns],
            "counted": len(counted),
            "edited": len(edited),
            "slices": catalog.figures(runs[-1]).slices,
            "paged": paged,
            "rows": list(zip(*outcomes, strict=True)),
            "grade_of": grade_of,
            "outputs_of": outputs_of,
        },
    )


def _edited(visit: Visit, runs: list[Run], shared: list[str]) -> set[str]:
    """The ids that stand for another question or gold in another version of the dataset."""
    versions = [excerpts.questions(visit.catalog.store, run) for run in runs]
    return {name for name in shared if len({version[name] for version in versions}) > 1}


def _counts_in(entry: Excerpt, slice: str) -> bool:
    return not is_variant(entry) if slice == OVERALL else slice in entry.slices


def _mean(entries: list[Excerpt]) -> float | None:
    scores = [entry.score for entry in entries if entry.score is not None]
    return fmean(scores) if scores else None
