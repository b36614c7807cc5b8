"""The report of a decision, and of a model's status."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from msgspec.structs import replace

from slmgate.records import OVERALL, RECALL, SCORE
from slmgate.report import measures, selection, wording
from slmgate.report.document import Document, Examples, Forest, Item, Items, Line, Link, Section, Table, Tile, facts
from slmgate.report.selection import RowKey, has_fallen, key, leads, loss
from slmgate.report.wording import count, percent, shorten, upper_bound
from slmgate.results.checklist import Requirement, Status
from slmgate.results.decision import Decision, Difference, Reason, Row, Side
from slmgate.results.shadow import Differing, Shadow

_DROP_RULES = ("critical-regression", "collapse", "slice-regression", "regression")
_EXPLAIN_A_DROP = ("token-limit", "prompt", "cut-prompt", "overflow")
_STOPS = {None: "", "smoke": " (stopped at the smoke test)", "early": " (stopped early)"}
_TONES = {"failed": "block", "open": "inconclusive", "not tested": "inconclusive", "waived": "warn", "met": "pass"}
_BY_LEVEL = {
    "block": "Remove the cause of this finding, and run the command again.",
    "inconclusive": "Supply what this finding says is missing, and run the command again.",
    "warn": "Check this warning before you ship. `--fail-on warn` makes warnings stop a release.",
}
_MOST_NAMED = 6
_FIRST_OF_A_RULE = 3
_LONGEST_NAME = 60


def decision_document(decision: Decision) -> Document:
    """The report of a `decision`."""
    findings = by_cause(decision.reasons, decision.rows)
    worst = findings[0] if findings and findings[0].level != "note" else None
    rows = [decision.pooled, *shown_rows(decision)] if decision.pooled else shown_rows(decision)
    items = finding_items(findings, decision.rows if decision.changed else [])
    waivers = [Item("waiver", wording.waiver(one), "warn") for one in decision.waivers]
    explanations = sorted(decision.explanations, key=lambda one: one.kind == "field")  # A field's row shows the same.
    common = Items([Item(shorten(one.task, 20), one.message) for one in explanations], noun="finding", most=2)
    return Document(
        ruling=decision.decision,
        tone=decision.decision,
        headline=headline(decision),
        sides=[_side(role, side) for role, side in wording.sides(decision).items()],
        summary=[
            *([items[0]._replace(label="worst")] if worst else []),
            Item("proved", _proved(decision) + _untested(decision)),
            *_next_step(decision, worst),
        ],
        sections=[
            checklist(decision.requirements, has_findings=True, is_stored=bool(decision.id)),
            Section("waivers", "Waivers", [Items(waivers, noun="waiver", most=10)]),
            Section(
                "reasons",
                "Other findings" if worst else "Notes",
                [Items(items[1:] if worst else items, noun="finding", most=4)],
            ),
            Section("scores", "Scores", [forest(rows, decision.reasons)], "in percent; changes in points"),
            Section("shadow", "Where the answers differ", [facts(_of_shadow(decision.shadow))]),
            Section("explanations", "What the losses have in common", [common]),
            *measures.device_sections(decision),
            *map(measures.calibration_section, decision.calibrations),
            _differences(decision),
            _examples(decision),
        ],
        tiles=list(_tiles(decision, rows)),
        records={
            **{
                f"{role.capitalize()} manifests, of the runs {' '.join(side.runs)}": side.manifests
                for role, side in wording.sides(decision).items()
                if side.manifests
            },
            "Policy": decision.policy,
        },
    )


def status_document(status: Status) -> Document:
    """The report of a model's `status`."""
    if not status.requirements:
        return Document("ready", "pass", f"{status.model} is the promoted baseline")
    worst, against = status.requirements[0], f" in place of {status.baseline}" if status.baseline else ""
    sections = [checklist(status.requirements)]
    if status.ready:
        promote = Item("next", "Make it the baseline.", "next", command=status.next)
        return Document("ready", "pass", f"{status.model} can be promoted{against}", (), [promote], sections)
    summary = [Item("worst", f"{worst.name}. {worst.why}", _TONES[worst.state])]
    if status.next:
        summary.append(Item("next", "Start with this command.", "next", command=status.next))
    headline = f"{status.model} cannot be promoted yet{against}"
    return Document(worst.state, _TONES[worst.state], headline, (), summary, sections)


# The first screen


