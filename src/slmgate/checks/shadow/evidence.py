"""A shadow's tally, as the evidence from which a decision is made."""

from collections.abc import Iterator

import msgspec
import numpy as np

from slmgate.checks.shadow import agreement
from slmgate.checks.shadow.findings import findings
from slmgate.checks.shadow.tally import Tally
from slmgate.checks.shadow.visit import LogVisit
from slmgate.gating.comparison import Comparison
from slmgate.gating.evidence import Evidence
from slmgate.records import SCORE, Manifest, Outcome, Run, Selection, digest
from slmgate.results.decision import Change, SideAnswer
from slmgate.results.shadow import Setup, Shadow
from slmgate.runs.running import now
from slmgate.scorers.judge.scorer import judged_text


def runs_of(visit: LogVisit) -> tuple[Run, Run]:
    """Both sides' outputs. They hold no `score`, since labels of disagreements do not give either side's accuracy."""
    work, numbers = visit.work, sorted(visit.replies)
    examples = [work.task.examples[number] for number in numbers]
    scorers = msgspec.json.decode(msgspec.json.encode([work.grader.scorer.manifest()]))

    def run(side: int) -> Run:
        model, replies = (work.baseline, work.candidate)[side], [visit.replies[number][side] for number in numbers]
        manifest = Manifest(
            model=model.identity,
            prompting=work.promptings[model],
            dataset_sha256=work.task.dataset.sha256,
            selection=Selection("all", None, len(examples), digest([example.id for example in examples])),
            scorers=scorers,
            dropped=tuple(sorted({key for reply in replies for key in reply.generation.dropped})),
        )
        outcomes = [
            Outcome(example, [r.generation], {} if r.generation.failed else r.validity, error=r.generation.error)
            for example, r in zip(examples, replies, strict=True)
        ]
        generated = min(model.generated, len(outcomes))
        return Run(
            id=manifest.run_id,
            model=model.name,
            task=work.task.name,
            outcomes=outcomes,
            manifest=manifest,
            dataset=work.task.dataset.versioned_name,
            time=now(),
            generated=generated,
            reused=len(outcomes) - generated,
        )

    return run(0), run(1)


def evidence_of(tally: Tally, runs: tuple[Run, Run], summary: Shadow) -> Evidence:
    """A shadow's `tally` as a comparison of its `runs`, with its `summary`."""
    comparison = Comparison(*runs, tally.policy, whole=True, watch=tally, labelled=False)
    changes = sorted(_changes(tally.visit), key=lambda change: not change.worse)
    return Evidence([comparison], [*tally.work.notes, *findings(tally), *changes, summary])


def traffic_needed(tally: Tally) -> int | None:
    """About how many more rows of traffic a verdict takes, at this `tally`."""
    needs = [tally.need(test)[1] for test in tally.unsettled if test.purpose == "critical" or test.complete]
    return max(filter(None, needs), default=None)


def summarize(tally: Tally, setup: Setup, labels_file: str, sheet: str | None) -> Shadow:
    visit, work = tally.visit, tally.work
    return Shadow(
        inputs=len(visit.replies),
        differ=int(visit.differs.sum()),
        labelled=sum(gain.labelled for gain in visit.gains.values()),
        next=[work.task.examples[number].id for number in tally.next],
        state=tally.state,
        rows=work.traffic.size,
        visited=len(np.unique(np.concatenate([tally.visited(order) for order in work.traffic.slices.values()]))),
        skipped=sum(gain.skipped for gain in visit.gains.values()),
        judged=int(np.sum(~np.isnan(visit.predicted))),
        labels_left=tally.labels_left,
        traffic_needed=traffic_needed(tally),
        slices=agreement.by_slice(tally),
        fields=agreement.by_field(tally),
        transitions=agreement.transitions(tally),
        group=agreement.untagged_group(tally),
        floors=tally.floor_rates,
        labels_file=labels_file,
        sheet=sheet,
        setup=setup,
    )


def _changes(visit: LogVisit) -> Iterator[Change]:
    """The disagreements that a person's label has made a win or a loss."""
    for number, gain in visit.gains.items():
        if gain.scores and (moved := gain.ranges[0][0]):
            example = visit.work.task.examples[number]
            old, new = (
                SideAnswer(
                    output=judged_text(reply.answer) if reply.answer else reply.generation.text,
                    score=score,
                    finish_reason=reply.generation.finish_reason,
                )
                for reply, score in zip(visit.replies[number], gain.scores, strict=True)
            )
            yield Change(
                task=visit.work.task.name,
                id=example.id,
                baseline=old,
                candidate=new,
                worse=moved < 0,
                input=example.input,
                expected=gain.expected,
                slices=example.slices,
                metrics={SCORE: moved},
            )
