"""A calibrated judge that labels disagreements, for a person to audit."""

from collections.abc import Sequence

from slmgate.checks.shadow.visit import LogVisit
from slmgate.checks.shadow.work import Work
from slmgate.data.labels import Label
from slmgate.errors import UsageError
from slmgate.gating.pairwise import ask_both_orders, settled
from slmgate.runs.workspace import Workspace
from slmgate.scorers.base import Answer, Unscored
from slmgate.scorers.judge import archive
from slmgate.scorers.judge.agreement import refusal
from slmgate.scorers.judge.scorer import FIRST, PASS, SECOND, Judge, judged_text


class JudgeLabeller:
    """The task's judge. It is refused unless this exact judge has a calibration that a gate would accept."""

    def __init__(self, project: Workspace, work: Work) -> None:
        judge = next((scorer for scorer in work.grader.scorers if isinstance(scorer, Judge)), None)
        if judge is None:
            raise UsageError(f"--judge: the task {work.task.name} has no scorer of the type `judge`.")
        self._judge, self.model = judge, project.model_here(judge.settings.model)
        pinned = archive.pin(judge, self.model.identity)
        calibration = archive.find(project.config.root, pinned)
        command = f"slmgate judge calibrate LABELS --judge {judge.settings.name or work.task.name}"
        if calibration is None:
            raise UsageError(f"--judge: this exact judge has no calibration. Run `{command}` first.")
        if why := refusal(calibration, judge.settings):
            raise UsageError(f"--judge: the judge may not label, because {why}.")
        self.calibration, self.key = calibration, archive.key_of(pinned)

    def label(self, visit: LogVisit, numbers: Sequence[int]) -> list[Label]:
        """The judge's labels. An input that lacks an answer, or gets no readable verdict, is left to a person."""
        work = visit.work
        answers = {number: [r.answer for r in visit.replies[number] if r.answer] for number in numbers}
        answers = {number: both for number, both in answers.items() if len(both) == 2}
        if not answers:
            return []
        visit.residence.use(self.model)
        marks = self._compare(work, answers) if self._judge.pairwise else self._grade(work, answers)
        return [
            Label(
                id=work.task.examples[number].id,
                key=work.traffic.keys[number],
                right=[answer for answer, right in zip(both, marked, strict=True) if right],
                wrong=[answer for answer, right in zip(both, marked, strict=True) if not right],
                by=self.model.name,
                model=self.key,
            )
            for (number, both), marked in zip(answers.items(), marks, strict=True)
            if marked
        ]

    def _compare(self, work: Work, answers: dict[int, list[Answer]]) -> list[tuple[bool, bool] | None]:
        contests = [(work.task.examples[n], judged_text(old), judged_text(new)) for n, (old, new) in answers.items()]
        orders = ask_both_orders(self._judge, self.model, contests, work.task.name, work.policy.seed)
        verdicts = (settled(*both) for both in orders)
        return [None if isinstance(one, Unscored) else (one != SECOND, one != FIRST) for one in verdicts]

    def _grade(self, work: Work, answers: dict[int, list[Answer]]) -> list[tuple[bool, bool] | None]:
        requests = [
            self._judge.request(work.task.examples[number], [judged_text(answer)], work.task.name)
            for number, both in answers.items()
            for answer in both
        ]
        verdicts = [self._judge.verdict(reply) for reply in self.model.generate(requests, quiet=True)]
        return [
            None if isinstance(old, Unscored) or isinstance(new, Unscored) else (old == PASS, new == PASS)
            for old, new in zip(verdicts[::2], verdicts[1::2], strict=True)
        ]