def headline(decision: Decision) -> str:
    """The ruling, with the largest drop that is shown or else the largest that remains possible."""
    baseline, candidate = _names(decision)
    shown, bound = _shown_drop(decision), _bound(decision)
    if decision.decision == "block":
        parts = [f"{candidate} may not replace {baseline}", shown]
    elif decision.decision == "inconclusive":
        parts = [f"The evidence does not show whether {candidate} may replace {baseline}", shown or bound]
    elif any(reason.standing and not reason.waiver for reason in decision.reasons):
        parts = [f"{candidate} passes what was tested here, but an earlier failure still bars its promotion", shown]
    elif any(reason.waiver for reason in decision.reasons):
        parts = [f"{candidate} passes against {baseline} only by waiver", shown or bound]
    elif shown or any(has_fallen(row) for row in decision.rows if row.critical or row.metric == SCORE):
        parts = [f"{candidate} is not blocked, though it scores below {baseline} in places", shown]
    elif decision.proven:
        warned = ", with warnings" if decision.decision == "warn" else ""
        parts = [f"{candidate} may replace {baseline}{warned}", bound]
    else:
        parts = [f"{candidate} is not shown to be worse than {baseline}", bound]
    return "; ".join(filter(None, parts)) + _STOPS[decision.stopped]


def _names(decision: Decision) -> tuple[str, str]:
    """What to call the baseline and the candidate. Files get the shortest path that tells them apart."""
    old, new = decision.baseline, decision.candidate
    if old.model == new.model:
        name = wording.told_apart([old.model], _LONGEST_NAME)[old.model]
        for what, before, after in (
            ("weights", old.weights_sha256, new.weights_sha256),
            ("run", "".join(old.runs), "".join(new.runs)),
        ):
            if before and after and before[:8] != after[:8]:
                return f"{name} ({what} {before[:8]})", f"{name} ({what} {after[:8]})"
        return f"{name} as the baseline", name

    def ending(side: Side, parts: int) -> str:
        is_file = not side.manifests or PurePath(side.model).is_absolute()
        return str(PurePath(*PurePath(side.model).parts[-parts:])) if is_file else side.model

    depths = range(1, max(len(PurePath(side.model).parts) for side in (old, new)) + 1)
    endings = ((ending(old, parts), ending(new, parts)) for parts in depths)
    both = next((both for both in endings if both[0] != both[1]), (old.model, new.model))
    baseline, candidate = wording.told_apart(both, _LONGEST_NAME).values()
    return baseline, candidate


def _side(role: str, side: Side) -> Item:
    digest = (side.weights_sha256 or "")[:12]
    if side.pinned == "verified":
        return Item(role, side.model, tag=f"weights verified {digest}".strip())
    return Item(role, side.model, "warn", f"weights NOT VERIFIED: {side.pinned or 'no manifest'} {digest}".strip())


def _place(row: Row, decision: Decision) -> str:
    """A row's name in a sentence."""
    if leads(row):
        return shorten(row.task, _LONGEST_NAME)
    has_several = len({one.task for one in decision.rows}) > 1
    name = shorten(wording.row_name(row), _LONGEST_NAME)
    return f"{name} of {shorten(row.task, _LONGEST_NAME)}" if has_several else name


def _shown_drop(decision: Decision) -> str | None:
    """The largest drop that a finding shows, and what that task lost overall."""
    named = {key(reason) for reason in decision.reasons if reason.level != "note" and not reason.standing}
    rows = [row for row in decision.rows if key(row) in named and has_fallen(row) and loss(row) > 0]
    if not rows:
        return None
    worst = max(rows, key=lambda row: (not row.marginal, round(loss(row), 3), leads(row)))
    overall = next((row for row in rows if leads(row) and row.task == worst.task and row is not worst), None)
    rest = f", and {percent(loss(overall))} overall" if overall else ""
    return f"it is {percent(loss(worst))} points worse on {_place(worst, decision)}{rest}"


def _widest(decision: Decision) -> Row | None:
    """The critical row that leaves the largest drop open."""
    critical = [row for row in decision.rows if row.critical]
    return max(critical, key=lambda row: (row.open_drop, leads(row)), default=None)


def _passed_early(decision: Decision) -> bool:
    return any(reason.rule == "early-pass" for reason in decision.reasons)


