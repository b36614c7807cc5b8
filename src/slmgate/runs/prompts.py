"""From a task's examples to requests."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from string import ascii_uppercase
from typing import Any

from msgspec.structs import replace

from slmgate.config.loading import overridden
from slmgate.config.spec import PromptSpec, TaskSpec
from slmgate.data.chat import own_text, with_text
from slmgate.data.columns import RAW_INPUT
from slmgate.data.images import is_address
from slmgate.data.loading import load_dataset
from slmgate.data.options import options_of
from slmgate.data.presentation import PROMPT_VARIABLES, present
from slmgate.data.selection import check_fewshot
from slmgate.errors import ConfigError, DataError
from slmgate.files.images import images_in, parts_in
from slmgate.files.text import read_text
from slmgate.records import Choosing, Continuation, Dataset, Example, Message, Prompting, Request, as_text
from slmgate.runs.tasks import Task, read_data
from slmgate.scorers.loading import type_of
from slmgate.scorers.text import normalized, shown, spellings
from slmgate.settings import Place

Wording = Callable[[str, Example], str]


def build_prompting(task: Task, changes: dict[str, Any], changed_at: Place) -> Prompting:
    """The task's prompting with the model's overrides. A smoke task ignores the overrides."""
    spec = task.spec if task.spec.smoke or not changes else overridden(task.spec, changes, changed_at)
    if spec.constrain and (task.schema is None or spec.grammar):
        raise ConfigError(f"{task.place / 'constrain'}: it needs a `schema`, and cannot be used with `grammar`.")
    if spec.repeats > 1 and spec.decoding.temperature == 0 and not changes:
        raise ConfigError(f"{task.place / 'repeats'}: greedy outputs do not vary. Set `decoding.temperature`.")
    choosing = build_choosing(task, spec)
    return Prompting(
        system=spec.system,
        prompt=spec.prompt,
        fewshot=_shots(task, spec.fewshot, _wording(spec.prompt, task.place), choosing) if spec.fewshot else [],
        decoding=spec.decoding,
        schema=task.schema if spec.constrain else None,
        grammar=read_text(task.place.path(spec.grammar)) if spec.grammar else None,
        repeats=spec.repeats,
        choose=choosing,
        logprobs=spec.logprobs,
    )


def build_requests(prompting: Prompting, task: Task, examples: Sequence[Example]) -> list[Request]:
    """`prompting.repeats` requests for each example, side by side."""
    word = _wording(prompting.prompt, task.place)
    instruction = [{"role": "system", "content": prompting.system}] if prompting.system is not None else None
    # Today's scorers need these from a baseline too, whatever prompting it was promoted with.
    logprobs = not prompting.choose and (task.spec.logprobs or task.spec.confidence is not None)
    requests = []
    for example in examples:
        own_instruction, turns = _turns(example, word)
        messages = [*(instruction or own_instruction), *prompting.fewshot, *turns]
        _check_not_empty(turns, example, task)
        if any(map(is_address, parts_in(messages))):
            cause = "it has only an image's address, whose content can change. Publish its file again with `data add`"
            raise DataError(f"{task.dataset.versioned_name}, example {example.id!r}: {cause}.")
        tools = example.extra.get("tools") or None
        choices = continuations(prompting.choose, example, messages) if prompting.choose else ()
        asked = messages, prompting.decoding, tools, prompting.schema, prompting.grammar
        requests += [Request(*asked, n, task.name, example.id, choices, logprobs) for n in range(prompting.repeats)]
    return requests


def prompted(task: Task) -> Callable[[Example], Example] | None:
    """Gives an example the input that the task makes of it, without few-shot examples. None if that is its own."""
    if task.spec.system is None and task.spec.prompt is None:
        return None
    word = _wording(task.spec.prompt, task.place)
    instruction = [{"role": "system", "content": task.spec.system}] if task.spec.system else None

    def with_prompt(example: Example) -> Example:
        own_instruction, turns = _turns(example, word)
        messages = [*(instruction or own_instruction), *turns]
        is_one_text = len(messages) == 1 and isinstance(example.input, str)
        return replace(example, input=messages[0]["content"] if is_one_text else messages)

    return with_prompt


def _check_not_empty(turns: list[Message], example: Example, task: Task) -> None:
    said = [turn.get("content") for turn in turns if turn.get("role") != "system"]
    if all(map(_is_blank, said)):
        fix = "Fill in its input, or give the task a `prompt` that uses its other columns."
        raise DataError(f"{task.dataset.versioned_name}, example {example.id!r}: its prompt is empty. {fix}")


def _is_blank(content: Any) -> bool:
    """A part that is no text, such as an image, counts as content."""
    if isinstance(content, list):
        return all(
            isinstance(part, dict) and part.get("type") == "text" and _is_blank(part.get("text")) for part in content
        )
    return not str(content or "").strip()


def _turns(example: Example, word: Wording) -> tuple[list[Message], list[Message]]:
    """An example's own system message and its turns. The last turn is rendered with the task's prompt."""
    if isinstance(example.input, str):
        return [], [{"role": "user", "content": word(example.input, example)}]
    start = int(bool(example.input) and example.input[0].get("role") == "system")
    turns = example.input[start:]
    if turns and turns[-1].get("role") == "user" and (text := own_text(turns[-1])) is not None:
        turns[-1] = with_text(turns[-1], word(text, example))
    return example.input[:start], turns


def _shots(task: Task, reference: str, word: Wording, choosing: Choosing | None) -> list[Message]:
    shots = _read_shots(task, reference)
    check_fewshot(shots, task.dataset)
    messages: list[Message] = []
    for shot in shots.examples:
        if shot.expected is None:
            raise DataError(f"{reference}: the few-shot example {shot.id!r} has no `expected` answer to show.")
        answer = (choosing and gold_text(choosing, shot)) or as_text(shot.expected)
        messages += [*_turns(shot, word)[1], {"role": "assistant", "content": answer}]
    return messages


def _read_shots(task: Task, reference: str) -> Dataset:
    """Shots are read with the task's `columns`, unless they have the usual ones instead, and graded as it is."""
    try:
        shots = read_data(reference, task.place.folder, task.spec.columns)
    except DataError:
        shots = load_dataset(reference, task.place.folder)
    return present(shots, task.own_prompt, [type_of(scorer) for scorer in task.spec.scorers]).dataset


