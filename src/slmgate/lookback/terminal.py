"""Lists of runs, histories, bisections and queries in the terminal."""

from collections.abc import Iterator

from rich.text import Text

from slmgate.records import OVERALL
from slmgate.report import wording
from slmgate.report.console import console, heading, plain, table
from slmgate.results.history import Bisection, Fall, History, Point, QueryResult, RunList

_NOTHING = "No stored run matches. `slmgate run` and `slmgate gate` store their runs."
_SHORT_ID = 8
_PLOT_HEIGHT = 8
_PLOT_MARGIN = 8
_LEAST_SPAN = 0.07
_MOST_QUERY_ROWS = 1000
_PROBE_STYLES = {"good": "green", "bad": "red", "unknown": "magenta"}


def show_list(listed: RunList) -> None:
    runs = table("run", "time (UTC)", "model", "task", "dataset", "n", "score %", right=["n", "score %"])
    for run in listed.runs:
        unverified = run.manifest and run.manifest.model.pinned != "verified"
        names = (run.model + (" (NOT VERIFIED)" if unverified else ""), run.task, run.dataset)
        cells = (run.id[:_SHORT_ID], _minute(run.time), *names, _size(run.n - run.errors, run.errors))
        runs.add_row(*map(plain, cells), wording.percent(run.score))
    console.print(runs if listed.runs else plain(_NOTHING))


def show_query(result: QueryResult) -> None:
    first = result.rows[0] if result.rows else {}
    rows = table(*result.columns, right=[name for name, value in first.items() if isinstance(value, int | float)])
    for row in result.rows[:_MOST_QUERY_ROWS]:
        rows.add_row(*map(_cell, row.values()))
    console.print(rows)
    if len(result.rows) > _MOST_QUERY_ROWS:
        console.print(plain(f"The first {_MOST_QUERY_ROWS:,} of {len(result.rows):,} rows; --json and -o give all."))


def show_history(history: History) -> None:
    if not history.points:
        console.print(plain(_NOTHING))
    where = f" of {history.example}" if history.example else "" if history.slice == OVERALL else f" in {history.slice}"
    for task in dict.fromkeys(point.task for point in history.points):
        points = [point for point in history.points if point.task == task]
        fall = next((fall for fall in history.falls if fall.task == task), None)
        heading(f"{task}: {history.metric}{where}", wording.count(len(points), "run"))
        _show_points(points, fall, with_outputs=history.example is not None)
        if len(points) > 1:
            console.print()
            for line in _plot(points, fall):
                console.print(line, no_wrap=True)
            console.print()
            console.print(_finding(points, fall, tested=history.example is None))
        if any(point.scorers_changed for point in points):
            console.print(
                plain(
                    "Runs with different scorers were not compared. --rescore scores them all with the same scorer.",
                    "yellow",
                )
            )


def show_bisection(found: Bisection) -> None:
    probes = table("#", "model", "verdict", "why", right=["#"])
    probes.add_row("1", plain(found.models[0]), plain("good", "dim"), plain("taken to be", "dim"))
    for probe in sorted(found.probes, key=lambda probe: probe.position):
        verdict = plain(probe.verdict, _PROBE_STYLES[probe.verdict])
        probes.add_row(str(probe.position), plain(probe.model), verdict, plain("\n".join(probe.why[:2])))
    console.print(probes)
    if found.first_bad:
        place = f"{found.models.index(found.first_bad) + 1} of {len(found.models)}"
        text = f"The first bad one is {found.first_bad} ({place}); {found.last_good} is the last good one."
    elif found.suspects:
        text = f"Good up to {found.last_good}. The first bad one is among these: {', '.join(found.suspects)}."
    else:
        text = f"The last one, {found.last_good}, is good. --metric and --slice look at a row that does not block."
    console.print()
    console.print(plain(text, "bold"))


def _cell(value: object) -> Text:
    if value is None:
        return plain("-", "dim")
    return plain(f"{value:.6g}" if isinstance(value, float) else wording.shorten(value, 200))


def _minute(time: str) -> str:
    return time[:16].replace("T", " ")


def _size(scored: int, unscored: int) -> str:
    return f"{scored:,} (+{unscored:,} unscored)" if unscored else f"{scored:,}"


def _show_points(points: list[Point], fall: Fall | None, with_outputs: bool) -> None:
    last = ["output"] if with_outputs else ["n", "diff"]
    rows = table("#", "run", "time (UTC)", "model", "%", *last, "", right=["#", "%", "n", "diff"])
    for number, point in enumerate(points, 1):
        cells = [number, point.run[:_SHORT_ID], _minute(point.time), point.model, wording.percent(point.value)]
        if with_outputs:
            cells.append("-" if point.output is None else wording.shorten(point.output, 120))
        else:
            cells += [_size(point.n, point.missing), wording.points(point.change.delta if point.change else None)]
        fell = fall is not None and fall.run == point.run
        marks = {"FELL": fell, f"data: {point.dataset}": point.dataset_changed, "new scorers": point.scorers_changed}
        cells.append(", ".join(mark for mark, applies in marks.items() if applies))
        rows.add_row(*map(plain, cells), style="red" if fell else None)
    console.print(rows)


def _plot(points: list[Point], fall: Fall | None) -> Iterator[Text]:
    """The newest runs that fit the terminal, each in a column above its number."""
    step = 4 if len(points) * 4 <= console.width - _PLOT_MARGIN else 1
    shown = list(enumerate(points, 1))[-max(1, (console.width - _PLOT_MARGIN) // step) :]
    values = [point.value for point in points if point.value is not None]
    span = max(max(values) - min(values), _LEAST_SPAN)
    bottom, unit = max(max(values) - span, min(0, *values)), span / (_PLOT_HEIGHT - 1)

    def mark(point: Point, level: int) -> str:
        if point.value is not None and round((point.value - bottom) / unit) == level:
            return "X" if fall and fall.run == point.run else "o"
        return ":" if point.dataset_changed else " "

    for level in reversed(range(_PLOT_HEIGHT)):
        marks = "".join(mark(point, level).rjust(step) for _, point in shown)
        line = Text.assemble((f"{wording.percent(bottom + level * unit):>5} |", "dim"), marks)
        line.highlight_words("X", "bold red")
        yield line
    ends = f"{shown[0][0]:<{len(shown) // 2}}{shown[-1][0]:>{(len(shown) + 1) // 2}}"
    yield Text("      +" + ("".join(f"{number:->{step}}" for number, _ in shown) if step > 1 else ends), "dim")


def _finding(points: list[Point], fall: Fall | None, tested: bool) -> Text:
    if fall is None:
        return plain("No drop is statistically significant." if tested else "It never fell.")
    numbers = {point.run: f"#{number} ({point.model})" for number, point in enumerate(points, 1)}
    text = f"It first fell at {numbers[fall.run]}, run {fall.run}"
    if row := fall.row:
        text += (
            f": {wording.points(row.delta)} points against {numbers[fall.against]}, 95% interval "
            f"{wording.interval(row)}; {row.worse:,} worse and {row.better:,} better of {row.n:,}; "
            f"corrected p {wording.p_value(fall.p)}"
        )
    return plain(f"{text}.", "bold")
