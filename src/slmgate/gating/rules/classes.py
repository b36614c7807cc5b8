"""The rule for a class whose recall collapses, which the mean score can hide."""

from collections import defaultdict
from collections.abc import Iterator
from math import log
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from slmgate.gating.pairs import Pair
from slmgate.gating.rules.registry import pair_rule, task_reason
from slmgate.gating.wording import some
from slmgate.records import OVERALL, RECALL, SCORE
from slmgate.results.decision import Level, Reason
from slmgate.scorers.confusion import recurring_labels
from slmgate.stats.paired import signs
from slmgate.stats.significance import log_enrichment_p, sign_test

RULE = "class-collapse"
FALSE_FIND_RATE = 0.01
BLOCKING_P = 0.05
_FEWEST_LOST = 4
_MOST_TOLD = 5


class _Member(NamedTuple):
    """An example has `gold` items of a class, of which each side got some right."""

    place: int
    gold: float
    baseline: float
    candidate: float


class _Classes(NamedTuple):
    """`stem` starts the name of each class's metric, and `field` is where the gold holds the label."""

    stem: str
    members: dict[str, list[_Member]]
    field: str = ""


@pair_rule("task")
def _class_collapses(pair: Pair) -> Iterator[Reason]:
    """Names each class that lost half of its right answers or more, and more than its share of all losses.

    It blocks if the policy gates on that class's metric.
    """
    found = [reason for classes in _classes(pair) for reason in _collapses(pair, classes)]
    warnings = [reason for reason in found if reason.level == "warn"]
    yield from (reason for reason in found if reason.level == "block")
    yield from warnings[:_MOST_TOLD]
    if rest := [str(reason.metric) for reason in warnings[_MOST_TOLD:]]:
        yield task_reason(pair, "warn", RULE, f"more classes lost half of their recall or more: {some(rest)}.")


def _collapses(pair: Pair, classes: _Classes) -> Iterator[Reason]:
    tables = {name: np.array(members) for name, members in classes.members.items()}
    right = {name: round(table[:, 2].sum()) for name, table in tables.items()}
    lost = {name: round((table[:, 2] - table[:, 3]).clip(min=0).sum()) for name, table in tables.items()}
    all_right, all_lost = sum(right.values()), sum(lost.values())
    for name in sorted(tables, key=lambda name: (-lost[name], name)):
        places, golds, before, after = tables[name].T
        if 2 * after.sum() > before.sum():
            continue
        worse, better = signs(after - before, pair.clusters_at(places.astype(np.intp)))
        chance = log_enrichment_p(lost[name], right[name], all_lost, all_right) + log(len(tables))
        if worse - better < _FEWEST_LOST or chance > log(FALSE_FIND_RATE):
            continue
        metric = f"{classes.stem}.{name}"
        shown = sign_test(worse, better) < BLOCKING_P and SCORE not in pair.uncalibrated
        level: Level = "block" if pair.policy.gates(metric) and shown else "warn"
        message = (
            f"the recall of {classes.field}{name} fell from {before.sum():,g} of {golds.sum():,g} "
            f"to {after.sum():,g} of {golds.sum():,g}.{_one_answer(pair)}"
        )
        if not classes.field and not pair.policy.gates(metric):
            message += f" To block on this, add {metric} to `gate.metrics`."
        yield replace(
            task_reason(pair, level, RULE, message, metric), amount=float((before - after).sum() / golds.sum())
        )


def _one_answer(pair: Pair) -> str:
    said = {str(new.extracted) for _, new in pair.outcomes if new.scores}
    return " The candidate gives the same answer to every example." if len(said) == 1 and said != {"None"} else ""


def _classes(pair: Pair) -> Iterator[_Classes]:
    """The classes that the scorers count, or else the recurring labels of the gold, or of its fields."""
    counted = {
        one.source: one.name.rpartition(".")[0] for one in pair.corpus.definitions if one.by_class and one.source
    }
    for source, stem in counted.items():
        members = defaultdict(list)
        for place in pair.slices[OVERALL].tolist():
            old, new = (outcome.counts.get(source, {}) for outcome in pair.outcomes[place])
            for key, gold in new.items() if old else ():
                if key.startswith("gold."):
                    hits = f"hits.{key[5:]}"
                    members[key[5:]].append(_Member(place, gold, old.get(hits, 0), new.get(hits, 0)))
        yield _Classes(stem, members)
    golds = [new.example.expected for _, new in pair.outcomes]
    if not counted and (labels := recurring_labels(golds, in_a_sample=True)):
        yield _Classes(RECALL, _by_label(pair, SCORE, labels))
    for field in (name.removeprefix("field.") for name in pair.columns if name.startswith("field.")):
        values = [gold.get(field) if isinstance(gold, dict) else None for gold in golds]
        if labels := recurring_labels(["" if value is None else value for value in values], in_a_sample=True):
            yield _Classes(f"field.{field}", _by_label(pair, f"field.{field}", labels), f"the {field} ")


def _by_label(pair: Pair, metric: str, labels: list[str]) -> dict[str, list[_Member]]:
    column, members = pair.columns[metric], defaultdict(list)
    scored = np.intersect1d(np.flatnonzero(~np.isnan(column.gains())), pair.slices[OVERALL])
    for place in scored.tolist() if column.sign > 0 else ():
        if labels[place]:
            members[labels[place]].append(_Member(place, 1, column.baseline[place], column.candidate[place]))
    return members
