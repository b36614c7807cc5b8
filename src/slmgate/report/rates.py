"""Device and judge figures as labelled rates, for the reports that plot or tabulate them."""

from typing import NamedTuple

from slmgate.records import OVERALL
from slmgate.report.wording import count, percent
from slmgate.results.device import Agreement
from slmgate.results.judging import Calibration


class Labelled(NamedTuple):
    """A rate with its 95% interval, if it has one."""

    name: str
    rate: float
    lo: float | None
    hi: float | None
    note: str

    @property
    def interval(self) -> str:
        return "" if self.lo is None else f"{percent(self.lo)} to {percent(self.hi)}"


def agreement_rates(agreement: list[Agreement]) -> list[Labelled]:
    """Overall rates first, then the slices that agree least."""
    ordered = sorted(agreement, key=lambda one: (one.slice != OVERALL, one.field is not None, one.rate))
    return [
        Labelled(" · ".join(filter(None, [one.task, one.slice, one.field])), one.rate, one.lo, one.hi, f"n = {one.n:,}")
        for one in ordered
    ]


def calibration_rates(calibration: Calibration) -> list[Labelled]:
    accords = {
        "Agrees with the labels": calibration,
        "Agrees with the order swapped": calibration.swapped,
        "Agrees over both orders": calibration.combined,
    }
    habits = {
        "Same verdict in both orders": calibration.consistent,
        "Picks the first answer (50% is fair)": calibration.position_bias,
        "Errs towards length (50% is fair)": calibration.length_bias,
    }
    rates = [
        Labelled(name, one.agreement, one.agreement_lo, one.agreement_hi, f"n = {one.n:,}")
        for name, one in accords.items()
        if one
    ]
    rates += [Labelled(name, one.rate, one.lo, one.hi, f"n = {one.n:,}") for name, one in habits.items() if one]
    for one in calibration.pass_rates:
        rates.append(Labelled(f"Pass rate of the {one.side}", one.raw, None, None, "as judged"))
        if one.corrected is not None:
            rates.append(Labelled(f"Pass rate of the {one.side}", one.corrected, one.lo, one.hi, "corrected"))
    return rates


def calibration_title(calibration: Calibration) -> str:
    name = " ".join(filter(None, ["Judge", calibration.judge, calibration.task and f"on {calibration.task}"]))
    return f"{name} against {count(calibration.n, 'label')}"


def calibration_standing(calibration: Calibration) -> str:
    """The kappa that the gate uses, and whether the judge may gate."""
    accord = calibration.combined or calibration
    kappa = "undefined" if accord.kappa is None else f"{accord.kappa:.2f}"
    if accord.kappa_lo is not None and accord.kappa_hi is not None:
        kappa += f" (95% interval {accord.kappa_lo:.2f} to {accord.kappa_hi:.2f})"
    standing = f"It may not gate: {calibration.refusal}" if calibration.refusal else "It may gate."
    return f"Cohen's kappa is {kappa}. {standing}"
