"""What was measured beside the scores: prompts, agreement, speed, memory, budgets and judges."""

from collections.abc import Iterator, Sequence
from typing import Any

from slmgate.records import OVERALL
from slmgate.report import wording
from slmgate.report.document import (
    Block,
    Curve,
    Document,
    Facts,
    Item,
    Items,
    Line,
    Section,
    Share,
    Shares,
    Table,
    facts,
)
from slmgate.report.selection import leads
from slmgate.report.wording import QUOTE, count, percent, shorten
from slmgate.results.decision import Decision, OnTarget
from slmgate.results.device import Budget, Condition, Diagnosis, FirstDifference, Hardware, Latency, Resources
from slmgate.results.judging import Accord, Calibration, Rate

_CUTS = {True: "is silently cut", False: "is not cut", None: "may be cut"}
_BUDGET_TONES = {"missed": "block", "not measured": "inconclusive", "met": "pass"}
_CURVES = {"tokens_per_second": "decode, tokens/s", "temperature_celsius": "temperature, °C", "clock_mhz": "clock, MHz"}


def resources_document(resources: Resources) -> Document:
    """The report of `measure`."""
    return Document("", "note", resources.model, sections=[_speed(resources)])


def diagnosis_document(diagnosis: Diagnosis) -> Document:
    """The report of `doctor`."""
    return Document("", "note", f"{diagnosis.baseline} against {diagnosis.candidate}", sections=[_prompts(diagnosis)])


def calibration_document(calibration: Calibration) -> Document:
    """The report of `judge calibrate`."""
    saved = [Item("saved", f"{calibration.file} (commit it)")] if calibration.file else []
    return Document("", "note", "Calibration", summary=saved, sections=[calibration_section(calibration)])


# A build on its device


def device_sections(decision: Decision) -> Iterator[Section]:
    """What the device lane added to a `decision`."""
    yield _budgets(decision)
    if decision.doctor is not None and decision.doctor.findings:
        yield _prompts(decision.doctor)
    if decision.agreement:
        yield _agreement(decision)
    if len(decision.targets) > 1:
        yield Section("targets", "Targets", [side_by_side(decision.targets)], "the other figures are the worst one's")
    if decision.resources:
        yield _speed(decision.resources)
    if context := decision.context:
        padded = f"{count(context.n, 'example')} padded to {context.prompt_tokens:,} tokens"
        note = f"{padded} make the slice context:limit. A longer prompt {_CUTS[context.cuts_silently]}."
        yield Section("context", "Context limit", [], f"{context.limit:,} tokens", [note])


def _budgets(decision: Decision) -> Section:
    def line(budget: Budget, target: str) -> Line:
        name = ", ".join(filter(None, [budget.key, budget.task, target]))
        if budget.key == "min_field_agreement":
            name += f": {budget.name}"
        amounts = (_amount(one, budget.unit) for one in (budget.value, budget.bound))
        return Line([name, *amounts, budget.state], _BUDGET_TONES[budget.state])

    by_target = {one.name: one.budgets for one in decision.targets} if decision.targets[1:] else {"": decision.budgets}
    lines = [line(budget, target) for target, budgets in by_target.items() for budget in budgets]
    lines.sort(key=lambda line: list(_BUDGET_TONES.values()).index(line.tone))
    table = Table(lines, ["budget", "measured", "limit", "result"], ["measured", "limit"], noun="budget", most=20)
    return Section("budgets", "Budgets", [table])


def _amount(value: float | None, unit: str) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f} {unit}".strip() if value >= 1000 else f"{value:.4g} {unit}".strip()


def _prompts(diagnosis: Diagnosis) -> Section:
    items = []
    for finding in diagnosis.findings:
        sides = {"reference": finding.baseline, "candidate": finding.candidate}
        quotes = [(side, shorten(text, 2 * QUOTE)) for side, text in sides.items() if text]
        items.append(Item(finding.kind, finding.message, "warn", quotes=quotes))
    notes = []
    if diagnosis.compared and not diagnosis.findings:
        notes.append(f"No difference in {count(diagnosis.prompts, 'prompt')}: {', '.join(diagnosis.compared)}.")
    if diagnosis.not_compared:
        notes.append(f"Not compared, because one side does not report it: {', '.join(diagnosis.not_compared)}.")
    return Section("prompts", "Prompts", [Items(items)], "as the two runtimes build them", notes)