def prompt_variables(prompt: str | None) -> set[str]:
    """The names that a prompt uses. Raises jinja2's error for one that is no template."""
    if prompt is None:
        return set()
    import jinja2.meta

    return jinja2.meta.find_undeclared_variables(jinja2.Environment().parse(prompt))


def _wording(prompt: str | None, task_place: Place) -> Wording:
    if prompt is None:
        return lambda text, _: text
    import jinja2.sandbox

    place = task_place / "prompt"
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined)
    try:
        names = prompt_variables(prompt)
        template = environment.from_string(prompt)
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(f"{place}: not a valid template: {error.message}") from None

    def word(text: str, example: Example) -> str:
        if not names and (text or not images_in(example.input)):
            raise ConfigError(f"{place}: every example would get the same text. Write {{{{ input }}}} where it goes.")
        try:
            derived = {name: PROMPT_VARIABLES[name](example, text) for name in names & PROMPT_VARIABLES.keys()}
            return template.render(derived | example.extra, input=example.extra.get(RAW_INPUT, text))
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise ConfigError(f"{place}: it fails on example {example.id!r}: {error}") from None

    return word


_MAX_LABELS = 1000


def build_choosing(task: Task, spec: TaskSpec) -> Choosing | None:
    """How a model chooses its answers. `spec` is the task's, with that model's own changes."""
    if (chosen := spec.choosing) is None:
        return None
    _check_generates_nothing(task, spec)
    by_text = chosen.among == "options" and _golds_are_texts(task)
    choosing = Choosing(
        among="option_texts" if by_text else chosen.among if isinstance(chosen.among, str) else "labels",
        labels=() if chosen.uses_options else _labels(task, spec),
        per_character=chosen.per_character,
        delimiter=chosen.delimiter,
    )
    for example in task.examples:
        _check_example(choosing, example, task)
    return choosing


