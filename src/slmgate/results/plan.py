"""What a suite can and cannot show under a policy."""

from msgspec import Struct

from slmgate.results.base import Result


class SlicePlan(Struct, frozen=True, kw_only=True):
    """`churn` is the share of examples that change between two equally good models. None means "no size is enough".

    `chance_of_missing` is the chance that a true `drop` in this slice alone gives no block (for a critical slice)
    or no regression (for any other). `labels_to_detect` more labels would find that drop 80% of the time.
    `labels_to_rule_out` more would let an equally good model rule out `max_drop`.
    A shadow proves the same on `shadow_inputs` unlabelled inputs with about
    `shadow_labels` labels, and with more if the answers also differ where both are wrong.
    """

    task: str
    metric: str
    slice: str
    critical: bool
    n: int
    churn: float
    max_drop: float
    smallest_detectable_drop: float | None
    chance_of_missing: float
    labels_to_detect: int | None
    labels_to_rule_out: int | None
    shadow_inputs: int | None = None
    shadow_labels: int | None = None


class Plan(Result, frozen=True, kw_only=True):
    """The chances that the policy blocks an equally good model, and passes one that is `drop` worse everywhere."""

    format: int = 1
    drop: float
    assumed_rates: bool
    chance_of_false_block: float
    chance_of_missing: float
    slices: list[SlicePlan]

    _main_table = "slices"
