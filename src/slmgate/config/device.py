"""The `device` section: what the device lane measures, and its bounds."""

from msgspec import Struct


class DeviceSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    sustained_seconds: float = 60.0