def _agreement(decision: Decision) -> Section:
    """Overall rates first, then the slices that agree least."""
    ordered = sorted(decision.agreement or [], key=lambda one: (one.slice != OVERALL, one.field is not None, one.rate))
    shares = [
        Share(", ".join(filter(None, [one.task, one.slice, one.field])), one.rate, one.lo, one.hi, f"n = {one.n:,}")
        for one in ordered
    ]
    floor, notes = decision.noise_floor, []
    if floor:
        notes.append(f"The noise floor: it agrees with itself on {percent(floor.rate)}% of {count(floor.n, 'output')}.")
    for one in decision.divergence or ():
        notes.append(
            f"{one.task}: the KL divergence is {one.kl_mean:.3g} nats per token (p99 {one.kl_p99:.3g}, largest "
            f"{one.kl_max:.3g}). The top token is the same at {percent(one.top_token_agreement)}% of {one.tokens:,}."
        )
    blocks: list[Block[Any]] = [
        Shares(shares, floor.rate if floor else None, noun="rate", most=5),
        partings(decision.first_differences or [], "reference", "candidate"),
    ]
    return Section("agreement", "Agreement", blocks, "outputs identical to the reference's", notes)


def partings(differences: Sequence[FirstDifference], before: str, after: str) -> Items:
    """Where outputs part, with the sides called `before` and `after`."""
    items = []
    for one in differences:
        sides = {before: one.baseline, after: one.candidate}
        quotes = [(side, shorten(one.shared[-20:] + own, QUOTE)) for side, own in sides.items()]
        items.append(Item("differs", f"{one.task} {one.id}, from character {one.position}", "warn", quotes=quotes))
    return Items(items, noun="output", most=1)


def side_by_side(targets: Sequence[OnTarget]) -> Table:
    """A column for each of the `targets`."""
    columns = [dict(_of_target(target)) for target in targets]
    labels = dict.fromkeys(label for column in columns for label in column)
    lines = [Line([label, *(column.get(label, "") for column in columns)]) for label in labels]
    return Table(lines, ["", *(target.name for target in targets)])


def _of_target(target: OnTarget) -> Iterator[tuple[str, str]]:
    yield "decision", target.decision
    for row in filter(leads, target.rows):
        yield f"{row.task}, %", f"{percent(row.candidate)} ({wording.points(row.delta)})"
    if target.agreement is not None:
        yield "same outputs, %", percent(target.agreement)
    lines = resource_lines(target.resources) if target.resources else []
    yield from ((label, text) for label, text in lines if label != "target" and not text.startswith("not measured"))


def _speed(resources: Resources) -> Section:
    points = resources.sustained.points if resources.sustained else []
    curves = [
        Curve([(one.seconds, getattr(one, field)) for one in points if getattr(one, field) is not None], title=title)
        for field, title in _CURVES.items()
    ]
    return Section(
        "resources", "Speed and memory", [facts(resource_lines(resources)), *curves], "one request at a time"
    )


def resource_lines(resources: Resources) -> list[tuple[str, str]]:
    sustained, hardware = resources.sustained, resources.hardware
    ratio = sustained and sustained.ratio
    figures = {
        "load_seconds": ("load", _formatted("{:.2f} s", resources.load_seconds)),
        "first_token_cold": ("first token, cold", _latency(resources.first_token_cold)),
        "first_token_warm": ("first token, warm", _latency(resources.first_token_warm)),
        "prompt_tokens_per_second": ("prompt", _formatted("{:,.0f} tokens/s", resources.prompt_tokens_per_second)),
        "decode_tokens_per_second": ("decode", _formatted("{:,.1f} tokens/s", resources.decode_tokens_per_second)),
        "sustained": (
            "sustained",
            f"{ratio:.2f} of its first speed after {sustained.seconds:g} s" if sustained and ratio else None,
        ),
        "peak_memory_bytes": ("peak memory", megabytes(resources.peak_memory_bytes)),
        "peak_gpu_memory_bytes": ("GPU memory", megabytes(resources.peak_gpu_memory_bytes)),
        "file_bytes": ("file", megabytes(resources.file_bytes)),
        "bits_per_weight": ("bits per weight", _formatted("{:.2f}", resources.bits_per_weight)),
    }
    if not ((hardware and hardware.gpus) or resources.peak_gpu_memory_bytes):
        del figures["peak_gpu_memory_bytes"]
    lines = [
        (label, text or f"not measured: {resources.unmeasured.get(field, 'too few requests')}")
        for field, (label, text) in figures.items()
    ]
    return [*lines, *((label, text) for label, text in _of_machine(resources).items() if text)]


def describe_hardware(hardware: Hardware) -> str:
    parts = [hardware.product, hardware.cpu, f"{hardware.cores} cores", f"{hardware.memory_bytes / 1e9:.1f} GB"]
    return ", ".join(filter(None, [*parts, *hardware.gpus, hardware.system]))


