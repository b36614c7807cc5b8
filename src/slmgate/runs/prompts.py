"""From a task's examples to requests."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from slmgate.config.loading import overridden
from slmgate.data.loading import load_dataset
from slmgate.data.selection import check_fewshot
from slmgate.errors import ConfigError, DataError
from slmgate.files.text import read_text
from slmgate.records import Example, Message, Prompting, Request
from slmgate.runs.tasks import Task
from slmgate.settings import Place

Wording = Callable[[str, Example], str]


def build_prompting(task: Task, changes: dict[str, Any], changed_at: Place) -> Prompting:
    """The task's prompting with a model's own changes, which a smoke task does not take."""
    spec = task.spec if task.spec.smoke or not changes else overridden(task.spec, changes, changed_at)
    if spec.constrain and (task.schema is None or spec.grammar):
        raise ConfigError(f"{task.place / 'constrain'}: it needs a `schema`, and goes with no `grammar`.")
    if spec.repeats > 1 and spec.decoding.temperature == 0 and not changes:
        raise ConfigError(f"{task.place / 'repeats'}: greedy outputs do not vary. Set `decoding.temperature`.")
    return Prompting(
        system=spec.system,
        prompt=spec.prompt,
        fewshot=_shots(task, spec.fewshot, _wording(spec.prompt, task.place)) if spec.fewshot else [],
        decoding=spec.decoding,
        schema=task.schema if spec.constrain else None,
        grammar=read_text(task.place.path(spec.grammar)) if spec.grammar else None,
        repeats=spec.repeats,
    )


def build_requests(prompting: Prompting, task: Task, examples: Sequence[Example]) -> list[Request]:
    """`prompting.repeats` requests for each example, side by side."""
    word = _wording(prompting.prompt, task.place)
    instruction = [{"role": "system", "content": prompting.system}] if prompting.system is not None else None
    requests = []
    for example in examples:
        own_instruction, turns = _turns(example, word)
        messages = [*(instruction or own_instruction), *prompting.fewshot, *turns]
        tools = example.extra.get("tools") or None
        requests += [
            Request(messages, prompting.decoding, tools, prompting.schema, prompting.grammar, n, task.name, example.id)
            for n in range(prompting.repeats)
        ]
    return requests


def _turns(example: Example, word: Wording) -> tuple[list[Message], list[Message]]:
    """An example's own system message, and its turns with the last one worded by the task's prompt."""
    if isinstance(example.input, str):
        return [], [{"role": "user", "content": word(example.input, example)}]
    start = int(bool(example.input) and example.input[0].get("role") == "system")
    turns = example.input[start:]
    if turns and turns[-1].get("role") == "user" and isinstance(text := turns[-1].get("content"), str):
        turns[-1] = {**turns[-1], "content": word(text, example)}
    return example.input[:start], turns


def _shots(task: Task, reference: str, word: Wording) -> list[Message]:
    shots = load_dataset(reference, task.place.folder)
    check_fewshot(shots, task.dataset)
    messages: list[Message] = []
    for shot in shots.examples:
        if shot.expected is None:
            raise DataError(f"{reference}: the few-shot example {shot.id!r} has no `expected` answer to show.")
        answer = shot.expected if isinstance(shot.expected, str) else json.dumps(shot.expected, ensure_ascii=False)
        messages += [*_turns(shot, word)[1], {"role": "assistant", "content": answer}]
    return messages


def _wording(prompt: str | None, task_place: Place) -> Wording:
    if prompt is None:
        return lambda text, _: text
    import jinja2.meta
    import jinja2.sandbox

    place = task_place / "prompt"
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined)
    try:
        if not jinja2.meta.find_undeclared_variables(environment.parse(prompt)):
            raise ConfigError(f"{place}: every example would get the same text. Write {{{{ input }}}} where it goes.")
        template = environment.from_string(prompt)
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(f"{place}: not a valid template: {error.message}") from None

    def word(text: str, example: Example) -> str:
        try:
            return template.render(example.extra, input=text)
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise ConfigError(f"{place}: it fails on example {example.id!r}: {error}") from None

    return word
