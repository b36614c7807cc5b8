"""A trace in the terminal and as an HTML page."""

from slmgate.report import selection, wording
from slmgate.report.console import STYLES, console, grid, heading, plain, table
from slmgate.results.decision import Row
from slmgate.results.trace import Stage, Trace

LEVELS = {
    "start": "note",
    "sound": "pass",
    "changed": "warn",
    "harm": "block",
    "cumulative": "block",
    "inconclusive": "inconclusive",
}
_REASONS_SHOWN = 3


def conclusion(trace: Trace) -> str:
    """The answer in one or two sentences."""
    first, last = trace.stages[0].name, trace.stages[-1].name
    if bad := next((stage for stage in trace.stages if stage.status == "harm"), None):
        dropped = any(reason.level == "block" for reason in bad.reasons)
        caveat = "" if dropped else " These examples show no drop from it, but others may."
        return f"The first stage that does harm is {bad.name} ({bad.causes[0].kind}).{caveat}"
    if trace.outcome == "cumulative":
        return f"No single step is shown to do harm, but the steps add up: {last} is worse than {first}."
    if trace.outcome == "inconclusive":
        return "No harm was found, but the evidence is not complete."
    lows = [row.lo for row in trace.rows if selection.leads(row) and row.lo is not None]
    still_open = f" From first to last, a drop of up to {-100 * min(lows):.1f} points is not ruled out." if lows else ""
    return "No stage is shown to do harm." + (still_open if lows and min(lows) < 0 else "")


def leading_task(trace: Trace) -> str:
    """The task that the chain's table shows: the first that blocks a stage, or else the largest."""
    reasons = [reason for stage in trace.stages for reason in stage.reasons] + trace.reasons
    blocked = (reason.task for reason in reasons if reason.level == "block")
    largest = max(filter(selection.leads, trace.rows), key=lambda row: row.n, default=None)
    tasks = trace.stages[0].scores
    return next((task for task in (*blocked, largest.task if largest else None, *tasks) if task and task in tasks), "")


def leading_row(rows: list[Row], task: str) -> Row | None:
    return next((row for row in rows if row.task == task and selection.leads(row)), None)


def show_trace(trace: Trace) -> None:
    task = leading_task(trace)
    heading("Stages", f"each against the one before; the score is that of {task}")
    numbers = ("score %", "diff", "95% interval", "same %", "noise %")
    chain = table("stage", *numbers, "result", right=numbers)
    chain.padding = (0, 1, 0, 0)
    for stage in trace.stages:
        shares = [wording.percent(share.rate) if share else "" for share in (stage.agreement, stage.noise_floor)]
        score, status = wording.percent(stage.scores.get(task)), plain(stage.status, STYLES[LEVELS[stage.status]])
        chain.add_row(plain(stage.name), score, *_change(leading_row(stage.rows, task)), *shares, status)
    if len(trace.stages) > 2:
        chain.add_row(plain("first to last", "dim"), "", *_change(leading_row(trace.rows, task)))
    console.print(chain)
    for stage in trace.stages:
        if stage.causes or stage.reasons:
            _show_stage(stage)
    if trace.outcome != "harm" and trace.reasons and len(trace.stages) > 2:
        heading("First to last")
        console.print(grid([plain(r.level, STYLES[r.level]), plain(r.message)] for r in trace.reasons[:_REASONS_SHOWN]))
    console.print()
    for note in [*trace.notes, *unchecked_prompts(trace)]:
        console.print(plain(note, "yellow"))
    console.print(plain(conclusion(trace), "bold"))


def unchecked_prompts(trace: Trace) -> list[str]:
    names = [stage.name for stage in trace.stages if stage.doctor and not stage.doctor.compared]
    return [f"The prompts could not be compared for {', '.join(names)}."] if names else []


def _change(row: Row | None) -> tuple[str, str]:
    return (wording.points(row.delta), wording.interval(row, "..")) if row else ("", "")


def _show_stage(stage: Stage) -> None:
    heading(stage.name, stage.kind)
    lines = []
    for cause in stage.causes:
        lines.append([plain(cause.kind, "red"), plain(cause.message)])
        sides = {"  before": cause.before, "  after": cause.after}
        lines += [[plain(side, "dim"), plain(wording.shorten(text, 200))] for side, text in sides.items() if text]
    lines += [[plain(r.level, STYLES[r.level]), plain(r.message)] for r in stage.reasons[:_REASONS_SHOWN]]
    console.print(grid(lines))


def render_trace_html(trace: Trace) -> str:
    """One HTML file that needs no network."""
    import jinja2

    from slmgate.report.html import templates

    page = templates(jinja2.PackageLoader(__package__, "page")).get_template("trace.html")
    values = {
        "task": leading_task(trace),
        "conclusion": conclusion(trace),
        "notes": trace.notes + unchecked_prompts(trace),
    }
    return wording.visible(page.render(values, trace=trace, levels=LEVELS, leading_row=leading_row))
