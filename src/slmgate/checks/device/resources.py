"""Speed and memory, measured one request at a time and never taken from the store."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import cycle, groupby
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from slmgate.backends.base import RunsOnTarget, Times, Timing
from slmgate.backends.machine import Machine, this_machine
from slmgate.checks.device.sampling import sample
from slmgate.config.device import DeviceSpec
from slmgate.files.images import with_images
from slmgate.progress import log, track
from slmgate.records import Request
from slmgate.results.device import Condition, Latency, Resources, Sustained, SustainedPoint
from slmgate.runs.model import Model
from slmgate.runs.running import now
from slmgate.runs.tasks import Task

_POINTS = 20
# A machine is cool if it is below this, or once a rest no longer takes a degree off.
_COOL_CELSIUS = 45
_REST_SECONDS = 10.0
_SECONDS_BETWEEN_LOOKS = 1.0  # A look pauses the load, for a tenth of a second on a phone.
_NOT_REPORTED = "the runtime does not report it"
_WHY_NOT = {
    "load_seconds": "the runtime was already running",
    "first_token_cold": _NOT_REPORTED,
    "first_token_warm": _NOT_REPORTED,
    "prompt_tokens_per_second": _NOT_REPORTED,
    "decode_tokens_per_second": "no answer had two or more timed tokens",
    "peak_memory_bytes": "the runtime's process is neither on this machine nor on a `target`",
    "peak_gpu_memory_bytes": "nvidia-smi reports no memory for the runtime's process",
    "file_bytes": _NOT_REPORTED,
    "bits_per_weight": _NOT_REPORTED,
    "sustained": "no answer had two or more timed tokens",
}
_TIMED = ("first_token_cold", "first_token_warm", "prompt_tokens_per_second", "decode_tokens_per_second")
_BITS = {"float32": 32.0, "float16": 16.0, "bfloat16": 16.0}


class _Lap(NamedTuple):
    """A request of the sustained run, and when it ended."""

    seconds: float
    timing: Timing
    condition: Condition


def identity_sha256(model: Model) -> str:
    return replace(model.identity, attempt=None).sha256


def measure_resources(model: Model, tasks: Sequence[Task], spec: DeviceSpec) -> Resources:
    if not isinstance(model.backend, Times):
        return size_of(model, "these are stored outputs, with no runtime")
    # One extra request warms up the runtime and is not timed.
    requests = [model.requests(task, [example])[0] for task, example in sample(tasks, spec.timed_requests + 1)]
    with closing(model):
        figures = _Meter(model.backend, model.name, spec).figures(requests)
    why_not = _WHY_NOT | dict.fromkeys(() if spec.timed_requests else _TIMED, "`timed_requests` is 0")
    why_not |= {} if spec.sustained_seconds else {"sustained": "`sustained_seconds` is 0"}
    return _resources(model, figures, why_not)


def size_of(model: Model, why_not_more: str) -> Resources:
    """The figures that need no run."""
    file_bytes = model.backend.file_bytes() if isinstance(model.backend, Times) else None
    return _resources(model, {"file_bytes": file_bytes}, dict.fromkeys(_WHY_NOT, why_not_more))


def _resources(model: Model, measured: dict[str, Any], why_not: dict[str, str]) -> Resources:
    identity = model.identity
    bits = (identity.quantization or {}).get("bits_per_weight")
    if not identity.quantization:
        bits = _BITS.get(identity.settings.get("dtype", ""))
    figures: dict[str, Any] = {"bits_per_weight": bits, "local": False, "hardware": None} | measured
    return Resources(
        model=model.name,
        identity_sha256=identity_sha256(model),
        time=now(),
        target=model.spec.options.get("target"),
        unmeasured={name: why for name, why in why_not.items() if figures.get(name) is None},
        **figures,
    )


class _Runtime(NamedTuple):
    machine: Machine
    process_id: int


def _find_runtime(backend: Times) -> _Runtime | None:
    """None for a server or a runner that may be anywhere. Our own machine's figures would say nothing of it."""
    if isinstance(backend, RunsOnTarget) and (remote := backend.remote()):
        return _Runtime(remote.target, remote.process_id)
    process_id = backend.process_id()
    return _Runtime(this_machine(), process_id) if process_id else None


