"""A suite's `canary`: public benchmarks that show general damage."""

from msgspec import Struct


class CanarySpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    tasks: tuple[str, ...]