def _of_machine(resources: Resources) -> dict[str, str | None]:
    before, after = resources.before or Condition(), resources.after or Condition()
    # The first release named the machine that measured, even if the model ran on another.
    is_the_models = resources.local or resources.target
    return {
        "of it in swap": megabytes(resources.peak_swap_bytes or None),
        "temperature": _change("°C", before.temperature_celsius, after.temperature_celsius),
        "clock": _change("MHz", before.clock_mhz, after.clock_mhz),
        "battery": _change("%", before.battery_percent, after.battery_percent),
        "throttled": "; ".join(resources.throttling),
        "target": resources.target,
        "hardware": describe_hardware(resources.hardware) if resources.hardware and is_the_models else None,
    }


def _change(unit: str, before: float | None, after: float | None) -> str | None:
    return None if before is None or after is None else f"{before:,.0f} {unit} before, {after:,.0f} {unit} after"


def megabytes(size: int | None) -> str | None:
    return _formatted("{:,.0f} MB", size and size / 1e6)


def _formatted(form: str, value: float | None) -> str | None:
    return None if value is None else form.format(value)


def _latency(latency: Latency | None) -> str | None:
    return f"{latency.p50 * 1000:,.0f} ms median, {latency.p95 * 1000:,.0f} ms p95, of {latency.n}" if latency else None


# Judges


def calibration_section(calibration: Calibration) -> Section:
    """How well a judge agrees with people, and whether it may gate."""
    name = " ".join(filter(None, ["Judge", calibration.judge, calibration.task and f"on {calibration.task}"]))
    if calibration.key is None:
        gating = Item(
            "gating", "verdicts from a file do not identify a judge; run with --judge NAME so that it can gate"
        )
    elif calibration.refusal:
        gating = Item("gating", f"REFUSED: {calibration.refusal}", "inconclusive")
    else:
        gating = Item("gating", "this judge may gate", "pass")
    figures = Facts([*facts([*_accords(calibration), *_habits(calibration)]).entries, gating])
    confusion = (calibration.combined or calibration).confusion
    verdicts = [f"judged {shorten(verdict, 20)}" for verdict in next(iter(confusion.values()))]
    lines = [Line([shorten(label, 20), *map(str, counts.values())]) for label, counts in confusion.items()]
    blocks: list[Block[Any]] = [figures, Table(lines, ["label", *verdicts], verdicts)]
    return Section("", f"{name} against {count(calibration.n, 'label')}", blocks, "95% intervals in brackets")


def _accords(calibration: Calibration) -> Iterator[tuple[str, str]]:
    yield "first order" if calibration.swapped else "agreement", _accord(calibration)
    if calibration.swapped and calibration.combined and calibration.consistent:
        yield "swapped", _accord(calibration.swapped)
        yield "both together", _accord(calibration.combined)
        yield "consistency", f"{_rate(calibration.consistent)} keep their verdict when swapped"
    if calibration.unreadable:
        yield "unreadable", f"{count(calibration.unreadable, 'row')}, counted as wrong"
    if calibration.unlabelled:
        yield "unlabelled", f"{count(calibration.unlabelled, 'row')}, left out"


def _habits(calibration: Calibration) -> Iterator[tuple[str, str]]:
    for label, rate, what, sides in (
        ("position", calibration.position_bias, "picks go to the first answer", ("the second", "the first")),
        ("length", calibration.length_bias, "errors favour length", ("short answers", "long answers")),
    ):
        if rate:
            finding = "no clear bias" if rate.lo <= 0.5 <= rate.hi else f"biased to {sides[rate.lo > 0.5]}"
            yield label, f"{_rate(rate)} {what}: {finding}"
    for one in calibration.pass_rates:
        corrected = f"{percent(one.corrected)}% [{percent(one.lo)}, {percent(one.hi)}] corrected for its errors"
        yield one.side, f"{percent(one.raw)}% pass, {'not correctable' if one.corrected is None else corrected}"


def _accord(accord: Accord) -> str:
    agreement = f"{percent(accord.agreement)}% [{percent(accord.agreement_lo)}, {percent(accord.agreement_hi)}]"
    kappa = "-" if accord.kappa is None else f"{accord.kappa:.2f} [{accord.kappa_lo:.2f}, {accord.kappa_hi:.2f}]"
    return f"{accord.right} of {accord.n}, {agreement}, kappa {kappa}"


def _rate(rate: Rate) -> str:
    return f"{rate.count} of {rate.n}, {percent(rate.rate)}% [{percent(rate.lo)}, {percent(rate.hi)}]"
