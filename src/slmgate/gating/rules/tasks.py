"""The rules that look at a whole task."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from slmgate.backends.base import traits_of
from slmgate.data.selection import spelt_alike
from slmgate.gating.pairs import Pair
from slmgate.gating.rules.registry import pair_rule, task_reason
from slmgate.gating.wording import count, points, some
from slmgate.records import OVERALL, SCORE, Outcome, Run
from slmgate.results.decision import Reason
from slmgate.stats.paired import DECIMALS
from slmgate.stats.significance import Floats

NO_SIGNAL_SCORE = 0.02
NO_SIGNAL_EMPTY = 0.9
MOSTLY = 0.5


def is_cut_off(outcome: Outcome) -> bool:
    return bool(outcome.generations) and any(g.finish_reason == "length" for g in outcome.generations)


def _sides(pair: Pair) -> list[tuple[str, Run]]:
    return [("baseline", pair.baseline), ("candidate", pair.candidate)]


@pair_rule("task", "smoke", "canary", "probe")
def _missing_scores(pair: Pair) -> Iterator[Reason]:
    if not pair.outcomes:
        yield task_reason(pair, "inconclusive", "missing-scores", "there are no examples.", SCORE)
    for side, (name, _) in enumerate(_sides(pair)):
        reported = np.zeros(len(pair.outcomes), bool)
        for metric in filter(pair.is_gated, pair.columns):
            column = pair.columns[metric]
            lacking = np.isnan((column.baseline, column.candidate)[side]) & column.applies & ~reported
            reported |= lacking
            if outcomes := [pair.outcomes[place][side] for place in np.flatnonzero(lacking)]:
                message = f"the {name} has no {metric} for {len(outcomes):,} of {count(len(reported), 'example')}: "
                ids = tuple(outcome.example.id for outcome in outcomes)
                message += some(ids) + _commonest_error(outcomes)
                yield replace(task_reason(pair, "inconclusive", "missing-scores", message, metric), examples=ids)


def _commonest_error(outcomes: list[Outcome]) -> str:
    errors = Counter(outcome.error for outcome in outcomes if outcome.error)
    if not errors:
        return "."
    return f". {'Cause' if len(errors) == 1 else 'Commonest cause'}: {errors.most_common(1)[0][0][:300].rstrip('.')}."


@pair_rule("task")
def _floors(pair: Pair) -> Iterator[Reason]:
    for metric, floor in pair.floors.items():
        if metric not in pair.columns:
            continue  # A corpus metric has a rule of its own.
        column = pair.columns[metric].at(pair.slices[OVERALL])
        baseline, candidate = (_best_mean(values, column.sign) for values in (column.baseline, column.candidate))
        if column.sign * (candidate - floor) >= 0 or metric in pair.uncalibrated:
            continue
        bound = f"below its floor of {floor:.2%}" if column.sign > 0 else f"above its ceiling of {floor:.2%}"
        hedge = "at best " if np.isnan(column.candidate).any() else ""
        too = "fails too, at" if column.sign * (baseline - floor) < 0 else "has"
        message = f"{metric} is {hedge}{candidate:.2%}, {bound}."
        if not np.isnan(column.baseline).all():
            message += f" The baseline {too} {np.nanmean(column.baseline):.2%}."
        yield replace(task_reason(pair, "block", "floor", message, metric), amount=abs(candidate - floor))


def _best_mean(values: Floats, sign: int) -> float:
    return round(float(np.nan_to_num(values, nan=float(sign > 0)).mean()), DECIMALS)


@pair_rule("task")
def _no_signal(pair: Pair) -> Iterator[Reason]:
    column = pair.columns[SCORE]
    sides = (column.baseline, column.candidate)
    if column.sign > 0 and pair.outcomes and all(_best_mean(values, 1) < NO_SIGNAL_SCORE for values in sides):
        message = f"both sides score under {NO_SIGNAL_SCORE:.0%}. Check the prompt, the scorer and the token limit."
        yield task_reason(pair, "inconclusive", "no-signal", message, SCORE)
    for name, run in _sides(pair):
        if run.manifest and (traits_of(run.manifest.model.backend).served or run.manifest.model.pinned != "verified"):
            replies = [g for o in run.outcomes for g in o.generations if g.finish_reason in ("stop", "length")]
            empty = sum(not (reply.text.strip() or reply.tool_calls) for reply in replies)
            if empty > NO_SIGNAL_EMPTY * len(replies):
                message = f"{empty:,} of the {name}'s {len(replies):,} replies are empty. Check the server."
                yield task_reason(pair, "inconclusive", "no-signal", message)


@pair_rule("task")
def _uncalibrated(pair: Pair) -> Iterator[Reason]:
    for metric, why in pair.uncalibrated.items():
        if pair.is_gated(metric):
            message = f"{metric} comes from a judge that may not gate: {why.rstrip('.')}."
            yield task_reason(pair, "inconclusive", "uncalibrated-judge", message, metric)


@pair_rule("task")
def _sampling(pair: Pair) -> Iterator[Reason]:
    heat = {name: run.manifest.prompting.decoding.temperature for name, run in _sides(pair) if run.manifest}
    sampled = [name for name, temperature in heat.items() if temperature > 0]
    if len(heat) == 2 and len(sampled) == 1:
        message = f"the {sampled[0]} samples at temperature {heat[sampled[0]]:g} and the other side is greedy, "
        yield task_reason(pair, "warn", "sampling", message + "so sampling may explain part of the difference.")


@pair_rule("task")
def _choosing(pair: Pair) -> Iterator[Reason]:
    chooses = {name: bool(run.manifest.prompting.choose) for name, run in _sides(pair) if run.manifest}
    if len(set(chooses.values())) == 2:
        message = (
            f"the {next(filter(chooses.get, chooses))} chooses its answers by likelihood, and the other side generates "
            "them. A chosen answer is never malformed, so this comparison holds only if your product chooses too."
        )
        yield task_reason(pair, "warn", "choosing", message)


@pair_rule("task")
def _token_limit(pair: Pair) -> Iterator[Reason]:
    cut = np.array([[is_cut_off(old), is_cut_off(new)] for old, new in pair.outcomes], bool)
    if not cut.any():
        return
    old, new = cut.sum(axis=0)
    message = f"the token limit cut {old:,} of the baseline's outputs and {new:,} of the candidate's."
    gains = np.nan_to_num(pair.columns[SCORE].gains())
    loser_was_cut = np.where(gains < 0, cut[:, 1], cut[:, 0])
    share, delta = float(gains[loser_was_cut].sum()) / len(gains), float(gains.mean())
    max_drop = pair.policy.bounds(OVERALL)[0]
    if abs(share) > max_drop or (abs(delta) > max_drop and share / delta >= 0.5):
        message += f" They may explain {points(share)} of the difference: raise max_tokens to find out."
        yield task_reason(pair, "warn", "token-limit", message)
    else:
        yield task_reason(pair, "note", "token-limit", message)


@pair_rule("task")
def _left_out(pair: Pair) -> Iterator[Reason]:
    if names := [metric for metric in pair.metrics if metric not in pair.columns and metric not in pair.corpus_values]:
        message = f"not compared, because one side or the scale (`gate.ranges`) is missing: {some(names)}."
        yield task_reason(pair, "note", "left-out", message)


@pair_rule("task")
def _spellings(pair: Pair) -> Iterator[Reason]:
    """Examples under `lang:DE` would escape a guard on `lang:de`."""
    for names in spelt_alike(pair.slices):
        if any(map(pair.policy.is_critical, names)):
            message = f"a critical slice is spelt in several ways, which splits its examples: {some(names)}."
            yield task_reason(pair, "warn", "slice-spelling", message)


@pair_rule("task")
def _overflow(pair: Pair) -> Iterator[Reason]:
    """An overflow scores 0. On the baseline's side that would pass for a loss which the candidate cannot make."""
    for name, run in _sides(pair):
        overflowed = sum(any(g.finish_reason == "context_overflow" for g in o.generations) for o in run.outcomes)
        share = overflowed / max(len(run.outcomes), 1)
        message = (
            f"{overflowed:,} of the {name}'s {count(len(run.outcomes), 'prompt')} did not fit its context, so they "
            "were not evaluated. Raise its `context`, or shorten the prompts."
        )
        if share > MOSTLY:
            yield task_reason(pair, "inconclusive", "overflow", message)
        elif name == "baseline" and share > pair.policy.bounds(OVERALL)[0]:
            yield task_reason(pair, "inconclusive" if pair.policy.strict else "warn", "overflow", message)


@pair_rule("task")
def _copies(pair: Pair) -> Iterator[Reason]:
    if pair.copies is not None:
        copies = pair.copies[pair.slices[OVERALL]]
        distinct = count(len(np.unique(copies)), "distinct question")
        message = f"the {len(copies):,} examples are {distinct}. The copies of a question count as one cluster."
        yield task_reason(pair, "note", "copies", message)
