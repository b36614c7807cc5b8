"""A decision in the terminal."""

from rich.table import Table
from rich.text import Text

from slmgate.report import advice, causes, selection, shadow_section, wording
from slmgate.report.console import STYLES, console, grid, heading, more, plain, table
from slmgate.report.device_section import show_device
from slmgate.report.judge_section import show_calibration
from slmgate.report.selection import Axis
from slmgate.results.decision import Change, Decision, Row

_MOST_REASONS = 10
_MOST_ROWS = 30
_MOST_FINDINGS = 6
_MOST_DIFFERENCES = 12
_MOST_CHANGES = 3
_NARROWEST_BAR, _WIDEST_BAR = 7, 41
_WIDE = 100
_DIRECTIONS = {"worse": "red", "better": "green", "mixed": "yellow"}


def show_decision(decision: Decision) -> None:
    console.print(_banner(decision))
    _show_sides(decision)
    _show_reasons(decision)
    _show_rows(decision)
    _show_shadow(decision)
    _show_explanations(decision)
    show_device(decision)
    for calibration in decision.calibrations:
        show_calibration(calibration)
    _show_differences(decision)
    _show_changes(decision)
    console.print()
    console.print(_banner(decision))


def _banner(decision: Decision) -> Text:
    badge = Text(decision.decision.upper(), f"bold reverse {STYLES[decision.decision]}")
    return Text.assemble(badge, "  ", plain(wording.headline(decision), "bold"))


def _show_sides(decision: Decision) -> None:
    width = min(max(len(decision.baseline.model), len(decision.candidate.model)), 36)
    console.print(
        grid(
            [
                plain(role, "dim"),
                Text.assemble(
                    plain(side.model.ljust(width)),
                    plain(f"  weights {wording.weights(side)}", "dim" if side.pinned == "verified" else "yellow"),
                ),
            ]
            for role, side in wording.sides(decision).items()
        )
    )


def _show_reasons(decision: Decision) -> None:
    """With the waivers and the next step."""
    every = causes.by_cause(decision.reasons, decision.rows)
    reasons = causes.notable(every, _MOST_REASONS)
    lines = [
        [plain(r.level, STYLES[r.level]), Text.assemble(plain(r.message), plain(f" [{r.rule}]", "dim"))]
        for r in reasons
    ]
    lines += [[plain("waiver", "yellow"), plain(wording.waiver(waiver))] for waiver in decision.waivers]
    if step := advice.next_step(decision):
        lines.append([plain("next", "bold"), plain(step)])
    if lines:
        console.print()
        console.print(grid(lines))
        more(len(every), len(reasons), "reason")


def _show_rows(decision: Decision) -> None:
    shown = selection.telling_rows(decision, _MOST_ROWS)
    for task, rows in selection.with_pooled(shown, decision).items():
        heading(task, "canary" if rows[0].canary else "")
        console.print(_forest(rows))
    if shown:
        _, _, zero, limit = _glyphs()
        legend = f"Scores in %, diff in points.  {zero} zero  {limit} tolerance  * critical"
        console.print(plain(legend + "  ? marginal" * any(row.marginal for row in shown), "dim"))
        for term, meaning in advice.terms_in(shown).items():
            console.print(plain(f"{term.capitalize()}: {meaning}", "dim"))
    more(len(decision.rows), len(shown), "row")


def _forest(rows: list[Row]) -> Table:
    """The bars take the room that the other columns leave."""
    figures = [_figures(row) for row in rows]
    names = [plain(wording.shorten(wording.row_name(row), 80) + "*" * row.critical) for row in rows]
    verdicts = [wording.VERDICTS[selection.standing(row)] + "?" * row.marginal for row in rows]
    taken = [max(len(header), *(len(cells[header]) for cells in figures)) for header in figures[0]]
    room = console.width - sum(taken) - len(taken) - max(map(len, verdicts)) - 2
    name_width = min(max(len("slice"), *(name.cell_len for name in names)), max(room - _NARROWEST_BAR, 8))
    bar_width = max(min(room - name_width, _WIDEST_BAR), 3)

    forest = table("slice", *figures[0], "", "verdict", right=figures[0])
    forest.padding = (0, 1, 0, 0)
    forest.columns[0].max_width = name_width
    axis = Axis.around(rows)
    for row, name, cells, verdict in zip(rows, names, figures, verdicts, strict=True):
        name.style = "bold" if selection.leads(row) else ""
        forest.add_row(
            name, *cells.values(), _bar(row, axis, bar_width), plain(verdict, STYLES[selection.standing(row)])
        )
    return forest


