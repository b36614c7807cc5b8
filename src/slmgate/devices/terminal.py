"""A sweep in the terminal."""

from rich.text import Text

from slmgate.report import selection, wording
from slmgate.report.console import STYLES, console, grid, heading, plain, table
from slmgate.report.resources import megabytes
from slmgate.results.device import Resources
from slmgate.results.sweep import Rung, Sweep


def show_sweep(sweep: Sweep) -> None:
    heading(f"Builds of {sweep.checkpoint}", f"against {sweep.reference}; the score is the first task's")
    numbers = ("MB", "bits", "tokens/s", "same %", "score %", "diff", "95% interval")
    builds = table("build", *numbers, "decision", right=numbers)
    builds.padding = (0, 1, 0, 0)
    leads = [next(filter(selection.leads, rung.rows), None) for rung in sweep.rungs]
    baseline = next((row.baseline for row in leads if row), None)
    builds.add_row(plain(sweep.reference), *_sizes(sweep.reference_resources), "", wording.percent(baseline))
    for rung, row in zip(sweep.rungs, leads, strict=True):
        scores = (
            (wording.percent(row.candidate), wording.points(row.delta), wording.interval(row, "..")) if row else "---"
        )
        decision = plain(rung.decision, STYLES[rung.decision])
        builds.add_row(
            plain(rung.quantization), *_sizes(rung.resources), wording.percent(rung.agreement), *scores, decision
        )
    console.print(builds)
    console.print()
    console.print(grid(_why(rung) for rung in sweep.rungs if rung.decision != "pass"))
    console.print()
    console.print(plain(_conclusion(sweep), "bold"))


def _why(rung: Rung) -> list[Text]:
    reason, where = rung.deciding_reasons[0], "On the held-out split: " if rung.heldout and not rung.passes else ""
    return [plain(rung.quantization, STYLES[reason.level]), plain(where + reason.message)]


def _confirmation(chosen: Rung) -> str:
    if chosen.heldout is None:
        return "No separate held-out split confirms it. Picking one of several builds makes it look a little better."
    rows = [row for row in chosen.heldout.rows if selection.leads(row)]
    changes = [f"{row.task} {wording.points(row.delta)} points ({wording.interval(row)})" for row in rows]
    return "It also passes on the held-out split" + (f": {', '.join(changes)}." if changes else ".")


def _conclusion(sweep: Sweep) -> str:
    chosen = next((rung for rung in sweep.rungs if rung.quantization == sweep.smallest), None)
    if chosen is None:
        return "No build passes."
    proof = "It is proven: every critical row rules out a drop beyond the tolerance."
    doubt = "It is not proven: a critical row has too few examples to rule out a drop."
    size = megabytes(chosen.resources.file_bytes)
    found = f"The smallest that passes is {chosen.quantization}, at {size}."
    return f"{found} {proof if sweep.proven else doubt}\n{_confirmation(chosen)}\n{chosen.path}"


def _sizes(resources: Resources) -> list[str]:
    size = resources.file_bytes and resources.file_bytes / 1e6
    figures = ((size, ",.0f"), (resources.bits_per_weight, ".2f"), (resources.decode_tokens_per_second, ",.0f"))
    return ["-" if value is None else format(value, form) for value, form in figures]
