"""The device lane, the doctor and a sweep in the terminal."""

from slmgate.report import rates, selection, wording
from slmgate.report.resources import megabytes, resource_lines
from slmgate.report.terminal import STYLES, console, grid, heading, more, plain, table
from slmgate.results.decision import Decision
from slmgate.results.device import Diagnosis, Resources
from slmgate.results.sweep import Sweep

_MOST_RATES = 12
_MOST_DIFFERENCES = 3
_CUTS = {True: "is cut in silence", False: "is not cut", None: "may be cut"}


def show_device(decision: Decision) -> None:
    if decision.doctor and decision.doctor.findings:
        show_diagnosis(decision.doctor)
    if decision.agreement:
        _show_agreement(decision)
    if decision.resources:
        show_resources(decision.resources)
    if context := decision.context:
        heading("Context limit", f"{context.limit:,} tokens")
        padded = f"{wording.count(context.n, 'example')} padded to {context.prompt_tokens:,} tokens"
        console.print(plain(f"{padded} make the slice context:limit. A longer prompt {_CUTS[context.cuts_silently]}."))


def show_resources(resources: Resources) -> None:
    heading("Speed and memory", f"of {resources.model}, one request at a time")
    console.print(grid([plain(label, "dim"), plain(text)] for label, text in resource_lines(resources)))


def show_diagnosis(diagnosis: Diagnosis) -> None:
    heading("Prompts", f"{diagnosis.baseline} against {diagnosis.candidate}")
    for finding in diagnosis.findings:
        sides = zip((diagnosis.baseline, diagnosis.candidate), (finding.baseline, finding.candidate), strict=True)
        places = [
            [plain(f"  {wording.shorten(name, 20)}", "dim"), plain(wording.shorten(text, 200))]
            for name, text in sides
            if text
        ]
        console.print(grid([[plain(finding.kind, "yellow"), plain(finding.message)], *places]))
    if diagnosis.compared and not diagnosis.findings:
        compared = ", ".join(diagnosis.compared)
        console.print(plain(f"No difference in {wording.count(diagnosis.prompts, 'prompt')}: {compared}.", "green"))
    if diagnosis.not_compared:
        console.print(plain(f"Not compared, since a side does not tell: {', '.join(diagnosis.not_compared)}.", "dim"))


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


def _show_agreement(decision: Decision) -> None:
    heading("Agreement", "outputs identical to the reference's")
    every = rates.agreement_rates(decision.agreement or [])
    shares = table("", "%", "95% interval", "", right=["%", "95% interval"])
    for one in every[:_MOST_RATES]:
        shares.add_row(plain(wording.shorten(one.name, 60)), wording.percent(one.rate), one.interval, one.note)
    if floor := decision.noise_floor:
        interval = f"{wording.percent(floor.lo)} to {wording.percent(floor.hi)}"
        shares.add_row(
            "noise floor: against itself", wording.percent(floor.rate), interval, f"n = {floor.n:,}", style="bold"
        )
    console.print(shares)
    more(len(every), _MOST_RATES, "rate")
    for kl in decision.divergence or ():
        top = f"the same top token at {wording.percent(kl.top_token_agreement)}% of {kl.tokens:,}"
        console.print(plain(f"{kl.task}: KL divergence {kl.kl_mean:.3g} nats a token (p99 {kl.kl_p99:.3g}); {top}."))
    for parting in (decision.first_differences or [])[:_MOST_DIFFERENCES]:
        sides = {"reference": parting.baseline, "candidate": parting.candidate}
        lines = [
            [plain(f"  {side}", "dim"), plain(wording.shorten(parting.shared[-20:] + own, 64))]
            for side, own in sides.items()
        ]
        console.print(
            grid([[plain("differs", "yellow"), plain(f"{parting.id}, from character {parting.position}")], *lines])
        )