def _bound(decision: Decision) -> str:
    widest = _widest(decision)
    if widest is None or decision.open_drop is None or decision.open_drop == 1 or _is_misread(decision):
        return "no drop is ruled out"
    if _passed_early(decision) and decision.proven:
        return "a drop beyond the tolerance is ruled out"
    drop = upper_bound(decision.open_drop)
    if decision.proven:
        return f"a drop of more than {drop} is ruled out" if decision.open_drop else "a drop is ruled out"
    where = "" if leads(widest) else f" on {_place(widest, decision)} ({count(widest.n, 'example')})"
    return f"a drop of up to {drop} remains possible{where}"


def _is_misread(decision: Decision) -> bool:
    """Whether a shadow's intervals rest on answers or labels that the scorer could not read."""
    return decision.shadow is not None and any(
        (reason.rule, reason.level) == ("not-evaluated", "inconclusive") and reason.slice in (None, OVERALL)
        for reason in decision.reasons
    )


def _proved(decision: Decision) -> str:
    """What the intervals say of the overall scores, and of the critical row that says least."""
    overall = [row for row in decision.rows if leads(row) and row.critical]
    if not overall or _is_misread(decision):
        return "Nothing about the score."
    if decision.stopped == "early" or _passed_early(decision):
        found = "showed" if decision.stopped else "ruled out"
        return (
            f"A sequential test {found} a drop beyond the tolerance. The table's intervals do not allow for the early "
            "stop, so the true ones are wider."
        )
    row = max(overall, key=lambda row: row.open_drop)
    others = " No other task's overall score leaves more open." if overall[1:] else ""
    least = (row.lo if row.lower_is_better else -row.hi) if row.lo is not None and row.hi is not None else 0
    if has_fallen(row) and least > 0:
        said = f"the drop is between {percent(least)} and {percent(row.open_drop)} points"
    else:
        said = _ruled_out(row)
    sentences = f"On {shorten(row.task, _LONGEST_NAME)} overall, {said}.{others}"
    widest = _widest(decision)
    if widest and not leads(widest) and decision.decision != "block":
        size = count(widest.n, "padded example" if widest.slice.startswith("context:") else "example")
        sentences += f" On {_place(widest, decision)}, with {size}, {_ruled_out(widest)}."
    return sentences


def _untested(decision: Decision) -> str:
    n = sum(not (one.tested or one.is_settled) for one in decision.requirements)
    return f" This command did not test {count(n, 'requirement')} of the checklist." if n else ""


def _ruled_out(row: Row) -> str:
    if row.open_drop >= 1:
        return "no drop is ruled out"
    return f"a drop of more than {upper_bound(row.open_drop)} is ruled out" if row.open_drop else "a drop is ruled out"


def _next_step(decision: Decision, worst: Reason | None) -> Iterator[Item]:
    """One thing to do about the worst finding. A failure that is in the ledger can also be waived."""

    def step(text: str, command: str | None = None, label: str = "next") -> Item:
        return Item(label, text, "next", command=command, is_advice=True)

    if worst is None or worst.waiver:
        if decision.status_command:
            yield step("See whether it can be promoted.", decision.status_command)
        return
    unsettled = [one for one in decision.requirements if one.tested and not one.is_settled]
    own = [one for one in unsettled if worst.rule in one.rules and one.task in (worst.task, None)]
    requirement = next((one for one in own if (one.metric, one.slice) == (worst.metric, worst.slice)), None)
    requirement = requirement or next(iter(own), None)
    # A comparison that is not fair, as when the token limit cut the outputs, must be mended before the model is.
    unfair = (one for one in decision.reasons if one.rule in _EXPLAIN_A_DROP and one.task == worst.task and one.advice)
    if worst.level == "block" and worst.slice and (cause := next(unfair, None)):
        yield step(f"{cause.advice} Then run the command again.")
        return
    advice = _shadow_step(decision) or worst.advice or _BY_LEVEL[worst.level]
    if requirement and requirement.next and _lacks_examples(requirement) and not decision.shadow:
        advice = "Only a part of the task was run. Run all of its examples."
    command = requirement.next if requirement else None
    has_examples = decision.changed and (worst.slice or worst.examples)
    is_this_report = command and command.startswith("slmgate show ")
    yield step(advice, None if is_this_report and not has_examples else command)
    if requirement and requirement.waive:
        yield step("Accept it, with your own reason and name.", requirement.waive, "or")


def _lacks_examples(requirement: Requirement) -> bool:
    return requirement.state == "open" and requirement.check in ("drop", "collapse") and not requirement.final