class _Meter:
    """Loads the model, and watches its machine between the requests."""

    def __init__(self, backend: Times, name: str, spec: DeviceSpec) -> None:
        self._backend, self._name, self._spec = backend, name, spec
        self._load_seconds = backend.load()
        self._runtime = _find_runtime(backend)
        self._memory = self._swap = 0
        self._conditions: list[Condition] = []
        self._looked = self._rested = 0.0

    def figures(self, requests: list[Request]) -> dict[str, Any]:
        spec = self._spec
        self._cool()
        self._look()
        self._time(requests[0], cold=False)
        timed = (requests[1:] or requests)[: spec.timed_requests]
        # Measure warm first: later the runtime may have cached the whole prompts, not only their shared prefix.
        warm, cold = self._pass(timed, cold=False), self._pass(timed, cold=True)
        sustained = self._sustain(requests, spec.sustained_seconds) if spec.sustained_seconds else None
        self._look()
        return {
            "load_seconds": self._load_seconds,
            "first_token_cold": _latency(cold),
            "first_token_warm": _latency(warm),
            "prompt_tokens_per_second": _prompt_speed(cold),
            "decode_tokens_per_second": decode_speed(warm + cold),
            "peak_memory_bytes": self._memory or None,
            "file_bytes": self._backend.file_bytes(),
            "sustained": sustained,
            **(self._of_machine(*self._runtime) if self._runtime else {}),
        }

    def _of_machine(self, machine: Machine, process_id: int) -> dict[str, Any]:
        return {
            "hardware": machine.hardware,
            "local": machine is this_machine(),
            "peak_swap_bytes": self._swap,
            "peak_gpu_memory_bytes": machine.gpu_memory_bytes(process_id),
            "cooling_seconds": self._rested,
            "before": self._conditions[0],
            "after": self._conditions[-1],
            "throttling": list(dict.fromkeys(cause for seen in self._conditions for cause in seen.throttling)),
        }

    def _cool(self) -> None:
        """The work so far has heated the machine, and it would be timed at a lower clock than a user first meets."""
        if self._runtime is None:
            return
        earlier, rested = math.inf, 0.0
        while rested < self._spec.cooling_seconds:
            condition = self._runtime.machine.condition()
            degrees = condition.temperature_celsius or 0
            if not condition.throttling and (degrees < _COOL_CELSIUS or degrees > earlier - 1):
                break
            if not rested:
                log.info("Waiting at most %g s for the machine to cool.", self._spec.cooling_seconds)
            time.sleep(rest := min(_REST_SECONDS, self._spec.cooling_seconds - rested))
            earlier, rested = degrees, rested + rest
        self._rested += rested

    def _look(self) -> None:
        if self._runtime:
            machine, process_id = self._runtime
            self._conditions.append(machine.condition())
            if memory := machine.memory(process_id):
                self._memory, self._swap = max(self._memory, memory.peak), max(self._swap, memory.swap)
        self._looked = time.perf_counter()

    def _time(self, request: Request, cold: bool) -> Timing | None:
        timing = self._backend.time(with_images(request), cold=cold)
        if timing and timing.peak_memory_bytes:
            self._memory = max(self._memory, timing.peak_memory_bytes)
        if time.perf_counter() - self._looked > _SECONDS_BETWEEN_LOOKS:
            self._look()
        return timing

    def _pass(self, requests: list[Request], cold: bool) -> list[Timing]:
        label = f"Timing {self._name}, {'cold' if cold else 'warm'}"
        timings = [self._time(request, cold) for request in (track(requests, label, len(requests)) if requests else ())]
        return [timing for timing in timings if timing]

    def _sustain(self, requests: list[Request], seconds: float) -> Sustained | None:
        self._cool()
        self._look()
        log.info("Running %s without a pause for %g s.", self._name, seconds)
        laps = list(self._laps(requests, seconds))
        points = []
        for _, grouped in groupby(laps, key=lambda lap: min(math.ceil(lap.seconds / seconds * _POINTS), _POINTS)):
            *_, last = own = list(grouped)
            points.append(
                SustainedPoint(
                    seconds=round(last.seconds, 2),
                    tokens_per_second=decode_speed(lap.timing for lap in own) or 0,
                    temperature_celsius=last.condition.temperature_celsius,
                    clock_mhz=last.condition.clock_mhz,
                )
            )
        return Sustained(seconds=seconds, points=points, ratio=_end_over_start(laps, seconds)) if laps else None

    def _laps(self, requests: list[Request], seconds: float) -> Iterator[_Lap]:
        started, useless = time.perf_counter(), 0
        for request in cycle(requests):
            timing = self._time(request, cold=False)
            ended = time.perf_counter() - started
            useless += 1
            if timing and decode_speed([timing]):
                useless = 0
                yield _Lap(ended, timing, self._conditions[-1] if self._conditions else Condition())
            if ended >= seconds or useless >= len(requests):
                return


def decode_speed(timings: Iterable[Timing]) -> float | None:
    """The first token is produced during prefill, so it does not count."""
    spans = [
        (t.completion_tokens - 1, t.last_token_seconds - t.first_token_seconds) for t in timings if t.completion_tokens
    ]
    return _speed(spans)


def _prompt_speed(cold: list[Timing]) -> float | None:
    return _speed([(t.prompt_tokens - (t.cached_tokens or 0), t.first_token_seconds) for t in cold if t.prompt_tokens])


def _speed(spans: list[tuple[int, float]]) -> float | None:
    spans = [(tokens, seconds) for tokens, seconds in spans if tokens > 0 and seconds > 0]
    return sum(tokens for tokens, _ in spans) / sum(seconds for _, seconds in spans) if spans else None


def _latency(timings: list[Timing]) -> Latency | None:
    if not timings:
        return None
    p50, p95 = np.quantile([timing.first_token_seconds for timing in timings], [0.5, 0.95]).tolist()
    return Latency(n=len(timings), p50=p50, p95=p95)


def _end_over_start(laps: list[_Lap], seconds: float) -> float | None:
    first = [lap for lap in laps if lap.seconds <= seconds / 4] or laps[:1]
    last = [lap for lap in laps[len(first) :] if lap.seconds >= seconds * 3 / 4]
    start, end = (decode_speed(lap.timing for lap in part) for part in (first, last))
    return end / start if start and end else None
