"""Decisions: those of the ledger, a comparison of two runs, and waivers."""

from contextlib import suppress

from slmgate.api.compare import compare
from slmgate.api.ledger import open_candidate, status
from slmgate.errors import SlmgateError, UsageError
from slmgate.gating.past import ROUNDING
from slmgate.ledger.files import read_waivers
from slmgate.ledger.reading import entries, stored_decision
from slmgate.ledger.waive import is_about, waive_seen
from slmgate.report.html import page_values
from slmgate.results.decision import Decision
from slmgate.results.ledger import LEDGER_FOLDER, Entry
from slmgate.results.waiver import Waiver
from slmgate.runs.workspace import Workspace
from slmgate.viewer.visit import Page, Paged, Redirect, Visit, address

_DECISIONS_PER_PAGE = 50


def newest_first(visit: Visit) -> list[Entry]:
    return entries(visit.config.root, visit.catalog.store)[::-1] if visit.has_store else []


def find(visit: Visit, decision_id: str) -> Decision:
    decision = stored_decision(visit.config.root, visit.catalog.store, decision_id)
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
    decision = compare(baseline=old.id, candidate=new.id, config=visit.site.config)
    return _decision_page(visit, decision, swapped=address("compare", run=[new.id, old.id], baseline=new.id))


def waive(visit: Visit) -> Redirect:
    """Records a waiver for each finding that is ticked, unless it has grown since this decision."""
    decision = find(visit, visit["id"])
    findings = [reason for place, reason in enumerate(decision.reasons) if str(place) in visit.every("finding")]
    if not findings:
        raise UsageError("Tick the findings that the waiver is for.")
    with open_candidate(_model_of(visit, decision), None, visit.site.config) as candidate:
        waive_seen(candidate, findings, visit["reason"], visit["by"])
    said = f"Recorded in `{LEDGER_FOLDER}`. Commit that folder. The next decision on this model shows the waiver."
    return Redirect(address("", said=said))


def checklist(visit: Visit) -> Page:
    """Where a decision's candidate stands today."""
    return Page(
        "report.html", page_values(status(_model_of(visit, find(visit, visit["id"])), config=visit.site.config))
    )


def _model_of(visit: Visit, decision: Decision) -> str:
    """The candidate's name while that still leads to the same weights, and else its run."""
    side = decision.candidate
    with suppress(SlmgateError), Workspace({"config": visit.site.config, "allow_unpinned": True}) as project:
        if project.model(side.model).identity.merged_weights_sha256 == side.weights_sha256:
            return side.model
    return next(iter(side.runs), side.model)


def _decision_page(visit: Visit, decision: Decision, swapped: str | None = None) -> Page:
    runs = [visit.catalog.runs[run] for run in decision.candidate.runs if run in visit.catalog.runs]
    example_pages = {run.task: address("run", id=run.id) for run in runs}
    values = {
        "example_pages": example_pages,
        "swapped": swapped,
        "waivable": {} if swapped else _waivable(visit, decision),
    }
    return Page("decided.html", page_values(decision) | {"decision": decision} | values)


def _waivable(visit: Visit, decision: Decision) -> dict[int, Waiver | None]:
    """The place of each finding that blocks, and the waiver that has been recorded for it since."""
    blocks = {place: reason for place, reason in enumerate(decision.reasons) if reason.level == "block"}
    waivers = read_waivers(visit.config.root) if blocks else []
    own = (entry for entry in (newest_first(visit) if waivers else ()) if entry.id == decision.id)
    sides = [(entry.candidate_fingerprint, entry.baseline_fingerprint) for entry in own]
    waivers = [one for one in waivers if (one.fingerprint, one.baseline_fingerprint) in sides and one.state == "failed"]
    return {
        place: next(
            (w for w in waivers if is_about(block, w) and (block.amount or 0) <= (w.drop or 0) + ROUNDING), None
        )
        for place, block in blocks.items()
    }
