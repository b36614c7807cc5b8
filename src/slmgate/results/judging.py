"""How well a judge agrees with people."""

from msgspec import Struct


class Calibration(Struct, frozen=True, kw_only=True):
    n: int
    agreement: float
    kappa: float | None
    order_consistency: float | None
