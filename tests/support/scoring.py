"""Scores answers through the same path as a run."""

from slmgate.config.policy import Policy
from slmgate.config.spec import TaskSpec
from slmgate.records import Dataset, Example, Generation
from slmgate.runs.scoring import Scoring
from slmgate.runs.tasks import Task
from slmgate.settings import Place


def tool(name, required=(), **properties):
    typed = {key: {"type": kind} if isinstance(kind, str) else kind for key, kind in properties.items()}
    parameters = {"type": "object", "properties": typed, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def example(expected=None, input="?", **extra):
    return Example("e-1", input, expected, extra=extra)


def scoring(scorers, examples, *, schema=None, **task_keys):
    spec = TaskSpec(data="set", scorers=tuple(scorers), **task_keys)
    dataset = Dataset("set", None, "", examples)
    task = Task("task", spec, Place() / "tasks" / "task", dataset, examples, "dev", None, schema, Policy())
    return Scoring(task, model=None)


def outcome(scorer, case, output, **task_keys):
    """`case` is an example or its `expected`; `output` is a generation or its text."""
    case = case if isinstance(case, Example) else example(case)
    generation = output if isinstance(output, Generation) else Generation(output)
    return scoring([scorer], [case], **task_keys).outcomes([case], [[generation]])[0]


def score(scorer, case, output, **task_keys):
    scored = outcome(scorer, case, output, **task_keys)
    assert scored.error is None
    return scored.scores["score"]
