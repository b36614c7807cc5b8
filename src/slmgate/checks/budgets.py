"""The device's budgets: for speed, memory and size, and for agreement with the reference."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from slmgate.gating.check import Check, Rule
from slmgate.gating.findings import Finding, failed, met, unsettled, warning
from slmgate.gating.scope import Release
from slmgate.records import OVERALL
from slmgate.results.checklist import Requirement
from slmgate.results.decision import DeviceFigures
from slmgate.results.device import Agreement, Budget, Divergence, Resources

_OF_AGREEMENT = ("min_agreement", "min_field_agreement", "min_top_token_agreement", "max_kl")
_MEGABYTE = 1e6
_GREEDY = "agreement needs greedy outputs from both sides"
_FIELDS = "it needs the `fields` scorer, and greedy outputs from both sides"
_LOGITS = "it needs logits from both runtimes, with the same vocabulary"


class _Figure(NamedTuple):
    name: str
    value: float | None
    why_not: str
    unit: str = ""


class WithinBudgets(Check):
    name = "budgets"
    met_when = "Each of the config's `device.budgets` holds, as `slmgate device` or `sweep` measured it."
    rules = {
        "budget": Rule(
            "Fails: speed, memory or size is outside its budget. It is open if that could not be measured.",
            "For a budget that was missed, try a smaller build. For one that was not measured, run the build on the "
            "runtime and device that ship.",
        ),
        "throttled": Rule(
            "Warns: the machine held its clock down while the model was timed.",
            "Check its cooling and its power supply. If it ships like this, these are the speeds that users get.",
        ),
        "agreement": Rule(
            "Fails: the outputs or logits agree too little with the reference's. It is open if that could not be "
            "measured.",
            "For a budget that was missed, try a build with more bits. For one that was not measured, supply what "
            "the finding names.",
        ),
    }
    command = "device {model} --reference {reference}"
    needs_baseline = False
    rests_on_outputs = False

    @classmethod
    def requirements(cls, release: Release) -> Iterator[Requirement]:
        for key, bound in release.config.device.budgets_on(cls.target).items():
            tasks = [scope.task for scope in release.tasks or release.scopes] if key in _OF_AGREEMENT else [None]
            yield from (cls.requirement(task, key, bound=bound) for task in tasks)

    def assess(self, requirement: Requirement) -> Iterator[Finding]:
        measured, key, bound = self.evidence.one(DeviceFigures), requirement.metric or "", requirement.bound
        if measured is None or measured.resources is None or bound is None:
            return
        if requirement.task is None:
            rule, figures = "budget", _of_resources(measured.resources)[key]
        elif comparison := self.evidence.comparison(requirement.task, "task", "smoke"):
            rule, figures = (
                "agreement",
                _of_agreement(measured.agreement or [], measured.divergence or [], requirement.task)[key],
            )
            yield met(final=comparison.baseline.id != comparison.candidate.id)  # Any build agrees with itself.
        else:
            return
        for name, value, why_not, unit in figures:
            start = name if requirement.task else name[0].upper() + name[1:]
            if value is None:
                yield unsettled(rule, f"{start} was not measured, so `{key}: {bound:g}` cannot be checked: {why_not}.")
            elif _misses(key, value, bound):
                amount, side = f"{value:.4g} {unit}".strip(), "below" if value < bound else "above"
                yield failed(rule, f"{start} is {amount}, {side} `{key}: {bound:g}`.", abs(value - bound))
            else:
                yield met()

    def remarks(self) -> Iterator[Finding]:
        measured = self.evidence.one(DeviceFigures)
        if measured and measured.resources and (causes := measured.resources.throttling):
            yield warning("throttled", f"The machine was throttled while it was timed: {'; '.join(causes)}.")


def against_budgets(budgets: Mapping[str, float], measured: DeviceFigures, tasks: list[str]) -> Iterator[Budget]:
    """Each of the `budgets` with what was `measured` for it. Those for agreement are given for each of the `tasks`."""
    by_task: dict[str | None, dict[str, list[_Figure]]] = {
        task: _of_agreement(measured.agreement or [], measured.divergence or [], task) for task in tasks
    }
    by_task[None] = _of_resources(measured.resources) if measured.resources else {}
    for key, bound in budgets.items():
        for task, figures in by_task.items():
            for name, value, _, unit in figures.get(key, ()):
                budget = Budget(
                    key=key, task=task, name=name, bound=bound, value=value, unit=unit, state="not measured"
                )
                yield (
                    budget
                    if value is None
                    else replace(budget, state="missed" if _misses(key, value, bound) else "met")
                )


def _misses(key: str, value: float, bound: float) -> bool:
    return value < bound if key.startswith("min_") else value > bound


def _of_agreement(agreement: list[Agreement], divergence: list[Divergence], task: str) -> dict[str, list[_Figure]]:
    overall = [one for one in agreement if (one.task, one.slice) == (task, OVERALL)]
    whole = next((one.rate for one in overall if one.field is None), None)
    fields = [_Figure(f"agreement on {one.field}", one.rate, "") for one in overall if one.field]
    logits = next((one for one in divergence if one.task == task), None)
    if not (fields or any(one.field for one in agreement)):
        fields = [_Figure("agreement by field", None, _FIELDS)]
    return {
        "min_agreement": [_Figure("the share of identical outputs", whole, _GREEDY)],
        "min_field_agreement": fields,
        "min_top_token_agreement": [
            _Figure("top-token agreement", logits.top_token_agreement if logits else None, _LOGITS)
        ],
        "max_kl": [_Figure("mean KL divergence", logits.kl_mean if logits else None, _LOGITS, "nats")],
    }


def _of_resources(resources: Resources) -> dict[str, list[_Figure]]:
    def figure(name: str, unit: str, field: str, part: str | None = None) -> list[_Figure]:
        value = getattr(resources, field)
        value = getattr(value, part) if value and part else value
        why_not = resources.unmeasured.get(field, "too few requests finished in the sustained run")
        return [_Figure(name, value / _MEGABYTE if value and unit == "MB" else value, why_not, unit)]

    return {
        "max_load_seconds": figure("the time to load", "s", "load_seconds"),
        "max_first_token_seconds": figure("the time to a cold first token (p95)", "s", "first_token_cold", "p95"),
        "max_warm_first_token_seconds": figure("the time to a warm first token (p95)", "s", "first_token_warm", "p95"),
        "min_prompt_tokens_per_second": figure("prompt speed", "tokens/s", "prompt_tokens_per_second"),
        "min_decode_tokens_per_second": figure("decode speed", "tokens/s", "decode_tokens_per_second"),
        "max_memory_mb": figure("peak memory", "MB", "peak_memory_bytes"),
        "max_gpu_memory_mb": figure("GPU memory", "MB", "peak_gpu_memory_bytes"),
        "max_file_mb": figure("the file's size", "MB", "file_bytes"),
        "max_bits_per_weight": figure("the number of bits per weight", "", "bits_per_weight"),
        "min_sustained_ratio": figure(
            "the ratio of the sustained run's final speed to its first", "", "sustained", "ratio"
        ),
    }
