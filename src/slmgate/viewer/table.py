"""Several runs side by side: a row for each example and a column for each model."""

from statistics import fmean

from slmgate.errors import UsageError
from slmgate.store import excerpts
from slmgate.viewer.runs import grade_of, matching, outputs_of
from slmgate.viewer.visit import Page, Paged, Visit

_MOST_RUNS = 8
_ROWS_PER_PAGE = 40


def examples_by_model(visit: Visit) -> Page:
    """Only the examples that all the runs have are shown, and the means are over those."""
    catalog = visit.catalog
    runs = sorted(map(catalog.run, dict.fromkeys(visit.every("run"))), key=lambda run: run.time)
    if not 2 <= len(runs) <= _MOST_RUNS:
        raise UsageError(f"Pick 2 to {_MOST_RUNS} runs for a table.")
    if len({run.task for run in runs}) > 1 and len({run.manifest and run.manifest.dataset_sha256 for run in runs}) > 1:
        raise UsageError(
            "These runs are of different tasks, so they have no examples in common. Pick runs of one task."
        )
    columns = [
        {entry.id: entry for entry in catalog.entries(run) if visit.site.show_heldout or not entry.heldout}
        for run in runs
    ]
    shared = list(columns[0])
    for column in columns[1:]:
        shared = [name for name in shared if name in column]
    scores = [[column[name].score for name in shared] for column in columns]
    found = {entry.id for run in runs for entry in matching(visit, run)}
    names = [
        name
        for name, *across in zip(shared, *scores, strict=True)
        if name in found and (not visit["differing"] or len(set(across)) > 1)
    ]
    paged = Paged(names, visit, _ROWS_PER_PAGE)
    outcomes = [
        excerpts.outcomes_at(catalog.store, run, [column[name].position for name in paged.items])
        for run, column in zip(runs, columns, strict=True)
    ]
    return Page(
        "table.html",
        {
            "runs": runs,
            "means": [fmean(known) if (known := [s for s in one if s is not None]) else None for one in scores],
            "shared": len(shared),
            "slices": catalog.figures(runs[-1]).slices,
            "paged": paged,
            "rows": list(zip(*outcomes, strict=True)),
            "grade_of": grade_of,
            "outputs_of": outputs_of,
        },
    )
