"""A decision as GitHub-flavoured Markdown that fits a pull-request comment."""

import re
from collections.abc import Iterable, Iterator

from slmgate.report import advice, causes, rates, selection, shadow_section, wording
from slmgate.report.resources import resource_lines
from slmgate.results.decision import Decision, Row

# A comment on GitHub holds 65,536 characters.
_MOST_BYTES = 60_000
_MOST_ROWS = 40
_LINE = 300

_COLUMNS = ("Slice", "n:", "Baseline:", "Candidate:", "Change:", "95% interval:", "McNemar p:", "Verdict")
_SIGNS = {"pass": "✅", "warn": "⚠️", "block": "⛔", "inconclusive": "❔"}
_SYNTAX = re.compile(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", re.IGNORECASE)
_MENTION = re.compile(r"[@#](?=\w)|:(?=[\w+-]+:)")
_SIMPLE = re.compile(r"\w[\w .,:=/+-]*")


def render_markdown(decision: Decision) -> str:
    """Shows fewer rows, reasons and examples until the text fits."""
    limit = _MOST_ROWS
    while True:
        text = "\n\n".join(filter(None, _blocks(decision, limit))) + "\n"
        if len(text.encode()) <= _MOST_BYTES or not limit:
            return text
        limit //= 2


def _escaped(text: str) -> str:
    return _SYNTAX.sub(lambda found: f"&#{ord(found[0])};", text)


def _prose(text: str) -> str:
    """A word joiner stops GitHub from turning the text into mentions, issue links and emoji."""
    return _escaped(_MENTION.sub("\\g<0>\u2060", wording.shorten(text, 2 * _LINE)))


def _code(value: object) -> str:
    text = wording.shorten(value, _LINE)
    return f"`{text}`" if _SIMPLE.fullmatch(text) else f"<code>{_escaped(text)}</code>"


def _table(headers: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """A column whose header ends in a colon is right-aligned."""
    names = list(headers)
    lines = [[name.rstrip(":") for name in names], ["--:" if name.endswith(":") else "---" for name in names], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if lines[2:] else ""


def _listed(lines: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"- {label}: {_prose(text)}" for label, text in lines)


def _folded(summary: str, *blocks: str) -> str:
    body = "\n\n".join(filter(None, blocks))
    return body and f"<details>\n<summary>{summary}</summary>\n\n{body}\n\n</details>"


def _more(total: int, shown: int, noun: str) -> str:
    return f"_{wording.count(total - shown, 'more ' + noun)} in the HTML report or the JSON._" if total > shown else ""


def _blocks(decision: Decision, limit: int) -> Iterator[str]:
    yield f"## {_SIGNS[decision.decision]} {decision.decision.upper()}: {_prose(wording.headline(decision))}"
    every = causes.by_cause(decision.reasons, decision.rows)
    reasons = causes.notable(every, limit // 2)
    yield "\n".join(f"- **{r.level}** ({_code(r.rule)}): {_prose(r.message)}" for r in reasons)
    yield _more(len(every), len(reasons), "reason")
    if step := advice.next_step(decision):
        yield f"**Next:** {step}"
    yield _listed(("**waiver**", wording.waiver(waiver)) for waiver in decision.waivers[: max(limit, 10)])
    yield _more(len(decision.waivers), max(limit, 10), "waiver")
    yield _sides(decision)
    yield from _slices(decision, limit)
    if decision.shadow:
        yield f"### {shadow_section.TITLE}"
        yield _listed(shadow_section.shadow_lines(decision.shadow, local=False))
    if explanations := selection.notable_explanations(decision)[: limit // 4]:
        yield "### What the losses have in common"
        yield _listed((_code(e.task), e.message) for e in explanations)
    yield from _device(decision, limit // 4)
    for calibration in decision.calibrations[: limit // 4]:
        yield f"### {_prose(rates.calibration_title(calibration))}"
        yield _prose(rates.calibration_standing(calibration))
        yield _rates(rates.calibration_rates(calibration))
    yield _differences(decision, limit // 2)
    yield _changes(decision, limit // 4)


def _sides(decision: Decision) -> str:
    rows = (
        [role, _code(side.model), wording.weights(side), " ".join(map(_code, side.runs[:5]))]
        for role, side in wording.sides(decision).items()
    )
    return _table(["", "Model", "Weights", "Runs"], rows)


def _slices(decision: Decision, limit: int) -> Iterator[str]:
    shown = selection.telling_rows(decision, limit)
    for task, rows in selection.with_pooled(shown, decision).items():
        yield f"### {_code(task)}" + " (canary)" * rows[0].canary
        yield _table(_COLUMNS, map(_row, rows))
    if shown:
        yield "Scores are in percent, changes in points."
        terms = advice.terms_in(shown) | {"McNemar p": advice.TERMS["McNemar p"]}
        yield _folded("What the terms mean", _listed(terms.items()))
    yield _more(len(decision.rows), len(shown), "row")


def _row(row: Row) -> list[str]:
    verdict = wording.verdict(row)
    return [
        _code(wording.row_name(row)) + " (critical)" * row.critical,
        str(row.n),
        wording.percent(row.baseline),
        wording.percent(row.candidate),
        wording.points(row.delta),
        wording.interval(row),
        _escaped(wording.p_value(row.mcnemar_p)),
        f"**{verdict}**" if selection.has_regressed(row) else verdict,
    ]


def _rates(figures: list[rates.Labelled]) -> str:
    rows = ([_prose(one.name), wording.percent(one.rate), one.interval, one.note] for one in figures)
    return _table(["", "%:", "95% interval:", ""], rows)


def _device(decision: Decision, limit: int) -> Iterator[str]:
    if decision.agreement:
        yield "### Agreement with the reference"
        yield _rates(rates.agreement_rates(decision.agreement)[:limit])
        yield _more(len(decision.agreement), limit, "row")
    if floor := decision.noise_floor:
        yield f"The runtime agrees with itself on {wording.percent(floor.rate)}% of {wording.count(floor.n, 'output')}."
    if decision.resources:
        yield "### Speed and memory"
        yield _listed(resource_lines(decision.resources))


def _differences(decision: Decision, limit: int) -> str:
    rows = (
        map(_code, [wording.difference_name(difference), *wording.difference_values(difference, _LINE)])
        for difference in decision.differences[:limit]
    )
    return _folded(
        f"What differs: {wording.count(len(decision.differences), 'input')}",
        _table(["Input", "Baseline", "Candidate"], rows),
        _more(len(decision.differences), limit, "difference"),
    )


def _changes(decision: Decision, limit: int) -> str:
    lines, inverted = [], selection.inverted_metrics(decision)
    for change in selection.notable_changes(decision)[:limit]:
        lines.append(f"- **{selection.direction(change, inverted)}**: {_code(change.id)} in {_code(change.task)}")
        lines += [f"  - {label}: {_code(text)}" for label, text in wording.change_lines(change, _LINE).items()]
    summary = f"Examples that changed: {wording.changed_summary(decision)}"
    if not lines and decision.heldout_changed:
        return summary
    return _folded(summary, "\n".join(lines), _more(len(decision.changed), limit, "example"))
