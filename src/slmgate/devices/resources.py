"""Speed and memory, measured one request at a time and never taken from the store."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import cycle, groupby
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from slmgate.backends.base import Times, Timing
from slmgate.config.device import DeviceSpec
from slmgate.devices import machine
from slmgate.devices.sampling import sample
from slmgate.progress import log, track
from slmgate.records import Request
from slmgate.results.device import Latency, Resources, Sustained, SustainedPoint
from slmgate.runs.model import Model
from slmgate.runs.running import now
from slmgate.runs.tasks import Task

_POINTS = 20
_NOT_REPORTED = "the runtime does not report it"
_WHY_NOT = {
    "load_seconds": "the runtime was already running",
    "first_token_cold": _NOT_REPORTED,
    "first_token_warm": _NOT_REPORTED,
    "prompt_tokens_per_second": _NOT_REPORTED,
    "decode_tokens_per_second": "no answer had two or more timed tokens",
    "peak_memory_bytes": "the runtime's process is not on this machine",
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
    temperature: float | None
    clock: float | None


def identity_sha256(model: Model) -> str:
    return replace(model.identity, attempt=None).sha256


def measure_resources(model: Model, tasks: Sequence[Task], spec: DeviceSpec) -> Resources:
    identity, backend = model.identity, model.backend
    bits = (identity.quantization or {}).get("bits_per_weight")
    if not identity.quantization:
        bits = _BITS.get(identity.settings.get("dtype", ""))
    figures: dict[str, Any] = {"bits_per_weight": bits, "local": False}
    if isinstance(backend, Times):
        # One extra request warms up the runtime and is not timed.
        requests = [model.requests(task, [example])[0] for task, example in sample(tasks, spec.timed_requests + 1)]
        with closing(model):
            figures |= _Meter(backend, model.name).figures(requests, spec)
        why_not = _WHY_NOT | dict.fromkeys(() if spec.timed_requests else _TIMED, "`timed_requests` is 0")
        why_not |= {} if spec.sustained_seconds else {"sustained": "`sustained_seconds` is 0"}
    else:
        why_not = dict.fromkeys(_WHY_NOT, "these are stored outputs, with no runtime")
    return Resources(
        model=model.name,
        identity_sha256=identity_sha256(model),
        time=now(),
        hardware=machine.hardware(),
        unmeasured={name: why for name, why in why_not.items() if figures.get(name) is None},
        **figures,
    )


class _Meter:
    def __init__(self, backend: Times, name: str) -> None:
        self._backend, self._name = backend, name
        self._memory = 0

    def figures(self, requests: list[Request], spec: DeviceSpec) -> dict[str, Any]:
        load_seconds = self._backend.load()
        self._process = self._backend.process_id()
        self._time(requests[0], cold=False)
        timed = (requests[1:] or requests)[: spec.timed_requests]
        # Measure warm first: later the runtime may have cached the whole prompts, not only their shared prefix.
        warm, cold = self._pass(timed, cold=False), self._pass(timed, cold=True)
        sustained = self._sustain(requests, spec.sustained_seconds) if spec.sustained_seconds else None
        return {
            "local": self._process is not None,
            "load_seconds": load_seconds,
            "first_token_cold": _latency(cold),
            "first_token_warm": _latency(warm),
            "prompt_tokens_per_second": _prompt_speed(cold),
            "decode_tokens_per_second": decode_speed(warm + cold),
            "peak_memory_bytes": self._memory or None,
            "peak_gpu_memory_bytes": machine.gpu_memory_bytes(self._process) if self._process else None,
            "file_bytes": self._backend.file_bytes(),
            "sustained": sustained,
        }

    def _time(self, request: Request, cold: bool) -> Timing | None:
        timing = self._backend.time(request, cold=cold)
        seen = machine.peak_memory_bytes(self._process) if self._process else timing and timing.peak_memory_bytes
        self._memory = max(self._memory, seen if isinstance(seen, int) else 0)
        return timing

    def _pass(self, requests: list[Request], cold: bool) -> list[Timing]:
        label = f"Timing {self._name}, {'cold' if cold else 'warm'}"
        timings = [self._time(request, cold) for request in (track(requests, label, len(requests)) if requests else ())]
        return [timing for timing in timings if timing]

    def _sustain(self, requests: list[Request], seconds: float) -> Sustained | None:
        log.info("Running %s without a pause for %g s.", self._name, seconds)
        laps = list(self._laps(requests, seconds))
        points = []
        for _, grouped in groupby(laps, key=lambda lap: min(math.ceil(lap.seconds / seconds * _POINTS), _POINTS)):
            *_, last = own = list(grouped)
            points.append(
                SustainedPoint(
                    seconds=round(last.seconds, 2),
                    tokens_per_second=decode_speed(lap.timing for lap in own) or 0,
                    temperature_celsius=last.temperature,
                    clock_mhz=last.clock,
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
                yield _Lap(ended, timing, machine.temperature_celsius(), machine.clock_mhz())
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
