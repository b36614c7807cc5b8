"""The ledger, a waiver and a promotion in the terminal."""

from slmgate.ledger.waivers import WAIVERS_NAME
from slmgate.report.console import STYLES, console, plain, table
from slmgate.report.wording import shorten, upper_bound
from slmgate.results.ledger import DecisionList, Entry
from slmgate.results.lock import Lock
from slmgate.results.waiver import Waiver

_SHORT_ID = 8


def show_decisions(listed: DecisionList) -> None:
    if not listed.decisions:
        console.print(plain("No decision is stored. `slmgate gate MODEL` makes one."))
        return
    rows = table("id", "time (UTC)", "command", "candidate", "baseline", "decision")
    for entry in listed.decisions:
        names = (
            entry.id[:_SHORT_ID],
            entry.time[:16].replace("T", " "),
            entry.command,
            entry.candidate,
            entry.baseline,
        )
        # One cell, so that a narrow terminal wraps between the words and not inside them.
        ruling = plain(entry.decision, STYLES[entry.decision])
        if why := _why(entry):
            ruling.append_text(plain(f" ({why})", "default"))
        rows.add_row(*(plain(shorten(name, 40)) for name in names), ruling)
    console.print(rows)
    console.print(plain("`slmgate show ID` prints a decision again.", "dim"))


def show_waiver(waiver: Waiver) -> None:
    console.print(plain(f"Waived for {waiver.model}: {_finding(waiver)}. Commit {WAIVERS_NAME}."))


def show_lock(lock: Lock) -> None:
    weights = f"{lock.pinned} {(lock.weights_sha256 or '')[:12]}".strip()
    console.print(plain(f"{lock.model} ({weights}) replaces {lock.replaces} as the baseline. Commit slmgate.lock."))
    for waiver in lock.waivers:
        console.print(plain(f"Waived by {waiver.by}: {_finding(waiver)}. {waiver.reason}", "yellow"))


def _why(entry: Entry) -> str:
    if entry.reasons:
        return entry.reasons[0].rule
    return "proven" if entry.proven else f"{upper_bound(entry.open_drop)} open" if entry.open_drop else ""


def _finding(waiver: Waiver) -> str:
    where = ", ".join(filter(None, [waiver.task, waiver.metric, waiver.slice]))
    return f"{waiver.rule} ({where})" if where else waiver.rule
