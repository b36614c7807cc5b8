"""The `device` section: what `slmgate device` measures, and the budgets."""

from typing import Annotated

from msgspec import Meta, Struct, to_builtins

from slmgate.config.policy import Count, Fraction
from slmgate.errors import UsageError
from slmgate.settings import suggest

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


class TargetSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A device that the model ships on. `binary`, `flags` and `context` are those of its llama-server."""

    target: str
    binary: str | None = None
    flags: str | tuple[str, ...] = ()
    context: Count | None = None
    budgets: Budgets = Budgets()


class DeviceSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A value of 0 skips that measurement. `context` is the limit to test, if it differs from the runtime's."""

    budgets: Budgets = Budgets()
    targets: dict[str, TargetSpec] = {}
    sustained_seconds: Amount = 60.0
    cooling_seconds: Amount = 180.0
    timed_requests: Sample = 20
    noise_examples: Sample = 50
    divergence_examples: Sample = 20
    context_examples: Sample = 8
    context: Count | None = None

    def budgets_on(self, target: str | None) -> dict[str, float]:
        """The budgets that are set. A listed `target` has the general ones, unless it gives its own for a key."""
        own = self.targets[target].budgets if target in self.targets else Budgets()
        return dict(to_builtins(self.budgets) | to_builtins(own))

    def target(self, written: str) -> tuple[str, TargetSpec]:
        """A listed target with its name, found by that name or by its address. Any other address is its own name."""
        if written in self.targets:
            return written, self.targets[written]
        if "://" not in written:
            raise UsageError(
                f"The target {written!r} is not ssh://[USER@]HOST[:PORT], adb://[SERIAL] or a name from "
                f"`device.targets`. {suggest(written, self.targets)}"
            )
        listed = ((name, spec) for name, spec in self.targets.items() if spec.target == written)
        return next(listed, (written, TargetSpec(target=written)))
