"""The `gate` section: what blocks a release."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from slmgate.records import GOLD_PROBABILITY, OVERALL, RECALL, SCORE

Fraction = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=1)]
SAFETY_METRICS = ("unsafe_answer", "needless_refusal")
LIST_KEYS = ("critical", "metrics", "lower_is_better")


def matches(name: str, pattern: str) -> bool:
    """In a pattern for slices or metrics, `*` matches any text, and every other character matches itself."""
    return fnmatchcase(name, pattern.replace("[", "[[]").replace("?", "[?]"))


class Tolerance(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Limits for one slice."""

    max_drop: Fraction | None = None
    min_slice: Count | None = None


class Policy(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    baseline: str | None = None
    critical: tuple[str, ...] = ()
    metrics: tuple[str, ...] = ()
    lower_is_better: tuple[str, ...] = ()
    floors: dict[str, Fraction] = {}
    ranges: dict[str, tuple[float, float]] = {}
    max_drop: Fraction = 0.02
    min_slice: Count = 50
    slices: dict[str, Tolerance] = {}
    max_false_block: Annotated[float, Meta(gt=0, le=1)] = 0.10
    max_overlap: Fraction = 0.01
    max_unproven_drop: Fraction | None = 0.10
    block_any_slice: Fraction | None = 0.25
    max_drift: Fraction | None = 0.05
    incident_pass: Fraction = 1.0
    method: Literal["auto", "bootstrap"] = "auto"
    strict: bool = False
    seed: Annotated[int, Meta(ge=0)] = 0

    def __post_init__(self) -> None:
        for metric, (lowest, highest) in self.ranges.items():
            if not 0 < highest - lowest < float("inf"):
                raise ValueError(f"The range of {metric} must go from its lowest value to its highest")
        if GOLD_PROBABILITY in (*self.metrics, *self.floors):
            raise ValueError(f"{GOLD_PROBABILITY} is only an early warning, so it cannot be gated or have a floor")

    def adding(self, **names: Iterable[str]) -> "Policy":
        """This policy with more `names` in its lists, such as `critical`."""
        return replace(self, **{key: tuple(dict.fromkeys([*getattr(self, key), *more])) for key, more in names.items()})

    def gates(self, metric: str) -> bool:
        named = any(matches(metric, pattern) for pattern in self.metrics)
        is_safety = metric.rpartition(".")[2] in SAFETY_METRICS
        return metric == SCORE or is_safety or (named and metric != GOLD_PROBABILITY)

    def sets_floor(self, metric: str) -> bool:
        """Whether the team chose this `metric`'s floor. Valid JSON has one even if nobody did."""
        return any(matches(metric, pattern) for pattern in self.floors)

    def unproven_limit(self, slice: str) -> float:
        """The drop that a critical row of this `slice` must rule out, at the least."""
        limit = self.max_unproven_drop if slice == OVERALL else self.block_any_slice
        return 1.0 if limit is None else max(limit, self.bounds(slice)[0])

    @property
    def uses_recall(self) -> bool:
        """Whether it names the recall of a class, which any task with a few recurring labels can give."""
        return any(pattern.startswith(f"{RECALL}.") for pattern in (*self.metrics, *self.floors))

    def is_critical(self, slice: str) -> bool:
        return slice == OVERALL or any(matches(slice, pattern) for pattern in self.critical)

    def sign(self, metric: str) -> int:
        """The factor (1 or -1) that makes a worsening of this metric negative."""
        return -1 if any(matches(metric, pattern) for pattern in self.lower_is_better) else 1

    def merit(self, metric: str, score: float | None) -> float:
        """A score from 0 (worst) to 1 (best), or NaN for none."""
        return float("nan") if score is None else score if self.sign(metric) > 0 else 1 - score

    def bounds(self, slice: str) -> tuple[float, int]:
        """A slice's `max_drop` and `min_slice`.

        An exact name overrides a pattern, and later patterns override earlier ones.
        """
        max_drop, min_slice = self.max_drop, self.min_slice
        for pattern in sorted(self.slices, key=lambda pattern: pattern == slice):
            if pattern == slice or (slice != OVERALL and matches(slice, pattern)):
                own = self.slices[pattern]
                max_drop = max_drop if own.max_drop is None else own.max_drop
                min_slice = own.min_slice or min_slice
        return max_drop, min_slice
