"""What a build does with prompts that fill its context."""

from collections.abc import Iterator
from typing import NamedTuple

from slmgate.checks.drop import row_findings
from slmgate.gating.check import Check, Rule
from slmgate.gating.findings import Finding, met
from slmgate.records import SCORE
from slmgate.results.checklist import Requirement

SLICE = "context:limit"


class AtTheLimit(NamedTuple):
    """What the runtime did with a task's examples, padded to its context limit."""

    task: str
    findings: list[Finding]


class ContextLimit(Check):
    name = "context"
    met_when = (
        "`slmgate device` pads some examples to the context limit. The build must answer them as its reference does."
    )
    rules = {
        "context": Rule(
            "Fails: the runtime cut or refused a prompt within its limit. It warns if it silently cuts one beyond.",
            "Raise the runtime's context size, or set `device.context` to the length that your prompts have.",
        )
    }
    command = "device {model} --reference {reference}"
    needs_baseline = False
    rests_on_outputs = False

    def discoveries(self, named: list[Requirement]) -> Iterator[Requirement]:
        return (self.requirement(one.task, SCORE, SLICE) for one in self.evidence.found(AtTheLimit))

    def assess(self, requirement: Requirement) -> Iterator[Finding]:
        for probe in (one for one in self.evidence.found(AtTheLimit) if one.task == requirement.task):
            yield met()
            yield from probe.findings
            if result := self.evidence.result(probe.task, SCORE, SLICE):
                # A few padded examples can only ever show a collapse, so their number is no news.
                yield from (
                    one
                    for one in row_findings(result)
                    if one.rule != "underpowered" and not result.rules_out(0) and result.drop > 0
                )