def continuations(choosing: Choosing, example: Example, messages: list[Message]) -> tuple[Continuation, ...]:
    """One for each answer that the model may give to these messages."""
    # "refund" is always more likely than "refund_status", unless the model must also stop after it.
    ends_turn = any(longer.startswith(label) for label, longer in pairwise(sorted(choosing.labels)))
    return tuple(
        Continuation(messages, choosing.delimiter or "", text, label, ends_turn, choosing.per_character)
        for label, text in _choices(choosing, example).items()
    )


def gold_text(choosing: Choosing, example: Example) -> str | None:
    """The text of the right choice, if the example's gold is one of them."""
    gold = normalized(spellings(example.expected)[0])
    return next((text for label, text in _choices(choosing, example).items() if normalized(label) == gold), None)


def _choices(choosing: Choosing, example: Example) -> dict[str, str]:
    """Each answer as the scorer gets it, with the text whose likelihood decides."""
    if choosing.among == "labels":
        return {label: label for label in choosing.labels}
    if choosing.among == "option_texts":
        return {text: text for text in options_of(example)}
    lettered = zip(ascii_uppercase, options_of(example), strict=False)
    return {letter: text if choosing.among == "options" else letter for letter, text in lettered}


def _golds_are_texts(task: Task) -> bool:
    labelled = [example for example in task.dataset.examples if example.expected is not None]
    by_letter = "choice" in map(type_of, task.spec.scorers)
    return not by_letter and all(spellings(example.expected)[0] in options_of(example) for example in labelled)


def _labels(task: Task, spec: PromptSpec) -> tuple[str, ...]:
    """The listed labels, or those of a `label` scorer, or the golds of the whole dataset."""
    assert spec.choosing
    scorers = [scorer for scorer in task.spec.scorers if isinstance(scorer, dict) and type_of(scorer) == "label"]
    listed = spec.choosing.among if isinstance(spec.choosing.among, tuple) else scorers and scorers[0].get("labels")
    written = listed or [e.expected for e in task.dataset.examples if isinstance(e.expected, str | int | float)]
    labels: dict[str, str] = {}
    for text in (spellings(label)[0] for label in written):
        labels.setdefault(normalized(text), text)
    labels.pop("", None)
    if not 2 <= len(labels) <= _MAX_LABELS:
        raise ConfigError(
            f"{task.place / 'choose'}: it needs from 2 to {_MAX_LABELS:,} different labels, and found {len(labels):,}. "
            "You can list them, as in `choose: [positive, negative]`."
        )
    return tuple(sorted(labels.values()))


def _check_generates_nothing(task: Task, spec: TaskSpec) -> None:
    others = {"episode": spec.episode, "constrain": spec.constrain, "grammar": spec.grammar}
    others |= {"repeats": spec.repeats > 1, "decoding.temperature": spec.decoding.temperature > 0}
    for key in filter(others.get, others):
        raise ConfigError(f"{task.place / 'choose'}: a model that chooses generates no text, so `{key}` cannot apply.")


def _check_example(choosing: Choosing, example: Example, task: Task) -> None:
    if example.extra.get("tools"):
        cause = "it has tools, which a model that chooses cannot call"
    elif not (choices := _choices(choosing, example)) or "" in choices.values():
        cause = "`choose` needs its options, and they are missing or one of them is empty"
    elif example.expected is not None and gold_text(choosing, example) is None:
        cause = f"its gold {shown(example.expected)} is not among the choices {shown(list(choices))}"
    else:
        return
    raise DataError(f"{task.dataset.versioned_name}, example {example.id!r}: {cause}.")
