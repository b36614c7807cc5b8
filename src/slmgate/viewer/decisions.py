"""Decisions: those of the ledger, a comparison of two runs, and waivers."""

from slmgate.errors import UsageError
from slmgate.ledger.reading import entries, stored_decision
from slmgate.ledger.waive import waive as record_waiver
from slmgate.ledger.waivers import WAIVERS_NAME
from slmgate.release.compare import compare
from slmgate.report.html import decision_values
from slmgate.results.decision import Decision
from slmgate.results.ledger import Entry
from slmgate.viewer.visit import Page, Paged, Redirect, Visit, address

_DECISIONS_PER_PAGE = 50


def newest_first(visit: Visit) -> list[Entry]:
    return entries(visit.catalog.store)[::-1] if visit.has_store else []


def find(visit: Visit, decision_id: str) -> Decision:
    decision = stored_decision(visit.catalog.store, decision_id, show_heldout=visit.site.show_heldout)
    if decision is None:
        raise UsageError(f"The store has no decision {decision_id!r}. It may have been made on another machine.")
    return decision


def decision_list(visit: Visit) -> Page:
    return Page("decisions.html", {"paged": Paged(newest_first(visit), visit, _DECISIONS_PER_PAGE)})


def one_decision(visit: Visit) -> Page:
    return _decision_page(visit, find(visit, visit["id"]))


def comparison(visit: Visit) -> Page:
    """The older run is the baseline, unless `baseline` names the other. Nothing is stored."""
    runs = list(map(visit.catalog.run, visit.every("run")))
    if len(runs) != 2:
        raise UsageError("Pick two runs to compare.")
    stored_order = list(visit.catalog.runs)
    old, new = sorted(runs, key=lambda run: (run.id != visit["baseline"], stored_order.index(run.id)))
    decision = compare(old.id, new.id, show_heldout=visit.site.show_heldout, config=visit.site.config)
    return _decision_page(visit, decision, swapped=address("compare", run=[new.id, old.id], baseline=new.id))


def waive(visit: Visit) -> Redirect:
    """Records a waiver for each finding that is ticked. The model is named by its run, since a name can move on."""
    decision = find(visit, visit["id"])
    findings = [reason for place, reason in enumerate(decision.reasons) if str(place) in visit.every("finding")]
    if not findings:
        raise UsageError("Tick the findings that the waiver is for.")
    for found in findings:
        record_waiver(
            next(iter(decision.candidate.runs), decision.candidate.model),
            reason=visit["reason"],
            by=visit["by"],
            rule=found.rule,
            task=found.task,
            metric=found.metric,
            slice=found.slice,
            config=visit.site.config,
        )
    said = f"Recorded in `{WAIVERS_NAME}`. Commit that file. The next decision on this model shows the waiver."
    return Redirect(address("", said=said))


def _decision_page(visit: Visit, decision: Decision, swapped: str | None = None) -> Page:
    runs = [visit.catalog.runs[run] for run in decision.candidate.runs if run in visit.catalog.runs]
    example_pages = {run.task: address("run", id=run.id) for run in runs}
    return Page("decided.html", decision_values(decision) | {"example_pages": example_pages, "swapped": swapped})
