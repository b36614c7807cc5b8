"""A shadow's standing, as the evidence from which a decision is made."""

from collections.abc import Iterator

import msgspec
import numpy as np

from slmgate.gating.changes import differences
from slmgate.gating.decide import side_of
from slmgate.gating.evidence import Evidence
from slmgate.gating.pairs import Pair
from slmgate.judges.scorer import judged_text
from slmgate.records import SCORE, Manifest, Outcome, Run, Selection, digest
from slmgate.results.decision import Answer, Change, Reason
from slmgate.results.shadow import Setup, Shadow
from slmgate.runs.running import now
from slmgate.shadowing import agreement
from slmgate.shadowing.findings import findings
from slmgate.shadowing.standing import Standing
from slmgate.shadowing.visit import Visit


def runs_of(visit: Visit) -> tuple[Run, Run]:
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
            dataset=work.task.dataset.label,
            time=now(),
            generated=generated,
            reused=len(outcomes) - generated,
        )

    return run(0), run(1)


def evidence_of(standing: Standing, runs: tuple[Run, Run], summary: Shadow) -> Evidence:
    work = standing.work
    slices = (name for name in work.traffic.slices if not work.policy.is_critical(name))
    others = [test for name in slices if len((test := standing.test(SCORE, name)).inputs)]
    reasons = [*work.notes, *findings(standing, others)]
    if runs[0].id == runs[1].id:
        message = "The baseline and the candidate are the same, so nothing was compared."
        reasons.append(Reason(level="warn", rule="same-run", message=message))
    return Evidence(
        findings=reasons,
        rows=[standing.row(test) for test in (*standing.tests, *others)],
        changed=sorted(_changes(standing.visit), key=lambda change: not change.worse),
        sides=(side_of(runs[:1]), side_of(runs[1:])),
        differences=differences([Pair(*runs, work.policy)]),
        figures={"shadow": summary},
    )


def summarize(standing: Standing, setup: Setup, labels_file: str, sheet: str | None) -> Shadow:
    visit, work = standing.visit, standing.work
    needs = [rows for *_, rows in standing.needs()] if standing.state != "block" else []
    return Shadow(
        inputs=len(visit.replies),
        differ=int(visit.differs.sum()),
        labelled=sum(gain.labelled for gain in visit.gains.values()),
        next=[work.task.examples[number].id for number in standing.next],
        state=standing.state,
        rows=work.traffic.size,
        visited=len(np.unique(np.concatenate([standing.visited(test.slice) for test in standing.tests]))),
        skipped=sum(gain.skipped for gain in visit.gains.values()),
        judged=int(np.sum(~np.isnan(visit.predicted))),
        labels_left=standing.labels_left,
        traffic_needed=max(filter(None, needs), default=None),
        slices=agreement.by_slice(standing),
        fields=agreement.by_field(standing),
        transitions=agreement.transitions(standing),
        group=agreement.untagged_group(standing),
        floors=[rates for rates, _ in standing.floors],
        labels_file=labels_file,
        sheet=sheet,
        setup=setup,
    )


def _changes(visit: Visit) -> Iterator[Change]:
    """The disagreements that a person's label has made a win or a loss."""
    for number, gain in visit.gains.items():
        if gain.scores and (moved := gain.ranges[0][0]):
            example = visit.work.task.examples[number]
            old, new = (
                Answer(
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
