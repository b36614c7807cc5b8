"""Several models on one task, each against the best."""

from collections.abc import Iterator
from math import isfinite

import numpy as np

from slmgate.config.policy import Policy
from slmgate.data.variants import originals
from slmgate.gating.rows import paired_row
from slmgate.records import OVERALL, SCORE, Run
from slmgate.results.decision import Rank
from slmgate.stats.intervals import wilson


def rank(runs: list[Run], policy: Policy) -> Iterator[Rank]:
    """One task's runs from best to worst. Equal scores share a rank, and a run with no score comes last."""
    scores = [np.array([o.scores[SCORE] for o in originals(run.outcomes) if SCORE in o.scores]) for run in runs]
    merits = [policy.sign(SCORE) * float(own.mean()) if len(own) else -np.inf for own in scores]
    best, *rest = sorted(range(len(runs)), key=lambda place: -merits[place])
    for place in (best, *rest):
        run, own, scored = runs[place], scores[place], isfinite(merits[place])
        lo, hi = wilson(float(own.sum()), len(own)) if scored else (None, None)
        yield Rank(
            task=run.task,
            rank=1 + sum(merit > merits[place] for merit in merits),
            model=run.model,
            run=run.id,
            score=float(own.mean()) if scored else None,
            lo=lo,
            hi=hi,
            against_best=None if place == best else paired_row(runs[best], run, SCORE, OVERALL, policy),
        )