def _shadow_step(decision: Decision) -> str | None:
    shadow = decision.shadow
    if shadow is None or decision.decision != "inconclusive":
        return None
    if shadow.state == "labels" and shadow.sheet:
        return (
            "In the sheet, fill in `right` (A, B, both, neither or skip) or type the gold in `expected`, and run the "
            "same command again. Or label in the viewer."
        )
    if shadow.state == "labels":
        return "Label the disagreements in the viewer. For a blind sheet of them, add `--sheet FILE.csv`."
    if shadow.state == "traffic":
        return "Run the same command on a longer log. The outputs and labels so far are kept."
    return None


def shown_rows(decision: Decision) -> list[Row]:
    """The rows of a `decision`. Those of a shadow with no labels have no estimate, though their `delta` is zero."""
    if _has_no_labels(decision):
        return [replace(row, delta=None) if row.baseline is None else row for row in decision.rows]
    return decision.rows


def _has_no_labels(decision: Decision) -> bool:
    shadow = decision.shadow
    return shadow is not None and shadow.differ > 0 and not (shadow.labelled or shadow.judged)


def _tiles(decision: Decision, rows: list[Row]) -> Iterator[Tile]:
    gravest = {reason.task: selection.LEVELS.index(reason.level) for reason in reversed(decision.reasons)}
    overall = sorted(filter(leads, rows), key=lambda row: gravest.get(row.task, len(selection.LEVELS)))
    for row in overall[:4]:
        if decision.shadow:
            value = "not known yet" if row.delta is None else f"{wording.points(row.delta)} points"
            note = f"{wording.interval(row)} points"
        else:
            value, note = f"{percent(row.baseline)}% → {percent(row.candidate)}%", f"{wording.points(row.delta)} points"
        yield Tile(f"Score on {row.task}", value, f"{note}, {wording.verdict(row)}", selection.shown_verdict(row))
    if shadow := decision.shadow:
        labelled = f"{shadow.labelled + shadow.judged:,} labelled"
        yield Tile("Answers that differ", f"{shadow.differ:,} of {shadow.inputs:,}", labelled)
    else:
        first, *others = _changed_counts(decision)
        yield Tile("Examples that changed", first, ", ".join(others))


# The checklist


def checklist(requirements: Sequence[Requirement], *, has_findings: bool = False, is_stored: bool = False) -> Section:
    """Every one of the `requirements`, with those that are alike on one line.

    Args:
        requirements: The failed ones first.
        has_findings: Whether the report's findings already explain those that were tested.
        is_stored: Whether the evidence is in the ledger, where it may count for a promotion.
    """

    def line(one: Requirement) -> tuple[str, str, str | None]:
        if not has_findings or one.state == "waived":
            return one.state, one.why, one.next
        if not one.tested:
            return (
                "not tested" if one.state == "open" else one.state,
                one.why.removeprefix("Not tested here."),
                one.next,
            )
        is_partial = one.state == "met" and not one.final and is_stored
        return one.state, "This evidence is not enough for a promotion." if is_partial else "", None

    alike = defaultdict(list)
    for one in requirements:
        alike[line(one)].append(one)
    items = [
        Item(state, f"{_named(group)}. {why}" if why else _named(group), _TONES[state], command=command)
        for (state, why, command), group in alike.items()
    ]
    tally = Counter(line(one)[0] for one in requirements)
    return Section("checklist", "Checklist", [Items(items)], ", ".join(f"{n:,} {state}" for state, n in tally.items()))


