"""The labelling screen. It shows one item of a queue at a time: a shadow's disagreements, or a sheet's rows."""

from slmgate.errors import UsageError
from slmgate.report.differences import mark_differences
from slmgate.results.ledger import Entry
from slmgate.viewer import decisions
from slmgate.viewer.queues import Queue
from slmgate.viewer.shadows import Disagreements
from slmgate.viewer.sheets import open_sheet
from slmgate.viewer.visit import Page, Redirect, Site, Visit, address

_MOST_UNDONE = 20
_SHEET = "sheet-"


def queue_list(visit: Visit) -> Page:
    queues = []
    for place in range(len(visit.site.sheets)):
        queue = _queue(visit, f"{_SHEET}{place}")
        status = queue.state()[1]
        queues.append((f"{_SHEET}{place}", queue.title, f"{status.labelled:,} labelled, {status.left:,} to go"))
    shadows: dict[object, Entry] = {}
    for entry in decisions.newest_first(visit):
        if entry.command == "shadow":
            shadows.setdefault((entry.candidate_fingerprint, entry.baseline_fingerprint, *entry.tasks), entry)
    for entry in sorted(shadows.values(), key=lambda entry: entry.decision != "inconclusive"):
        state = "waits for a verdict" if entry.decision == "inconclusive" else f"decided: {entry.decision}"
        queues.append((entry.id, f"Shadow of {entry.candidate} beside {entry.baseline}", state))
    return Page("queues.html", {"queues": queues})


def screen(visit: Visit) -> Page:
    queue = _queue(visit, visit["queue"])
    item, status = queue.state()
    answers = {name: [text] for name, text in item.answers.items()} if item else {}
    if item and len(answers) == 2:
        answers = dict(zip(answers, mark_differences(*item.answers.values()), strict=True))
    return Page("label.html", {"title": queue.title, "item": item, "answers": answers, "status": status})


def label(visit: Visit) -> Redirect:
    _queue(visit, visit["queue"]).label(visit["item"], visit["choice"], visit["typed"])
    return _back_to_screen(visit, [*visit.every("done"), visit["item"]])


def undo(visit: Visit) -> Redirect:
    done = visit.every("done")
    if done:
        _queue(visit, visit["queue"]).undo(done.pop())
    return _back_to_screen(visit, done)


def proceed(visit: Visit) -> Page | Redirect:
    return _queue(visit, visit["queue"]).proceed(visit["value"]) or _back_to_screen(visit, visit.every("done"))


def close_queues(site: Site) -> None:
    while site.queues:
        site.queues.popitem()[1].close()


def _back_to_screen(visit: Visit, done: list[str]) -> Redirect:
    """The address holds what this tab has labelled, so a tab undoes only its own labels."""
    return Redirect(address("label", queue=visit["queue"], done=done[-_MOST_UNDONE:]))


def _queue(visit: Visit, key: str) -> Queue:
    """`key` is a sheet's number, or the id of a shadow's decision."""
    site = visit.site
    if key not in site.queues:
        sheets = {f"{_SHEET}{place}": path for place, path in enumerate(site.sheets)}
        if key in sheets:
            site.queues[key] = open_sheet(sheets[key], site.config)
        elif key.startswith(_SHEET):
            raise UsageError("There is nothing to label at this address. `slmgate view --label FILE` opens a sheet.")
        else:
            site.queues[key] = Disagreements(decisions.find(visit, key), site.config, site.by)
    queue: Queue = site.queues[key]
    return queue
