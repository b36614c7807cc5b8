"""What `slmgate device` measures. A figure that could not be measured is None."""

from typing import Literal

from msgspec import Struct

from slmgate.records import Hardware as Hardware
from slmgate.results.base import PassOrFail, Result


class Agreement(Struct, frozen=True, kw_only=True):
    """The share of identical outputs in a slice: whole outputs, or one `field` of them."""

    task: str
    slice: str
    field: str | None
    n: int
    rate: float
    lo: float
    hi: float


class FirstDifference(Struct, frozen=True, kw_only=True):
    """Where two outputs diverge: after `position` identical characters that end in `shared`."""

    task: str
    id: str
    position: int
    shared: str
    baseline: str
    candidate: str


class Divergence(Struct, frozen=True, kw_only=True):
    """KL divergence from the reference in nats per token, over `tokens` tokens of the reference's `n` answers."""

    task: str
    n: int
    tokens: int
    kl_mean: float
    kl_p99: float
    kl_max: float
    top_token_agreement: float


class Latency(Struct, frozen=True, kw_only=True):
    """A latency in seconds, over `n` requests."""

    n: int
    p50: float
    p95: float


class SustainedPoint(Struct, frozen=True, kw_only=True):
    """The decode speed of the requests that ended in the interval up to `seconds`."""

    seconds: float
    tokens_per_second: float
    temperature_celsius: float | None = None
    clock_mhz: float | None = None


class Sustained(Struct, frozen=True, kw_only=True):
    """`ratio` is the speed in the last quarter of the run divided by the speed in the first."""

    seconds: float
    points: list[SustainedPoint]
    ratio: float | None


class Condition(Struct, frozen=True, kw_only=True):
    """A machine at one moment: its hottest sensor, its fastest core, and why its clock is held down, if it is."""

    temperature_celsius: float | None = None
    clock_mhz: float | None = None
    battery_percent: int | None = None
    throttling: list[str] = []


class Resources(Result, frozen=True, kw_only=True):
    """One model, measured one request at a time.

    `identity_sha256` ties the figures to the weights and runtime settings. `hardware` is what the model ran on, if
    that is known: this machine if `local`, or `target`. `before` and `after` are its condition around the timed
    requests, which began after `cooling_seconds` of rest. `throttling` is every cause that it gave during them.
    `peak_memory_bytes` includes swap. `unmeasured` says why a figure is None.
    """

    format: int = 1
    model: str
    identity_sha256: str
    time: str
    hardware: Hardware | None
    local: bool
    target: str | None = None
    load_seconds: float | None = None
    first_token_cold: Latency | None = None
    first_token_warm: Latency | None = None
    prompt_tokens_per_second: float | None = None
    decode_tokens_per_second: float | None = None
    peak_memory_bytes: int | None = None
    peak_swap_bytes: int | None = None
    peak_gpu_memory_bytes: int | None = None
    file_bytes: int | None = None
    bits_per_weight: float | None = None
    sustained: Sustained | None = None
    cooling_seconds: float = 0.0
    before: Condition | None = None
    after: Condition | None = None
    throttling: list[str] = []
    unmeasured: dict[str, str] = {}


class Budget(Struct, frozen=True, kw_only=True):
    """One figure against its budget, both in `unit`. `task` is set for agreement. A share has no unit."""

    key: str
    task: str | None
    name: str
    bound: float
    value: float | None
    unit: str
    state: Literal["met", "missed", "not measured"]


class ContextCheck(Struct, frozen=True, kw_only=True):
    """A task's `n` examples, padded to about `prompt_tokens` of the `limit`.

    `cuts_silently` says that a prompt beyond the limit got an answer where it should have been refused.
    """

    task: str
    limit: int
    n: int
    prompt_tokens: int
    cuts_silently: bool | None


FindingKind = Literal[
    "double-bos", "missing-bos", "lost-system-prompt", "template", "tokenizer", "stop-token", "length"
]


class PromptFinding(Struct, frozen=True, kw_only=True):
    """A way in which two runtimes turn the same messages into different prompts. Each side shows the place."""

    kind: FindingKind
    task: str
    message: str
    baseline: str | None = None
    candidate: str | None = None


class Diagnosis(PassOrFail, frozen=True, kw_only=True):
    """What `doctor` found. `compared` and `not_compared` hold "text", "tokens", "length" and "stop tokens"."""

    format: int = 1
    baseline: str
    candidate: str
    prompts: int
    findings: list[PromptFinding]
    compared: list[str]
    not_compared: list[str]

    _main_table = "findings"

    def _faults(self) -> list[str]:
        if not (self.findings or self.compared):
            return [f"Nothing could be compared between {self.baseline} and {self.candidate}."]
        return [finding.message for finding in self.findings]