def _named(requirements: list[Requirement]) -> str:
    """Such as "tickets: fair, drop (overall, lang:de)". Only a long list of met ones is cut."""
    most = _MOST_NAMED if requirements[0].state == "met" else 10 * _MOST_NAMED
    tasks: dict[str | None, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for one in requirements:
        metric = None if one.metric == SCORE and one.slice else one.metric
        slice = None if one.slice == OVERALL and metric else one.slice
        tasks[one.task][one.check] += filter(None, [" in ".join(filter(None, [metric, slice]))])
    named = []
    for task, checks in tasks.items():
        own = ", ".join(f"{name} ({wording.some(parts, most)})" if parts else name for name, parts in checks.items())
        named.append(f"{task}: {own}" if task else own)
    return "; ".join(named)


# Findings


def by_cause(reasons: Sequence[Reason], rows: Sequence[Row]) -> list[Reason]:
    """One reason for each cause: the most serious first, and of those the largest drop that is shown.

    A slice that is shown to have fallen about as far as its task is named in the task's reason.
    """
    row_of = {key(row): row for row in rows}
    # A reason that is waived, or carried over from an earlier decision, says more than that its row fell.
    plain = [reason for reason in reasons if reason.rule in _DROP_RULES and not (reason.waiver or reason.standing)]
    drops = {key(reason): reason for reason in reversed(plain) if key(reason) in row_of}

    def rank(reason: Reason) -> int:
        return selection.LEVELS.index(reason.level)

    def cause(reason: Reason) -> Reason:
        if drops.get(key(reason)) is reason:
            for broader in _same_drop(row_of[key(reason)], row_of):
                if (found := drops.get(key(broader))) and rank(found) <= rank(reason):
                    return cause(found)
        return reason

    def size(reason: Reason) -> float:
        row = row_of.get(key(reason))
        if row and has_fallen(row):
            return loss(row)
        return (reason.amount or 0.0) if reason.rule == "class-collapse" else 0.0

    # Whatever makes the comparison unfair comes before the drops of its level, since it may be their cause.
    ordered = sorted(reasons, key=lambda one: (rank(one), bool(one.waiver), one.check != "fair", -size(one)))
    echoes = defaultdict(list)
    for reason in ordered:
        if (found := cause(reason)) is not reason:
            row = row_of[key(reason)]
            echoes[found].append(f"{wording.row_name(row)} ({wording.points(row.delta)})")
    return [
        replace(one, message=f"{one.message} A similar drop shows in {wording.some(echoes[one], 4)}.")
        if echoes[one]
        else one
        for one in ordered
        if cause(one) is one
    ]


def _same_drop(row: Row, row_of: dict[RowKey, Row]) -> Iterator[Row]:
    """The broader rows that account for this one: its task's overall row, or the score that its metric is part of."""
    overall, score = row_of.get((row.task, row.metric, OVERALL)), row_of.get((row.task, SCORE, row.slice))
    if overall and overall is not row and has_fallen(row) and _fell_alike(row, overall):
        yield overall
    if score and score is not row and row.worse == score.worse and _is_near(loss(row), loss(score)):
        yield score


def _fell_alike(row: Row, overall: Row) -> bool:
    """Whether the slice's drop is near the task's, and the rest of the task fell at least half as far."""
    lost_elsewhere = loss(overall) * overall.n - loss(row) * row.n
    return _is_near(loss(row), loss(overall)) and lost_elsewhere >= loss(overall) / 2 * (overall.n - row.n)


def _is_near(drop: float, other: float) -> bool:
    return other / 1.5 <= drop <= other * 1.5


def finding_items(reasons: Sequence[Reason], rows: Sequence[Row] = ()) -> list[Item]:
    """An item for each of the `reasons`. One that names one of the `rows`, or a class, leads to its examples."""
    row_of = {key(row): row for row in rows}

    def link(reason: Reason) -> Link | None:
        if (row := row_of.get(key(reason))) and (row.worse or loss(row) > 0):
            return Link(row.task, row.metric, row.slice, row.of_class)
        stem, _, name = (reason.metric or "").partition(".")
        return Link(reason.task or "", reason.metric or "", OVERALL, name) if rows and stem == RECALL else None

    # One rule with many rows must not push the other rules of its level out of a short report.
    seen: Counter[tuple[str, str]] = Counter()
    ranked = []
    for one in reasons:
        seen[one.level, one.rule] += 1
        ranked.append(((selection.LEVELS.index(one.level), seen[one.level, one.rule] > _FIRST_OF_A_RULE), one))
    ranked.sort(key=lambda pair: pair[0])
    return [Item(one.level, one.message, one.level, one.rule, link=link(one)) for _, one in ranked]


# The evidence


def forest(rows: Sequence[Row], reasons: Sequence[Reason], most: int = 8) -> Forest:
    """The `rows` by concern, as the `reasons` give it. A short report shows the first `most`."""
    named = selection.row_levels(reasons)
    telling: list[Row] = []
    quiet: list[Row] = []
    for row in selection.by_concern(rows, reasons):
        is_telling = key(row) in named or (selection.is_main(row) and not selection.says_nothing(row))
        (telling if is_telling else quiet).append(row)
    return Forest(telling, quiet, most=most)


def _of_shadow(shadow: Shadow | None) -> list[tuple[str, str | None]]:
    if shadow is None:
        return []
    overall, *slices = shadow.slices
    agree = overall.n - overall.differ
    labels = [f"{shadow.labelled:,} of {count(shadow.differ, 'disagreement')} labelled by a person"]
    labels += [f"{n:,} {what}" for what, n in {"by the judge": shadow.judged, "skipped": shadow.skipped}.items() if n]
    if shadow.state == "labels" and shadow.labels_left:
        labels.append(f"about {shadow.labels_left:,} more needed")
    # A change seen once is not a pattern, and showing it would reveal who gave which answer on the sheet.
    patterns = [one for one in shadow.transitions if one.count > 1][:_MOST_NAMED]
    has_labels = shadow.labelled or shadow.skipped or shadow.judged
    return [
        ("traffic", f"{shadow.visited:,} of {count(shadow.rows, 'row')} read, {count(shadow.inputs, 'input')} asked"),
        ("agreement", f"{percent(agree / overall.n)}% ({agree:,} of {count(overall.n, 'row')})" if overall.n else None),
        ("labels", ", ".join(labels)),
        ("differ by slice", _shares(slices)),
        ("differ by field", _shares(shadow.fields)),
        *((count(one.count, "time"), f"{one.baseline} -> {one.candidate}") for one in patterns),
        ("group", shadow.group),
        *(
            (
                one.metric,
                f"{percent(one.baseline)}% -> {percent(one.candidate)}%, with a floor of {percent(one.floor)}%",
            )
            for one in shadow.floors
        ),
        ("sheet", shadow.sheet) if shadow.sheet else ("label next", ", ".join(shadow.next)),
        # A report is passed on, so it leaves out where the project lies on this machine.
        (
            "kept in",
            f"{PurePath(*PurePath(shadow.labels_file).parts[-2:])} (commit its folder)" if has_labels else None,
        ),
    ]


def _shares(parts: list[Differing]) -> str:
    """The highest shares of disagreement. One disagreement in a tiny slice does not come first."""
    ranked = sorted((part for part in parts if part.n), key=lambda part: -part.differ / (part.n + 10))
    named = [f"{part.name} {percent(part.differ / part.n)}% ({part.differ:,} of {part.n:,})" for part in ranked]
    return wording.some(named, _MOST_NAMED)


def _differences(decision: Decision) -> Section:
    def line(difference: Difference) -> Line:
        before, after = ("(none)" if one is None else one for one in (difference.baseline, difference.candidate))
        name = f"{difference.key} ({difference.task})" if difference.task else difference.key
        if difference.key.endswith("sha256"):
            return Line([name, shorten(before, 15), shorten(after, 15)])
        return Line([name, *wording.shorten_both(before, after, wording.QUOTE)])

    lines = [line(one) for one in decision.differences]
    if lines:
        notes = []
    elif decision.baseline.manifests and decision.candidate.manifests:
        is_verified = decision.baseline.pinned == decision.candidate.pinned == "verified"
        notes = ["Nothing." if is_verified else "Nothing that is recorded, but the weights are not verified."]
    else:
        notes = ["Unknown: a file of scores has no manifest."]
    table = Table(lines, ["input", "baseline", "candidate"], noun="difference", most=4)
    return Section("differences", "What differs", [table], "between the inputs of the two runs", notes)


def _examples(decision: Decision) -> Section:
    counts, shadow, notes = _changed_counts(decision), decision.shadow, []
    aside = f"{', '.join(counts[:-1])} ({counts[-1]} and not shown)" if decision.heldout_changed else ", ".join(counts)
    if shadow and _has_no_labels(decision):
        differ = f"{shadow.differ:,} of {count(shadow.inputs, 'input')}"
        aside, notes = "", [f"The answers differ on {differ}. Without labels, nobody knows which are better."]
    elif decision.heldout_changed and not decision.changed:
        notes = ["Only held-out examples changed. --show-heldout shows them."]
    elif not decision.changed:
        notes = ["No labelled example's score changed." if shadow else "No example's score changed."]
    examples = Examples(selection.notable_changes(decision), selection.inverted_metrics(decision), most=1)
    return Section("examples", "Examples that changed", [examples], aside, notes)


def _changed_counts(decision: Decision) -> list[str]:
    """Worse and better count the score as the overall rows do, with the held-out examples."""
    scored = [change.worse for change in decision.changed if change.baseline.score != change.candidate.score]
    overall = list(filter(leads, decision.rows))
    worse = max(sum(row.worse for row in overall), sum(scored))
    better = max(sum(row.better for row in overall), scored.count(False))
    others = {"in other metrics only": len(decision.changed) - len(scored), "held out": decision.heldout_changed}
    counts = {"worse": worse, "better": better} | {what: n for what, n in others.items() if n}
    return [f"{n:,} {what}" for what, n in counts.items()]
