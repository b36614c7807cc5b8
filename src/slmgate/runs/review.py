"""Shows how a task's data was read, and stops or warns at signs that it was misread."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import msgspec

from slmgate.config.spec import Config, TaskSpec
from slmgate.data.chat import TEMPLATE_TOKEN, text_of
from slmgate.data.columns import CALL, LOGGED_KEYS, PART_OF, RAW_INPUT, asking, gold_candidates, shown_row, texts_in
from slmgate.data.images import image_key, refuse_unread_images
from slmgate.data.options import PASSAGE_KEYS, has_too_many_options, option_columns, options_of
from slmgate.data.presentation import input_text
from slmgate.data.shapes import CHOSEN_KEYS, REJECTED_KEYS, TAG_KEYS
from slmgate.data.variants import VARIANT, source_id
from slmgate.data.versions import is_labelled
from slmgate.errors import DataError, UsageError
from slmgate.files.images import content_text, images_in
from slmgate.files.rows import column_name, from_json
from slmgate.progress import log
from slmgate.records import Dataset, Example, Message, Request, as_text
from slmgate.results.datasets import Preview
from slmgate.runs.prompts import build_prompting, build_requests, prompt_variables
from slmgate.runs.tasks import Task, build_task, read_data
from slmgate.scorers.loading import default_type, type_of
from slmgate.settings import Place, convert

_SAMPLE = 200
_SHOWN_CHARACTERS = 700
_SHOWN_MESSAGES = 6
_ENOUGH_TO_TELL = 20
# Three words in a row, or a run of a script that is written without spaces.
_PROSE = re.compile(r"\w\S*\s+\S+\s+\S|[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]{8}")
_PARTS_OF_A_QUESTION = ("choices", "options", "system", "audio", "audios", "video", "videos")
_NEVER_SENT = {
    *(
        "tools",
        "functions",
        "check",
        "calls",
        "state",
        "expected_state",
        "reply",
        "tokens",
        "predict",
        "prediction",
        "logged_output",
    ),
    *(RAW_INPUT, PART_OF, CALL, *TAG_KEYS, *CHOSEN_KEYS, *REJECTED_KEYS),
}


def review(task: Task, *, show_first: bool) -> None:
    """Raises where a task's score would mean nothing, and logs the warnings about its data.

    Args:
        task: A task whose prompt is valid.
        show_first: Whether to log its first example too.
    """
    if show_first and (first := preview(task)):
        log.info("%s", preview_text(first))
    for warning in _warnings(task):
        log.warning("%s: %s", task.name, warning)


def refuse_unclear_gold(name: str, examples: Sequence[Example]) -> None:
    """Raises if no example has a gold because several columns could hold it. `name` starts the message."""
    if examples and not any(map(is_labelled, examples)):
        first = _first_shown(examples)
        if len(candidates := gold_candidates(tuple(first.extra or examples[0].extra))) > 1:
            cause = f"{name}: the gold could be in {' or '.join(map(repr, candidates))}."
            raise DataError(asking(cause, {"input": first.input, **first.extra}, "expected", candidates))


def _first_shown(examples: Sequence[Example]) -> Example:
    return next((example for example in examples if example.split == "dev"), Example("", "(held out)"))


def _refuse_lost_parts(task: Task, unused: list[str]) -> None:
    """A question without its passage or its options is another question."""
    exempt = _exempt(task)
    refuse_blind(task)
    for example in task.examples if not task.own_prompt else ():
        if example.extra and has_too_many_options(example):
            [key, *_] = option_columns(tuple(example.extra))
            if column_name(key) not in exempt:
                fix = f"Give the task a `prompt` that lists {{{{ {key} }}}}, and a scorer such as `label`."
                fix += f" If the input lists them itself, set `columns: {{ignore: [{key}]}}`."
                raise DataError(f"{task.name}, example {example.id!r}: it has more than 26 options. {fix}")
    for key in unused:
        having = [example for example in task.examples if key in example.extra]
        options = option_columns(tuple(having[0].extra))
        # Two columns `a` and `b` are seldom options.
        if column_name(key) in PASSAGE_KEYS or (key in options and len(options) != 2):
            first = _first_shown(having)
            variable = "lettered_options" if key in options and options_of(having[0]) else key
            cause = f"{task.name}: the column `{key}` is not sent, so the model would answer without it."
            fix = f"Put {{{{ {variable} }}}} in the task's `prompt`, or leave it out on purpose with"
            shown = shown_row({"input": first.input, **first.extra})
            raise DataError(
                f"{cause}\n{shown}\n{fix} `columns: {{ignore: [{', '.join(options if key in options else [key])}]}}`."
            )


def refuse_blind(task: Task) -> None:
    """Raises if a column of the `task`'s examples holds images that the model would not get."""
    refuse_unread_images(task.name, task.examples, _exempt(task))


