"""Two answers as a person sees them, and the label that a mark or a gold makes of them."""

from collections.abc import Iterable
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import replace

from slmgate.checks.shadow.grading import Grader
from slmgate.checks.shadow.visit import LogVisit
from slmgate.checks.shadow.work import Work
from slmgate.data.chat import gold_of
from slmgate.data.columns import from_json
from slmgate.data.labels import Label
from slmgate.data.options import gold_letters, lettered_options, options_of, passage_of
from slmgate.records import Answer, Example, Message, as_text, digest
from slmgate.runs.prompts import prompted
from slmgate.scorers.judge.scorer import Judge, judged_text

MARKS = {"a": (True, False), "b": (False, True), "both": (True, True), "neither": (False, False), "skip": None}
NO_ANSWER = "(no answer)"


class Disagreement(Struct, frozen=True):
    """An input and its two `answers`, A and B. Nothing in it reveals which model gave which."""

    key: str
    example: Example
    answers: list[Answer | None]

    @classmethod
    def between(cls, work: Work, number: int, answers: Iterable[Answer | None]) -> Self:
        """Orders the `answers` to the input with this `number` of the `work` by their text alone."""
        key = work.traffic.keys[number]
        return cls(key, work.task.examples[number], sorted(answers, key=lambda answer: digest([key, answer])))

    @classmethod
    def at(cls, visit: LogVisit, number: int) -> Self:
        """What the models of a `visit` answered to the input with this `number`."""
        return cls.between(visit.work, number, (reply.answer for reply in visit.replies[number]))

    @property
    def id(self) -> str:
        return self.example.id

    @property
    def texts(self) -> dict[str, str]:
        return {name: judged_text(one) if one else NO_ANSWER for name, one in zip("AB", self.answers, strict=True)}

    @property
    def seal(self) -> str:
        """Ties a mark to its two answers. It starts with a letter, so that no spreadsheet takes it for a number."""
        return "p" + digest([self.key, self.answers])[:11]

    def shown(self, work: Work) -> tuple[str | list[Message], dict[str, Any]]:
        """The input, and all else that the models or the judge of this `work` saw with it, by its title."""
        example, spec = self.example, work.task.spec
        given = [f"{name}: {as_text(value)}" for name, value in example.extra.items() if name in work.traffic.used]
        before, after = passage_of(example), [lettered_options(example), *given]
        asked, context = example.input, dict[str, Any]()
        if isinstance(asked, str):
            asked = "\n\n".join(filter(None, [before, asked, *after]))
        else:
            context["Given with it"] = "\n\n".join(filter(None, [before, *after]))
        if (with_prompt := prompted(work.task)) and (sent := with_prompt(example).input) != asked:
            context |= {"As the task sends it": sent} if spec.prompt else {"System message": spec.system}
        context["Tools"] = example.extra.get("tools")
        judges = (scorer for scorer in work.grader.scorers if isinstance(scorer, Judge))
        context["Rubric"] = "\n\n".join(judge.rubric.text for judge in judges)
        return asked, {title: value for title, value in context.items() if value}

    def label(self, grader: Grader, right: str | None, expected: Any, by: str) -> Label:
        """The label that a mark or a gold gives. It raises ValueError, saying why, for one that cannot be used.

        Args:
            grader: The task's scorer, which must accept the gold.
            right: One of the `MARKS`, in any letter case.
            expected: The gold, as it was typed.
            by: Who gave it.
        """
        gold = None if expected is None else _gold(grader, self.example, expected)
        label = Label(id=self.id, key=self.key, expected=gold, by=by)
        if right is None:
            return label
        if (mark := right.strip().lower()) not in MARKS:
            raise ValueError(f"`right` is {right!r}. It must be A, B, both, neither or skip")
        if (marks := MARKS[mark]) is None:
            return label if gold is not None else replace(label, skipped=list(filter(None, self.answers)))
        if any(is_right and answer is None for answer, is_right in zip(self.answers, marks, strict=True)):
            raise ValueError(f"{NO_ANSWER} cannot be right")
        marked = [(answer, is_right) for answer, is_right in zip(self.answers, marks, strict=True) if answer]
        for answer, is_right in marked if gold is not None else ():
            score = grader.score(replace(self.example, expected=gold), answer)
            if score and score.value == float(not is_right):
                raise ValueError(f"`right` is {right!r}, but `expected` says otherwise. Clear one of them")
        return replace(label, right=[one for one, ok in marked if ok], wrong=[one for one, ok in marked if not ok])


def _gold(grader: Grader, example: Example, typed: Any) -> Any:
    gold = gold_of(typed, bool(example.extra.get("tools")))
    structured = from_json(gold)
    gold = structured if grader.accepts(replace(example, expected=structured)) else gold
    if options_of(example) and not grader.accepts(replace(example, expected=gold)):
        gold = gold_letters([replace(example, expected=gold)], "the label").get(example.id, gold)
    if fault := grader.fault(replace(example, expected=gold)):
        raise ValueError(f"the {grader.scorer.settings.type} scorer cannot grade with this `expected`: {fault}")
    return gold
