"""The rules of the gate. Importing a module registers its rules."""

from slmgate.gating.rules import classes, corpus, incidents, robustness, rows, servers, suite, tasks  # noqa: F401
from slmgate.gating.rules.registry import RULES, Case
from slmgate.results.decision import Reason


def apply_rules(case: Case) -> list[Reason]:
    """What every rule finds in the case."""
    return [reason for rule in RULES for reason in rule(case)]
