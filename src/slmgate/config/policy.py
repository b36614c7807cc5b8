"""The `gate` section: what blocks a release."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Fraction = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=1)]


class Tolerance(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One slice's own bounds."""

    max_drop: Fraction | None = None
    min_slice: Count | None = None


class Policy(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    baseline: str | None = None
    critical: tuple[str, ...] = ()
    metrics: tuple[str, ...] = ()
    lower_is_better: tuple[str, ...] = ()
    floors: dict[str, float] = {}
    max_drop: Fraction = 0.02
    min_slice: Count = 50
    slices: dict[str, Tolerance] = {}
    max_false_block: Annotated[float, Meta(gt=0, le=1)] = 0.10
    max_overlap: Fraction = 0.01
    method: Literal["auto", "bootstrap"] = "auto"
    strict: bool = False
    seed: int = 0
