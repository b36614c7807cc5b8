"""Checks device measurements against their budgets. A budget with no measurement is inconclusive."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from slmgate.config.device import Budgets
from slmgate.records import OVERALL
from slmgate.results.decision import Reason
from slmgate.results.device import Agreement, Divergence, Resources

_MEGABYTE = 1e6
_GREEDY = "agreement needs greedy outputs from both sides"
_FIELDS = "it needs the `fields` scorer, and greedy outputs from both sides"
_LOGITS = "it needs logits from both runtimes, with the same vocabulary"


class _Figure(NamedTuple):
    name: str
    value: float | None
    why_not: str
    task: str | None = None


def budget_reasons(budgets: Budgets, measured: dict[str, Any], tasks: list[str]) -> Iterator[Reason]:
    """`measured` holds the lane's `agreement`, `divergence` and `resources`."""
    agreement = _of_agreement(measured["agreement"], measured["divergence"] or [], tasks)
    figures = {"agreement": agreement, "budget": _of_resources(measured["resources"])}
    for key, bound in msgspec.to_builtins(budgets).items():
        rule = "agreement" if key in figures["agreement"] else "budget"
        for name, value, why_not, task in figures[rule][key]:
            start = f"{task}: {name}" if task else name[0].upper() + name[1:]
            if value is None:
                message = f"{start} was not measured, so `{key}: {bound:g}` cannot be checked: {why_not}."
                yield Reason(level="inconclusive", rule=rule, task=task, message=message)
            elif value < bound if key.startswith("min_") else value > bound:
                message = f"{start} is {value:.4g}, {'below' if value < bound else 'above'} `{key}: {bound:g}`."
                yield Reason(
                    level="block", rule=rule, task=task, metric=key, message=message, amount=abs(value - bound)
                )


def _of_agreement(
    agreement: list[Agreement], divergence: list[Divergence], tasks: list[str]
) -> dict[str, list[_Figure]]:
    overall = [one for one in agreement if one.slice == OVERALL]
    whole = {one.task: one.rate for one in overall if one.field is None}
    fields = [_Figure(f"agreement on {one.field}", one.rate, "", one.task) for one in overall if one.field]
    kl = {one.task: one.kl_mean for one in divergence}
    top = {one.task: one.top_token_agreement for one in divergence}
    return {
        "min_agreement": [_Figure("the share of identical outputs", whole.get(t), _GREEDY, t) for t in tasks],
        "min_field_agreement": fields or [_Figure("agreement by field", None, _FIELDS)],
        "min_top_token_agreement": [_Figure("top-token agreement", top.get(t), _LOGITS, t) for t in tasks],
        "max_kl": [_Figure("mean KL divergence", kl.get(t), _LOGITS, t) for t in tasks],
    }


def _of_resources(resources: Resources) -> dict[str, list[_Figure]]:
    def figure(name: str, field: str, part: str | None = None, unit: float = 1) -> list[_Figure]:
        value = getattr(resources, field)
        value = getattr(value, part) if value and part else value
        why_not = resources.unmeasured.get(field, "too few requests finished in the sustained run")
        return [_Figure(name, None if value is None else value / unit, why_not)]

    return {
        "max_load_seconds": figure("the time to load", "load_seconds"),
        "max_first_token_seconds": figure("the time to a cold first token (p95)", "first_token_cold", "p95"),
        "max_warm_first_token_seconds": figure("the time to a warm first token (p95)", "first_token_warm", "p95"),
        "min_prompt_tokens_per_second": figure("prompt speed", "prompt_tokens_per_second"),
        "min_decode_tokens_per_second": figure("decode speed", "decode_tokens_per_second"),
        "max_memory_mb": figure("peak memory", "peak_memory_bytes", unit=_MEGABYTE),
        "max_gpu_memory_mb": figure("GPU memory", "peak_gpu_memory_bytes", unit=_MEGABYTE),
        "max_file_mb": figure("the file's size", "file_bytes", unit=_MEGABYTE),
        "max_bits_per_weight": figure("the number of bits per weight", "bits_per_weight"),
        "min_sustained_ratio": figure("the ratio of final to initial speed in the sustained run", "sustained", "ratio"),
    }
