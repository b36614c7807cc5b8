"""A decision's device checks in the terminal: prompts, agreement, speed and memory."""

from slmgate.report import rates, wording
from slmgate.report.console import console, grid, heading, more, plain, table
from slmgate.report.resources import resource_lines
from slmgate.results.decision import Decision
from slmgate.results.device import Diagnosis, Resources

_MOST_RATES = 12
_MOST_DIFFERENCES = 3
_CUTS = {True: "is silently cut", False: "is not cut", None: "may be cut"}


def show_device(decision: Decision) -> None:
    if decision.doctor is not None and decision.doctor.findings:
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
        console.print(
            plain(f"Not compared, because one side does not report it: {', '.join(diagnosis.not_compared)}.", "dim")
        )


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
        console.print(plain(f"{kl.task}: KL divergence {kl.kl_mean:.3g} nats per token (p99 {kl.kl_p99:.3g}); {top}."))
    for parting in (decision.first_differences or [])[:_MOST_DIFFERENCES]:
        sides = {"reference": parting.baseline, "candidate": parting.candidate}
        lines = [
            [plain(f"  {side}", "dim"), plain(wording.shorten(parting.shared[-20:] + own, 64))]
            for side, own in sides.items()
        ]
        console.print(
            grid([[plain("differs", "yellow"), plain(f"{parting.id}, from character {parting.position}")], *lines])
        )
