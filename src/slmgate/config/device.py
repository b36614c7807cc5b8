"""The `device` section: what `slmgate device` measures, and the budgets."""

from typing import Annotated

from msgspec import Meta, Struct

from slmgate.config.policy import Count, Fraction

Amount = Annotated[float, Meta(ge=0)]
Sample = Annotated[int, Meta(ge=0)]


class Budgets(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """First-token budgets apply to the 95th percentile. A megabyte is 1,000,000 bytes."""

    min_agreement: Fraction | None = None
    min_field_agreement: Fraction | None = None
    min_top_token_agreement: Fraction | None = None
    max_kl: Amount | None = None
    max_load_seconds: Amount | None = None
    max_first_token_seconds: Amount | None = None
    max_warm_first_token_seconds: Amount | None = None
    min_prompt_tokens_per_second: Amount | None = None
    min_decode_tokens_per_second: Amount | None = None
    max_memory_mb: Amount | None = None
    max_gpu_memory_mb: Amount | None = None
    max_file_mb: Amount | None = None
    max_bits_per_weight: Amount | None = None
    min_sustained_ratio: Amount | None = None


class DeviceSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A value of 0 skips that measurement. `context` is the limit to test, if it differs from the runtime's."""

    budgets: Budgets = Budgets()
    sustained_seconds: Amount = 60.0
    timed_requests: Sample = 20
    noise_examples: Sample = 50
    divergence_examples: Sample = 20
    context_examples: Sample = 8
    context: Count | None = None
