"""`Check`, the one way to add to the gate."""

from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

from slmgate.config.policy import Policy
from slmgate.gating.evidence import Evidence
from slmgate.gating.findings import Finding
from slmgate.gating.scope import Release
from slmgate.gating.trial import Trial
from slmgate.results.checklist import Requirement

FAIR = "fair"
"""The check that every task has. A decision has tested a task if it has tested this."""
GATE = "{gate}"


class Rule(NamedTuple):
    """One kind of finding.

    Attributes:
        when: Its line in the manual.
        advice: What a report tells the reader to do about it. It must hold after any command, `compare` too.
        command: What to run next while it leaves a requirement unsettled, in the form of `Check.command`.
    """

    when: str
    advice: str | None = None
    command: str | None = None


class Check:
    """Names requirements from the config, and gives each a state from the evidence. One is made for each decision.

    A subclass in a module of `slmgate.checks` is found by itself. It needs `name`, `met_when`, `rules`,
    `requirements` and `assess`.

    Attributes:
        name: Its name in a checklist, and for `slmgate waive --check`.
        met_when: Its line in the manual.
        rules: Every kind of finding that it gives.
        command: The arguments of the command that tests it. `{gate}` stands for a gate of the whole task.
        underpins: Whether the rest of a decision counts for a promotion only once this check is settled.
        needs_baseline: Whether its evidence must be from a comparison with the project's baseline.
        rests_on_outputs: Whether a failure is one of certain outputs. If not, measuring again can lift it.
        target: The listed target that it is about. `checks/targets.py` sets it on a copy of the check.
    """

    name: ClassVar[str]
    met_when: ClassVar[str]
    rules: ClassVar[dict[str, Rule]]
    command: ClassVar[str | None] = GATE
    underpins: ClassVar[bool] = False
    needs_baseline: ClassVar[bool] = True
    rests_on_outputs: ClassVar[bool] = True
    target: ClassVar[str | None] = None

    def __init__(self, evidence: Evidence, release: Release) -> None:
        self.evidence, self.release = evidence, release

    @classmethod
    def requirement(
        cls, task: str | None, metric: str | None = None, slice: str | None = None, **more: Any
    ) -> Requirement:
        """An open requirement of this check for a `task`, `metric` and `slice`. `more` holds its other fields."""
        return Requirement(task=task, check=cls.name, metric=metric, slice=slice, **more)

    @classmethod
    def requirements(cls, release: Release) -> Iterable[Requirement]:
        """What the `release` must show, before any model has run."""
        return ()

    def assess(self, requirement: Requirement) -> Iterable[Finding]:
        """What the evidence says of one `requirement`. With no finding that gives a state, it stays open."""
        return ()

    def discoveries(self, named: list[Requirement]) -> Iterable[Requirement]:
        """Requirements that only the evidence can name, such as one slice of many. Those that are met are not listed.

        Args:
            named: This check's requirements so far.
        """
        return ()

    def remarks(self) -> Iterable[Finding]:
        """Warnings and notes that belong to no requirement."""
        return ()

    @classmethod
    def prepare(cls, trial: Trial) -> Evidence:
        """Gathers evidence before any model of the `trial` runs, and raises what is wrong with the settings."""
        return Evidence()

    @classmethod
    def gather(cls, trial: Trial, evidence: Evidence) -> Evidence:
        """Gathers more than the `evidence` of the `trial`'s tasks. It may run the models."""
        return Evidence()

    @classmethod
    def reinstate(cls, policy: Policy, requirement: Requirement) -> Policy:
        """The `policy` with a failed `requirement` in it again, if that came from a flag or has left the config."""
        return policy
