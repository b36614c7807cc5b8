"""Judges two answers in both orders."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from slmgate.data.selection import draw
from slmgate.records import SCORE, Example, Outcome, Run, Score
from slmgate.runs.model import Model
from slmgate.scorers.base import Unscored
from slmgate.scorers.judge.scorer import FIRST, SECOND, TIE, Judge, Verdict, judged_text
from slmgate.scorers.text import answer_of

Contest = tuple[Example, str, str]

SWAPPED = {FIRST: SECOND, SECOND: FIRST, TIE: TIE}

_POINTS_OF_FIRST = {FIRST: 1.0, TIE: 0.5, SECOND: 0.0}


class Flips(NamedTuple):
    """Of the `contests` that a judge was shown, it changed its verdict with the order on `flipped`."""

    flipped: int
    contests: int


def ask_both_orders(
    judge: Judge, model: Model, contests: Sequence[Contest], task: str = "", seed: int = 0
) -> list[tuple[Verdict, Verdict]]:
    """Each contest's verdict as given and as swapped. In both, `A` means the contest's first answer."""
    asks = [(index, swap) for index in range(len(contests)) for swap in (False, True)]
    asks.sort(key=lambda ask: draw(str(seed), contests[ask[0]][0].id, str(ask[1])))
    requests = [judge.request(contests[i][0], contests[i][1:][:: -1 if swap else 1], task) for i, swap in asks]
    verdicts = dict(zip(asks, map(judge.verdict, model.generate(requests)), strict=True))
    return [(verdicts[index, False], _mapped_back(verdicts[index, True])) for index in range(len(contests))]


def settled(given: Verdict, swapped: Verdict) -> Verdict:
    for verdict in (given, swapped):
        if isinstance(verdict, Unscored):
            return verdict
    return given if given == swapped else TIE


def judge_runs(
    judge: Judge, model: Model, metrics: Sequence[str], baseline: Run, candidate: Run, seed: int
) -> tuple[Run, Run, Flips]:
    """Both runs, with the metrics filled in for each example that both answered."""
    rivals = {outcome.example.id: outcome for outcome in baseline.outcomes if outcome.error is None}
    verdicts: dict[str, list[Verdict]] = {}
    contests: list[Contest] = []
    for outcome in candidate.outcomes:
        if outcome.error is None and (rival := rivals.get(outcome.example.id)):
            verdicts[outcome.example.id] = []
            for generations in zip(rival.generations, outcome.generations, strict=False):
                first, second = (None if isinstance(a, Score) else judged_text(a) for a in map(answer_of, generations))
                if first and second and first != second:
                    contests.append((outcome.example, first, second))
                else:
                    verdicts[outcome.example.id].append(
                        TIE if bool(first) == bool(second) else FIRST if first else SECOND
                    )
    orders = ask_both_orders(judge, model, contests, candidate.task, seed)
    for (example, *_), both in zip(contests, orders, strict=True):
        verdicts[example.id].append(settled(*both))

    def scored(run: Run, side: str) -> Run:
        return replace(run, outcomes=[_scored(o, verdicts.get(o.example.id), side, metrics) for o in run.outcomes])

    flips = Flips(sum({given, swapped} == {FIRST, SECOND} for given, swapped in orders), len(orders))
    return scored(baseline, FIRST), scored(candidate, SECOND), flips


def _mapped_back(verdict: Verdict) -> Verdict:
    return verdict if isinstance(verdict, Unscored) else SWAPPED[verdict]


def _scored(outcome: Outcome, verdicts: list[Verdict] | None, side: str, metrics: Sequence[str]) -> Outcome:
    if not verdicts:
        return outcome
    points = []
    for verdict in verdicts:
        if isinstance(verdict, Unscored):
            return Outcome(outcome.example, outcome.generations, error=verdict.error)
        points.append(_POINTS_OF_FIRST[verdict if side == FIRST else SWAPPED[verdict]])
    outcome = replace(outcome, scores=outcome.scores | dict.fromkeys(metrics, fmean(points)))
    if fmean(points) >= 0.5 or SCORE not in metrics:
        return outcome
    lost = answer_of(outcome.generations[0])
    if isinstance(lost, Score):
        return replace(outcome, reason=lost.reason, failure=lost.failure)
    return replace(outcome, reason="the other answer was judged better", failure="judged worse")
