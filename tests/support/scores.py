"""Runs with chosen scores."""

from slmgate.checks.registry import all_checks
from slmgate.config.policy import Policy
from slmgate.config.spec import Config
from slmgate.gating.comparison import Comparison
from slmgate.gating.decide import Checklist
from slmgate.gating.evidence import Evidence
from slmgate.gating.scope import Release, scope_seen
from slmgate.records import Example, Outcome, Run


def flips(n, worse=0, better=0, slices=(), *, both=1):
    """Rows of (baseline, candidate, slices). The examples that do not change score `both`."""
    return [(1, 0, slices)] * worse + [(0, 1, slices)] * better + [(both, both, slices)] * (n - worse - better)


def runs_of(rows, examples=None):
    """A score is a number, a dict of metrics, or None for a request that failed."""
    examples = examples or [Example(f"e{place}", slices=tuple(row[2])) for place, row in enumerate(rows)]

    def outcome(example, score):
        if score is None:
            return Outcome(example, error="timed out")
        return Outcome(example, scores=score if isinstance(score, dict) else {"score": float(score)})

    return [
        Run(
            id=name,
            model=name,
            task="t",
            outcomes=[outcome(e, row[side]) for e, row in zip(examples, rows, strict=True)],
        )
        for side, name in enumerate(["old", "new"])
    ]


def decide(comparisons, facts=()):
    release = Release(Config(gate=comparisons[0].policy), list(map(scope_seen, comparisons)))
    return Checklist(all_checks(), release).decide(Evidence(comparisons, [*facts]))


def decided(rows, examples=None, *, role="task", cluster=None, uncalibrated=None, findings=(), **policy):
    return decide([Comparison(*runs_of(rows, examples), Policy(**policy), role, cluster, uncalibrated or {})], findings)


def rules(decision, *levels):
    """The rules that fired, notes aside unless they are asked for."""
    return {r.rule for r in decision.reasons if r.level in (levels or ("block", "inconclusive", "warn"))}


def row_of(decision, slice="overall", metric="score"):
    return next(row for row in decision.rows if (row.slice, row.metric) == (slice, metric))


def score_files(jsonl, rows):
    """Writes old.jsonl and new.jsonl."""
    return [
        jsonl(name, [{"id": f"e{i}", "score": row[side], "slices": list(row[2])} for i, row in enumerate(rows)]).name
        for side, name in enumerate(["old.jsonl", "new.jsonl"])
    ]
