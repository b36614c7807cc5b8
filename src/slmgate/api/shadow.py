"""`shadow`: decides on a release from unlabelled traffic."""

import tempfile
from pathlib import Path
from typing import Any, Unpack

import msgspec
from msgspec.structs import replace

from slmgate.api.labels import data_incident
from slmgate.checks.shadow.logged import LOGGED
from slmgate.checks.shadow.session import Session
from slmgate.checks.shadow.sheet import Exchange, check_sheet
from slmgate.checks.shadow.tally import BATCH
from slmgate.checks.shadow.work import wants_logged
from slmgate.config.arguments import verb
from slmgate.data.columns import Columns
from slmgate.data.registry import to_row
from slmgate.errors import UsageError
from slmgate.files.rows import Reading
from slmgate.files.tables import write_table
from slmgate.progress import log
from slmgate.results.decision import Decision
from slmgate.results.shadow import Setup
from slmgate.runs.options import ModelLike, RunOptions
from slmgate.runs.workspace import Workspace
from slmgate.wording import count

AUDIT = 0.25
_LEAST_AUDIT = 0.05


@verb
def shadow(
    model: ModelLike,
    baseline: ModelLike | None = None,
    *,
    traffic: str | Path,
    labels: str | Path | None = None,
    sheet: str | Path | None = None,
    ask: int | None = None,
    by: str | None = None,
    judge: bool = False,
    audit: float = AUDIT,
    incidents: str | None = None,
    columns: Columns | None = None,
    reading: Reading | None = None,
    **options: Unpack[RunOptions],
) -> Decision:
    """Decides whether `model` may replace the baseline on real traffic, with labels only where their answers differ.

    The decision is inconclusive while it needs labels or traffic. `decision.shadow.next` then lists the ids to label.

    Args:
        model: The candidate.
        baseline: A model, or `logged` for the answers in the log. The default is the project's baseline.
        traffic: A log of inputs, in any format that a dataset may have.
        labels: Rows of `{id, expected}`, or a filled sheet. They are added to the task's labels file.
        sheet: Where to write the next disagreements, blind. Labels that this file already holds are kept first.
        ask: How many disagreements the sheet should hold. The default is the next few, 20 at most.
        by: Who gave the labels that name nobody. The default is the user's login name.
        judge: Whether the task's calibrated judge labels first.
        audit: The share of the judge's labels that a person checks.
        incidents: A dataset, to whose incidents the confirmed losses are added.
        columns: The log's columns, if they do not have the usual names. `expected` names the logged answer.
        reading: How to read a log that does not say it itself.
        options: `task` or `scorer`, and how to run the models, as for `gate`.

    Example:
        >>> decision = slmgate.shadow("next", traffic="traffic.jsonl", sheet="sheet.csv")
        >>> decision.decision, decision.shadow.state
        ('inconclusive', 'labels')

    Example:
        >>> decision = slmgate.shadow("next", "prod", traffic="traffic.jsonl", scorer="exact")
        >>> decision.decision, len(decision.shadow.next) > 0
        ('inconclusive', True)
    """
    if unused := [name for name in ("suite", "data", "split", "limit") if options.get(name)]:
        raise UsageError(f"A shadow reads its inputs from `traffic`, as far as it needs. It takes no `{unused[0]}`.")
    if not _LEAST_AUDIT <= audit <= 1 or ask == 0:
        raise UsageError(f"--audit must be from {_LEAST_AUDIT} to 1, and --ask at least 1.")
    sheet = None if sheet is None else Path(sheet)
    if sheet:
        check_sheet(sheet)
    with Workspace(options) as project:
        critical = project.options.get("critical") or ()
        logged = wants_logged(project, baseline, Path(traffic))
        candidate, rival = project.model(model), None if logged or baseline is None else project.model(baseline)
        setup = Setup(
            candidate=_reference(project, model) or candidate.name,
            baseline=LOGGED if logged else _reference(project, baseline),
            traffic=str(Path(traffic).absolute()),
            options=_storable(options),
            critical=tuple(critical),
            columns=msgspec.to_builtins(columns or Columns()),
            reading=msgspec.to_builtins(reading or Reading()),
            judge_audit=audit if judge else None,
        )
        session = Session(project, setup, candidate, rival)
        exchange = Exchange(session, by or "")
        session.labels.warn_of_disputes()
        if sheet:
            exchange.keep_sheet(sheet)
        if labels and Path(labels).resolve() != session.labels.path.resolve():
            exchange.keep(Path(labels))
        session.advance(ask or BATCH)
        decision = session.decide(sheet if sheet and exchange.refill(sheet, ask) else None)
        if incidents:
            _add_incidents(session, incidents)
        return decision


def _reference(project: Workspace, model: object) -> str | None:
    """How to find a model again from another folder. A URL may hold a key, so it is not kept."""
    if not isinstance(model, str | Path) or "://" in str(model):
        return None
    return str(model) if model in project.config.models or not Path(model).exists() else str(Path(model).absolute())


def _storable(options: RunOptions) -> dict[str, Any] | None:
    chosen = {key: value for key in ("task", "scorer", "max_tokens", "policy") if (value := options.get(key))}
    try:
        return dict(msgspec.to_builtins(chosen))
    except TypeError:
        return None


def _add_incidents(session: Session, dataset: str) -> None:
    """An incident's id is its input's hash, since the ids of a log may be taken in the dataset."""
    work = session.work
    losses = [(number, gain) for number, gain in session.visit.gains.items() if gain.labelled and gain.ranges[0][0] < 0]
    examples = [
        replace(work.task.examples[number], id=f"traffic-{work.traffic.keys[number]}", expected=gain.expected)
        for number, gain in losses
    ]
    if not examples:
        log.warning("No loss has been confirmed by a person's label, so %s gets no incident.", dataset)
        return
    with tempfile.TemporaryDirectory() as folder:
        write_table(path := Path(folder, "shadow-losses.jsonl"), map(to_row, examples))
        published = data_incident(path, name=dataset, config=session.project.config.place.file)
    log.info("%s@%d has %s from this shadow.", dataset, published.version, count(len(examples), "incident"))
