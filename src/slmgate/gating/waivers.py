"""Which findings a waiver accepts."""

from collections.abc import Iterable

from msgspec.structs import replace

from slmgate.results.decision import Reason
from slmgate.results.waiver import Waiver

# The same drop goes by another of these names when the slice grows, or becomes critical.
_DROPS = ("critical-regression", "collapse", "slice-regression")
_ROUNDING = 1e-9

WAIVED_BY = " Waived by "


def finding_key(found: Reason | Waiver) -> tuple[str | None, ...]:
    """Equal for two reports of one finding, whatever its size."""
    return _DROPS[0] if found.rule in _DROPS else found.rule, found.task, found.metric, found.slice


def with_waiver(reason: Reason, waivers: Iterable[Waiver]) -> Reason:
    """A block as a warning, if a waiver names this finding and it has not grown since. Otherwise it is unchanged."""
    if reason.level != "block":
        return reason
    for waiver in waivers:
        no_larger = (reason.amount or 0) <= (waiver.drop or 0) + _ROUNDING and {*reason.examples} <= {*waiver.examples}
        if finding_key(waiver) == finding_key(reason) and no_larger:
            message = f"{reason.message}{WAIVED_BY}{waiver.by}: {waiver.reason}"
            return replace(reason, level="warn", message=message, waiver=waiver)
    return reason
