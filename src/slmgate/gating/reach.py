"""Finds the parts of a policy that match nothing, such as a misspelt critical slice."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from slmgate.config.policy import Policy, matches
from slmgate.errors import ConfigError
from slmgate.settings import Place, suggest

_SLICE_KEYS = ("critical", "slices")
_METRIC_KEYS = ("metrics", "floors", "lower_is_better", "ranges")


class Scope(NamedTuple):
    """The names in one task that a policy can refer to."""

    slices: set[str]
    metrics: set[str]


class Target(NamedTuple):
    """A name or pattern under one of the policy's keys."""

    key: str
    pattern: str

    @property
    def noun(self) -> str:
        return "slice" if self.key in _SLICE_KEYS else "metric"

    def names_in(self, scope: Scope) -> set[str]:
        return scope.slices if self.key in _SLICE_KEYS else scope.metrics

    def is_in(self, scope: Scope) -> bool:
        if self.key == "ranges":
            return self.pattern in scope.metrics
        return any(matches(name, self.pattern) for name in self.names_in(scope))


def targets(policy: Policy) -> Iterator[Target]:
    return (Target(key, pattern) for key in _SLICE_KEYS + _METRIC_KEYS for pattern in getattr(policy, key))


def require(wanted: Iterable[Target], scopes: Iterable[Scope], place: Place) -> None:
    """Reads only as many scopes as needed, because later ones may have to be loaded."""
    unmet, seen = list(wanted), []
    remaining = iter(scopes)
    while unmet and (scope := next(remaining, None)):
        seen.append(scope)
        unmet = [target for target in unmet if not target.is_in(scope)]
    for target in unmet:
        where = place / target.key if place.keys else f"--{target.key}"
        hint = suggest(target.pattern, (name for scope in seen for name in target.names_in(scope)))
        raise ConfigError(
            f"{where}: no task has the {target.noun} {target.pattern!r}, so this would never apply. {hint}"
        )
