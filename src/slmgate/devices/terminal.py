"""A sweep in the terminal."""

from slmgate.report import selection, wording
from slmgate.report.console import STYLES, console, grid, heading, plain, table
from slmgate.report.resources import megabytes
from slmgate.results.device import Resources
from slmgate.results.sweep import Sweep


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
    why = [(rung, rung.reasons[0]) for rung in sweep.rungs if rung.decision != "pass"]
    console.print(grid([plain(rung.quantization, STYLES[reason.level]), plain(reason.message)] for rung, reason in why))
    console.print()
    console.print(plain(_conclusion(sweep), "bold"))


def _conclusion(sweep: Sweep) -> str:
    chosen = next((rung for rung in sweep.rungs if rung.quantization == sweep.smallest), None)
    if chosen is None:
        return "No build passes."
    proof = "It is proven: every critical row rules out a drop beyond the tolerance."
    doubt = "It is only not disproven: some critical row is too thin to rule a drop out."
    size = megabytes(chosen.resources.file_bytes)
    found = f"The smallest that passes is {chosen.quantization}, at {size}."
    return f"{found} {proof if sweep.proven else doubt}\n{chosen.path}"


def _sizes(resources: Resources) -> list[str]:
    size = resources.file_bytes and resources.file_bytes / 1e6
    figures = ((size, ",.0f"), (resources.bits_per_weight, ".2f"), (resources.decode_tokens_per_second, ",.0f"))
    return ["-" if value is None else format(value, form) for value, form in figures]