def _figures(row: Row) -> dict[str, str]:
    figures = {
        "n": str(row.n),
        "base": wording.percent(row.baseline),
        "cand": wording.percent(row.candidate),
        "diff": wording.points(row.delta),
        "95% interval": wording.interval(row, ".."),
    }
    return figures | ({"McNemar p": wording.p_value(row.mcnemar_p)} if console.width >= _WIDE else {})


def _glyphs() -> tuple[str, str, str, str]:
    """The interval, the estimate, zero and the tolerance."""
    return ("=", "o", "|", ":") if console.options.ascii_only else ("━", "●", "│", "┊")


def _bar(row: Row, axis: Axis, width: int) -> Text:
    def column(value: float) -> int:
        return round(axis.share(value) * (width - 1))

    if row.lo is None or row.hi is None or row.delta is None:
        return Text()
    line, dot, zero, limit = _glyphs()
    style = STYLES[selection.standing(row)]
    beside_zero = column(0) + (1 if row.lower_is_better else -1)
    bound = column(selection.tolerance(row))
    marks = {beside_zero if row.max_drop and bound == column(0) else bound: (limit, "dim")}
    marks |= dict.fromkeys(range(column(row.lo), column(row.hi) + 1), (line, style))
    marks[column(0)] = (zero, "dim")
    marks[column(row.delta)] = (dot, style)
    return Text.assemble(*(marks.get(at, " ") for at in range(width)))


def _show_shadow(decision: Decision) -> None:
    if decision.shadow:
        heading(shadow_section.TITLE)
        console.print(grid([plain(a, "dim"), plain(b)] for a, b in shadow_section.shadow_lines(decision.shadow)))


def _show_explanations(decision: Decision) -> None:
    if explanations := selection.notable_explanations(decision)[:_MOST_FINDINGS]:
        heading("What the losses have in common")
        console.print(grid([plain(wording.shorten(e.task, 20), "dim"), plain(e.message)] for e in explanations))
        more(len(decision.explanations), len(explanations), "finding")


def _show_differences(decision: Decision) -> None:
    if not decision.differences:
        return
    heading("What differs")
    shown = decision.differences[:_MOST_DIFFERENCES]
    differences = table("input", "baseline", "candidate")
    differences.columns[0].width = min(max(len("input"), *(len(one.key) for one in shown)), console.width // 2)
    for difference in shown:
        values = wording.difference_values(difference, console.width - 20)
        differences.add_row(plain(wording.difference_name(difference)), *map(plain, values))
    console.print(differences)
    more(len(decision.differences), _MOST_DIFFERENCES, "difference")


def _show_changes(decision: Decision) -> None:
    if not (decision.changed or decision.heldout_changed):
        return
    heading("Examples that changed", wording.changed_summary(decision))
    for change in selection.notable_changes(decision)[:_MOST_CHANGES]:
        _show_change(change, selection.direction(change, selection.inverted_metrics(decision)))
    more(len(decision.changed), _MOST_CHANGES, "example")


def _show_change(change: Change, direction: str) -> None:
    length = 2 * max(console.width - 13, 20)
    title = wording.shorten("  ".join([change.task, change.id, *change.slices]), length)
    lines = [[plain(f"  {label}", "dim"), plain(text)] for label, text in wording.change_lines(change, length).items()]
    console.print(grid([[plain(direction, _DIRECTIONS[direction]), plain(title)], *lines]))
