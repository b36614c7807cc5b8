"""The labelling screen. It shows one item of a queue at a time: a shadow's disagreements, or a sheet's rows."""

from typing import Any

from slmgate.data.chat import as_list
from slmgate.data.labels import LabelledMeanwhileError
from slmgate.errors import UsageError
from slmgate.files.images import data_url, with_urls
from slmgate.records import as_text
from slmgate.report.examples import mark_differences
from slmgate.results.ledger import Entry
from slmgate.viewer import decisions
from slmgate.viewer.queues import Queue
from slmgate.viewer.shadows import ShadowQueue
from slmgate.viewer.sheets import open_sheet
from slmgate.viewer.visit import Page, Redirect, Site, Visit, address

_MOST_UNDONE = 20
_SHEET = "sheet-"


def queue_list(visit: Visit) -> Page:
    queues = []
    for place in range(len(visit.site.sheets)):
        queue = _queue(visit, f"{_SHEET}{place}")
        progress = queue.state()[1]
        queues.append((f"{_SHEET}{place}", queue.title, f"{progress.labelled:,} labelled, {progress.left:,} to go"))
    shadows: dict[object, Entry] = {}
    for entry in decisions.newest_first(visit):
        if entry.command == "shadow":
            shadows.setdefault((entry.candidate_fingerprint, entry.baseline_fingerprint, *entry.tasks), entry)
    for entry in sorted(shadows.values(), key=lambda entry: entry.decision != "inconclusive"):
        state = "waits for a verdict" if entry.decision == "inconclusive" else f"decided: {entry.decision}"
        queues.append((entry.id, f"Shadow of {entry.candidate} beside {entry.baseline}", state))
    return Page("queues.html", {"queues": queues})


def screen(visit: Visit, problem: str = "") -> Page:
    """The next item, or the one that the address names."""
    queue = _queue(visit, visit["queue"])
    item, progress = queue.state(visit["item"])
    answers = {name: [text] for name, text in item.answers.items()} if item else {}
    if item and len(answers) == 2:
        answers = dict(zip(answers, mark_differences(*item.answers.values()), strict=True))
    values = {"title": queue.title, "item": item, "answers": answers, "progress": progress, "problem": problem}
    given: dict[str, list[tuple[str, str]]] = {}
    for title, value in item.given.items() if item else ():
        shown = {part for parts in given.values() for part in parts if part[0] == "image"}
        given[title] = [part for part in _parts(value) if part not in shown]
    return Page("label.html", values | {"given": given})


def _parts(given: Any) -> list[tuple[str, str]]:
    """What a model was given, as texts and images. Each has its kind, and an image is a data URL."""
    if not (isinstance(given, list) and all(isinstance(turn, dict) and "role" in turn for turn in given)):
        return [("text", as_text(given))]
    parts = []
    for turn in with_urls(given, data_url):
        said = [*as_list(turn.get("content")), turn.get("tool_calls")]
        images = [url for part in said if (url := _data_url(part))]
        texts = (part.get("text", part) if isinstance(part, dict) else part for part in said if not _data_url(part))
        parts += [("text", f"{turn['role']}: {' '.join(map(as_text, filter(None, texts)))}")]
        parts += [("image", url) for url in images]
    return parts


def _data_url(part: object) -> str | None:
    match part:
        case {"image_url": {"url": str(url)}} if url.startswith("data:image/"):
            return url
    return None


def label(visit: Visit) -> Page | Redirect:
    """A label that would overrule one that the person has not seen leads to that one."""
    if not (visit["choice"] or visit["typed"].strip()):
        raise UsageError("Type the right answer, or skip this item.")
    try:
        given = _queue(visit, visit["queue"]).give(*(visit[key] for key in ("item", "seal", "choice", "typed", "seen")))
    except LabelledMeanwhileError as error:
        return screen(visit, f"{error} Yours is not saved. Give it again to replace theirs.")
    return _back_to_screen(visit, [*visit.every("done"), given.entry])


def undo(visit: Visit) -> Redirect:
    done = visit.every("done")
    if done:
        _queue(visit, visit["queue"]).undo(done.pop())
    return _back_to_screen(visit, done)


def proceed(visit: Visit) -> Page | Redirect:
    return _queue(visit, visit["queue"]).proceed(visit["step"], visit["value"]) or _back_to_screen(
        visit, visit.every("done")
    )


def close_queues(site: Site) -> None:
    while site.queues:
        site.queues.popitem()[1].close()


def _back_to_screen(visit: Visit, done: list[str]) -> Redirect:
    """The address holds the entries that this tab has made, so a tab undoes only its own labels."""
    return Redirect(address("label", queue=visit["queue"], done=done[-_MOST_UNDONE:]))


def _queue(visit: Visit, key: str) -> Queue:
    """`key` is a sheet's number, or the id of a shadow's decision."""
    site = visit.site
    if key not in site.queues:
        sheets = {f"{_SHEET}{place}": path for place, path in enumerate(site.sheets)}
        if key in sheets:
            site.queues[key] = open_sheet(sheets[key], site.config, site.by)
        elif key.startswith(_SHEET):
            raise UsageError("There is nothing to label at this address. `slmgate view --label FILE` opens a sheet.")
        else:
            # An open shadow holds its whole log, so only one stays open.
            for other in site.queues.keys() - sheets.keys():
                site.queues.pop(other).close()
            site.queues[key] = ShadowQueue(decisions.find(visit, key), site.config, site.by)
    queue: Queue = site.queues[key]
    return queue
