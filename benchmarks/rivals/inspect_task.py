from inspect_ai import Task, task
from inspect_ai.dataset import FieldSpec, json_dataset
from inspect_ai.scorer import match


@task
def echo():
    return Task(json_dataset("data.jsonl", FieldSpec(target="expected")), scorer=match("exact"))
