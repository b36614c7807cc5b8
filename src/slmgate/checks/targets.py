"""A project's checks once more for each target that it lists, under names such as `drop@pi`."""

import shlex
from typing import Any

from slmgate.checks.budgets import WithinBudgets
from slmgate.checks.registry import all_checks
from slmgate.config.spec import Config
from slmgate.gating.check import Check

# These are about the weights and their history, which are the same on every device.
_ONCE = ("contamination", "canary", "drift")
_USES_OF_EVIDENCE = ("assess", "discoveries", "remarks", "prepare", "gather")


def checks_on(target: str) -> list[type[Check]]:
    """The checks of a model on the listed `target`, against the reference that it was built from."""
    flag = shlex.quote(target).replace("{", "{{").replace("}", "}}")
    command = f"device {{model}} --reference {{reference}} --target {flag} --split all"
    return [
        _derived(check, name=f"{check.name}@{target}", target=target, command=command, needs_baseline=False)
        for check in all_checks()
        if check.name not in _ONCE
    ]


def checks_of(config: Config) -> list[type[Check]]:
    """The checks of a promotion. The `config`'s targets only name requirements: no other evidence can meet those."""
    if not config.device.targets:
        return list(all_checks())
    deaf = {name: vars(Check)[name] for name in _USES_OF_EVIDENCE}
    on_targets = [_derived(check, **deaf) for target in config.device.targets for check in checks_on(target)]
    return [*(check for check in all_checks() if check is not WithinBudgets), *on_targets]


def _derived(check: type[Check], **attributes: Any) -> type[Check]:
    return type(check.__name__, (check,), attributes | {"__module__": check.__module__})