def review_dataset(config: Config, dataset: Dataset) -> Preview | None:
    """Reviews a released dataset under the first task that uses it, or else as `--data` would run it."""
    uses = ((name, spec) for name, spec in config.tasks.items() if spec.data.partition("@")[0] == dataset.name)
    name, spec = next(uses, (None, convert({"data": dataset.versioned_name}, TaskSpec, Place())))
    try:
        read = read_data(dataset.versioned_name, config.root, spec.columns) if name else dataset
        task = build_task(config, name, spec, read, "all", None)
        review(task, show_first=False)
        return preview(task)
    except UsageError as error:
        log.warning("A run on %s would stop: %s", dataset.versioned_name, error)
        return None


def preview(task: Task) -> Preview | None:
    """The task's first example that is not held out."""
    example = next((example for example in task.examples if example.split == "dev"), None)
    if example is None:
        return None
    [request] = _requests(task, [example])
    functions = [tool.get("function", tool) for tool in request.tools or () if isinstance(tool, dict)]
    named = [type_of(scorer) for scorer in task.spec.scorers]
    named += [f"episode ({', '.join(task.spec.episode.criteria)})"] if task.spec.episode else []
    return Preview(
        id=example.id,
        messages=request.messages,
        tools=[str(function.get("name")) for function in functions if isinstance(function, dict)],
        expected=example.expected,
        check=example.extra.get("check"),
        scorers=named or [default_type(task.dataset.examples)],
    )


