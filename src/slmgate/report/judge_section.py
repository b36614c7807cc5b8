"""A judge's calibration, in words and in the terminal."""

from collections.abc import Iterator

from slmgate.report.console import console, heading, plain, table
from slmgate.report.rates import calibration_title
from slmgate.report.wording import count, percent, shorten
from slmgate.results.judging import Accord, Calibration, Rate, Sheet


def show_calibration(calibration: Calibration) -> None:
    heading(calibration_title(calibration), "95% intervals in brackets")
    lines = table("", "")
    lines.show_header = False
    for label, text in (*_agreement(calibration), *_bias(calibration), *_standing(calibration)):
        lines.add_row(plain(label, "dim"), plain(text))
    console.print(lines)
    if calibration.task is None:
        _show_confusion(calibration)


def show_sheet(sheet: Sheet) -> None:
    labels = "A, B or tie" if sheet.mode == "pairwise" else "pass or fail"
    console.print(
        plain(f"Wrote {count(sheet.n, 'row')} to {sheet.file}. Have people fill in `human` with {labels}, then:")
    )
    console.print(plain(f"  slmgate judge calibrate {sheet.file} --judge NAME"), soft_wrap=True)


def _show_confusion(calibration: Calibration) -> None:
    confusion = (calibration.combined or calibration).confusion
    verdicts = [shorten(verdict, 20) for verdict in next(iter(confusion.values()))]
    heading("Confusion", "both orders together" if calibration.combined else "")
    counts = table("people \\ judge", *verdicts, right=verdicts)
    for human, row in confusion.items():
        counts.add_row(plain(shorten(human, 20)), *map(str, row.values()))
    console.print(counts)


def _agreement(calibration: Calibration) -> Iterator[tuple[str, str]]:
    yield "first order" if calibration.swapped else "agreement", _accord(calibration)
    if calibration.swapped and calibration.combined and calibration.consistent:
        yield "swapped", _accord(calibration.swapped)
        yield "both together", _accord(calibration.combined)
        yield "consistency", f"{_rate(calibration.consistent)} keep their verdict when swapped"
    if calibration.unreadable:
        yield "unreadable", f"{count(calibration.unreadable, 'row')}, counted as wrong"
    if calibration.unlabelled:
        yield "unlabelled", f"{count(calibration.unlabelled, 'row')}, left out"


def _bias(calibration: Calibration) -> Iterator[tuple[str, str]]:
    for label, rate, what, sides in (
        ("position", calibration.position_bias, "picks go to the first answer", ("the second", "the first")),
        ("length", calibration.length_bias, "errors favour length", ("short answers", "long answers")),
    ):
        if rate:
            finding = "no clear bias" if rate.lo <= 0.5 <= rate.hi else f"biased to {sides[rate.lo > 0.5]}"
            yield label, f"{_rate(rate)} {what}: {finding}"


def _standing(calibration: Calibration) -> Iterator[tuple[str, str]]:
    for rate in calibration.pass_rates:
        corrected = f"{percent(rate.corrected)}% [{percent(rate.lo)}, {percent(rate.hi)}] corrected for its errors"
        yield rate.side, f"{percent(rate.raw)}% pass, {'not correctable' if rate.corrected is None else corrected}"
    if calibration.key is None:
        yield "gating", "verdicts from a file do not identify a judge; run with --judge NAME so that it can gate"
    else:
        yield "gating", f"REFUSED: {calibration.refusal}" if calibration.refusal else "this judge may gate"
    if calibration.file:
        yield "saved", f"{calibration.file} (commit it)"


def _accord(accord: Accord) -> str:
    agreement = f"{percent(accord.agreement)}% [{percent(accord.agreement_lo)}, {percent(accord.agreement_hi)}]"
    kappa = "-" if accord.kappa is None else f"{accord.kappa:.2f} [{accord.kappa_lo:.2f}, {accord.kappa_hi:.2f}]"
    return f"{accord.right} of {accord.n}, {agreement}, kappa {kappa}"


def _rate(rate: Rate) -> str:
    return f"{rate.count} of {rate.n}, {percent(rate.rate)}% [{percent(rate.lo)}, {percent(rate.hi)}]"
