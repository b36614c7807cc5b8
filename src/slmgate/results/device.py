"""What the device lane measures."""

from msgspec import Struct


class Agreement(Struct, frozen=True, kw_only=True):
    """The share of identical outputs in a slice: whole outputs, or one `field` of them."""

    task: str
    slice: str
    field: str | None
    n: int
    rate: float
    lo: float
    hi: float


class Resources(Struct, frozen=True, kw_only=True):
    load_seconds: float | None = None