def preview_text(first: Preview) -> str:
    """Each line of data stands behind a bar, so that a CI log cannot take it for a command."""
    said = [(str(turn.get("role")), _said(turn) or turn.get("tool_calls") or "") for turn in first.messages]
    if len(said) > _SHOWN_MESSAGES:
        said[2:-3] = [("...", f"{len(said) - 5} more messages")]
    graded = [("tools", ", ".join(first.tools) or None), ("gold", first.expected), ("check", first.check)]
    parts = [*said, *((name, value) for name, value in graded if value is not None)]
    if first.expected is None and first.check is None:
        parts.append(("gold", "(none)"))
    lines = [f"The first example ({first.id}), as the model will see it:"]
    for name, value in [*parts, ("scorer", ", ".join(first.scorers))]:
        text = as_text(value)
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} [...] {text[-_SHOWN_CHARACTERS // 2 :]}"
        for number, line in enumerate(text.splitlines() or [""]):
            lines.append(f"  {'' if number else name[:9]:<9} | {line}".rstrip())
    return "\n".join(lines)


def _said(turn: Message) -> str:
    return content_text(turn) if images_in([turn]) else text_of(turn)


def _requests(task: Task, examples: list[Example]) -> list[Request]:
    prompting = build_prompting(task, {}, task.place)
    return build_requests(prompting, task, examples)[:: prompting.repeats]


def _warnings(task: Task) -> Iterator[str]:
    for kind in task.spec.variants:
        if not any(example.slices == (f"{VARIANT}{kind}",) for example in task.examples):
            yield f"no example has a variant of the kind `{kind}`, because there is nothing that it may change."
    task = replace(task, examples=[example for example in task.examples if source_id(example) is None])
    examples = task.examples
    chooses_scorer = not (task.spec.scorers or task.spec.episode)
    if chooses_scorer and not any(map(is_labelled, examples)):
        refuse_unclear_gold(task.name, examples)
        sliced = (name.partition(":")[0] for example in examples[:_SAMPLE] for name in example.slices if ":" in name)
        others = [*(key for example in examples[:_SAMPLE] for key in example.extra), *sliced]
        columns = ", ".join(dict.fromkeys(others)) or "none"
        fix = "Name it with `slmgate data add --expected COLUMN`, or with `columns: {expected: COLUMN}` in the task."
        yield f"no example has a gold answer. The other columns are: {columns}. {fix}"
    fix = "Put it in the task's `prompt`, or list it under `columns: {ignore: [...]}`."
    unused = _unused_columns(task)
    _refuse_lost_parts(task, unused)
    for name in unused:
        yield f"the column `{name}` is not sent to the model, and no scorer uses it. {fix}"
    for name in _deciding_columns(task):
        if name not in unused:
            yield f"the column `{name}` is not sent, but examples that differ in it have different golds. {fix}"
    if any(isinstance(example.input, str) and TEMPLATE_TOKEN.search(example.input) for example in examples[:_SAMPLE]):
        yield "its inputs hold a chat template's tokens, so a template is applied twice. Write them as `messages`."
    if blind := _lacking_an_image(examples):
        yield f"examples without an image that ask what others ask about theirs: {len(blind):,}, such as {blind[0]!r}."
    with_tools = [example for example in examples if example.extra.get("tools")]
    if with_tools and chooses_scorer and all(example.expected == [] for example in with_tools):
        yield "no example expects a tool call, so a model that never makes one gets a full score."
    golds = Counter(str(example.expected) for example in examples if example.extra and options_of(example))
    if len(golds) == 1 and golds.total() >= _ENOUGH_TO_TELL and len(gold := next(iter(golds))) == 1:
        yield f"every right answer is {gold}, so a model that always says {gold} gets a full score."


def _lacking_an_image(examples: list[Example]) -> list[str]:
    asked = {input_text(example) for example in examples if image_key(example)}
    return [one.id for one in examples if not image_key(one) and input_text(one) in asked] if asked else []


def _unused_columns(task: Task) -> list[str]:
    """Columns of prose, or of options, whose text reaches neither the prompt nor the gold in most examples."""
    sample = [example for example in task.examples[:: len(task.examples) // _SAMPLE + 1] if example.extra]
    if not sample:
        return []
    has_text: Counter[str] = Counter()
    unsent: Counter[str] = Counter()
    for example, request in zip(sample, _requests(task, sample), strict=True):
        sent = [*map(text_of, request.messages), *(choice.text for choice in request.continuations)]
        known = "\n".join([*sent, *texts_in(example.expected)])
        for key in example.extra:
            if texts := _wanted_texts(example, key):
                has_text[key] += 1
                unsent[key] += any(text not in known for text in texts)
    exempt = _exempt(task)
    unused = [key for key in has_text if unsent[key] * 2 > has_text[key] and column_name(key) not in exempt]
    graders = _scorer_source(task) if unused else ""
    return [key for key in unused if not re.search(rf"""["'{{] ?{re.escape(key)}\b""", graders)]


def _wanted_texts(example: Example, key: str) -> list[str]:
    """What of a column the model may need: its prose, or all of it if its name says that it is part of a question."""
    if key in option_columns(tuple(example.extra)) and (options := options_of(example)):
        return options
    if column_name(key) in LOGGED_KEYS and not isinstance(from_json(example.extra[key]), str):
        return []  # An answer in its wrapping.
    texts = [text.strip() for text in texts_in(example.extra[key])]
    was_the_input = key == "original_input" and isinstance(example.extra[key], str)
    is_part = was_the_input or column_name(key) in _PARTS_OF_A_QUESTION
    return [text for text in texts if text and (is_part or _PROSE.search(text))]


def _deciding_columns(task: Task) -> list[str]:
    """Columns that distinguish examples which have one prompt and different golds, however short their values are."""
    if task.spec.prompt is not None:
        return []
    first: dict[str, Example] = {}
    columns: dict[str, None] = {}
    for example in task.examples:
        if example.extra and isinstance(example.input, str):
            other = first.setdefault(example.input, example)
            if other.expected != example.expected:
                differing = (key for key, value in example.extra.items() if other.extra.get(key) != value)
                columns |= {key: None for key in differing if example.extra[key] != example.expected}
    return [key for key in columns if column_name(key) not in _exempt(task)]


def _exempt(task: Task) -> set[str]:
    spec = task.spec
    named = [*spec.columns.ignore, *prompt_variables(spec.prompt), spec.cluster or ""]
    return _NEVER_SENT | set(map(column_name, named))


def _scorer_source(task: Task) -> str:
    """The scorers' settings with the files that they name, such as a rubric or a Python function."""
    settings = [scorer for scorer in task.spec.scorers if isinstance(scorer, dict)]
    texts = [text for scorer in settings for key, value in scorer.items() if key != "type" for text in texts_in(value)]
    sources = [msgspec.json.encode(texts).decode()]
    for text in texts:
        try:
            sources.append(task.place.path(text.partition(":")[0]).read_text("utf-8", "replace"))
        except (OSError, ValueError, RuntimeError):
            continue
    return "\n".join(sources)
