"""The prompt and the scorer that a shape of data brings to a task that names none.

They follow from the examples, so a dataset that was released earlier gets them too.
"""

import re
from collections.abc import Callable, Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

from msgspec.structs import replace

from slmgate.data.chat import as_list, system_turn, text_of
from slmgate.data.columns import PART_OF
from slmgate.data.examples import is_triple
from slmgate.data.hashing import content_hash
from slmgate.data.options import gold_letters, lettered_options, options_of, passage_of
from slmgate.data.shapes import LABEL_SET
from slmgate.records import Dataset, Example

_INPUT = "{{ full_input }}"
_OPTIONS = "{% if lettered_options %}\n\n{{ lettered_options }}\n\nReply with the ANSWER.{% endif %}"
_SPANS = (
    "List the entities in this text as a JSON list of objects with the keys type and text. The types are: TYPES.\n\n"
)


class Presentation(NamedTuple):
    """The examples as they are graded, and the keys of a task that fit them. None leaves a key as it is."""

    dataset: Dataset
    prompt: str | None
    scorer: str | dict[str, Any] | None
    cluster: str | None


def present(dataset: Dataset, has_prompt: bool, scorers: Sequence[str]) -> Presentation:
    """How a task shows and grades a dataset.

    Args:
        dataset: The whole dataset.
        has_prompt: Whether the task has its own `prompt`. Its requests and its default scorer then stay as they are.
        scorers: The types of the task's own scorers.
    """
    examples = dataset.examples
    spans = None if has_prompt or scorers else _span_types(examples)
    if not spans and not any(example.extra for example in examples):
        return Presentation(dataset, None, None, None)
    if not has_prompt:
        examples = list(map(with_system, examples))
    has_label_sets = any(map(_has_label_set, examples)) and (not scorers or "spans" in scorers)
    if has_label_sets:
        examples = [e if e.expected is None else replace(e, expected=as_list(e.expected)) for e in examples]
    if not has_prompt or not scorers or "tool_calls" in scorers:
        examples = list(map(_with_json_types, examples))
    labelled = [example for example in examples if example.expected is not None]
    has_options = any(map(options_of, examples))
    # A task's own prompt may number the options, and its own scorer may want their text.
    by_letter = "choice" in scorers if scorers else not has_prompt
    numbered = has_prompt and all(isinstance(e.expected, str) and len(e.expected) == 1 for e in labelled)
    needs_letters = has_options and (not has_prompt or (by_letter and not numbered))
    letters = gold_letters(examples, dataset.versioned_name) if needs_letters else {}
    # Columns that look like options are something else if the golds do not name them.
    has_options = has_options and (bool(letters) or not labelled)
    letters = letters if by_letter else {}
    examples = [replace(e, expected=letters[e.id]) if e.id in letters else e for e in examples]
    if examples != dataset.examples:
        dataset = replace(dataset, sha256=content_hash(examples), examples=examples)
    cluster = PART_OF if any(PART_OF in example.extra for example in examples) else None
    if spans:
        return Presentation(dataset, _spans_prompt(spans), "spans", cluster)
    if has_label_sets and not letters:
        return Presentation(dataset, None, "spans", cluster)
    if has_prompt:
        return Presentation(dataset, None, None, cluster)
    return Presentation(dataset, *_defaults(examples, has_options, len(letters) == len(labelled) > 0), cluster)


def with_system(example: Example) -> Example:
    """A row's `system` is sent before its text. A task's own `system` replaces it."""
    system = example.extra.get("system")
    if not isinstance(example.input, str) or not isinstance(system, str) or not system.strip():
        return example
    return replace(example, input=[system_turn(system), {"role": "user", "content": example.input}])


def _has_label_set(example: Example) -> bool:
    """A list under `expected` holds alternatives, but all of those under `label` are needed."""
    if not isinstance(gold := example.expected, list) or len(gold) == 1 or not _is_texts(gold):
        return False
    return bool(example.extra.get(LABEL_SET)) or example.extra.get("label") == gold


def _span_types(examples: Sequence[Example]) -> set[str]:
    """The types, if every gold is a list of offsets. No model gives those without being told what to look for."""
    types = set()
    for gold in (example.expected for example in examples if example.expected is not None):
        for span in as_list(gold):
            if is_triple(span):
                types.add(span[2])
            elif isinstance(span, dict) and span.keys() >= {"start_offset", "end_offset", "label"}:
                types.add(str(span["label"]))
            else:
                return set()
    return types


def _spans_prompt(types: set[str]) -> str:
    return _SPANS.replace("TYPES", ", ".join(sorted(types)).replace("{", "{{ '{' }}")) + _INPUT


def _defaults(
    examples: list[Example], has_options: bool, all_lettered: bool
) -> tuple[str | None, str | dict[str, Any] | None]:
    golds = [example.expected for example in examples if example.expected is not None]
    if has_options:
        asked = [str(e.expected).split(", ") for e in examples if options_of(e) and e.expected is not None]
        wanted = "letter of the right answer"
        if not all(_is_letter(letter) for letters in asked for letter in letters):
            wanted = "right answer"
        elif any(len(letters) > 1 for letters in asked):
            wanted = "letters of all the right answers"
        scorer = {"type": "choice", "choices": ascii_uppercase[: max(len(options_of(e)) for e in examples)]}
        return _INPUT + _OPTIONS.replace("ANSWER", wanted), scorer if all_lettered else None
    if golds and all("tokens" in example.extra and _is_spans(example.expected) for example in examples):
        return _spans_prompt({str(span["type"]) for gold in golds for span in gold}), "spans"
    if any(map(passage_of, examples)):
        extractive = golds and all(isinstance(gold, list) and _is_texts(gold) for gold in golds)
        return _INPUT, "f1" if extractive else None
    return None, None


def _is_letter(gold: str) -> bool:
    return len(gold) == 1 and gold.isalpha()


def _is_spans(gold: Any) -> bool:
    return isinstance(gold, list) and all(isinstance(span, dict) and span.keys() >= {"type", "start"} for span in gold)


def _is_texts(gold: list[Any]) -> bool:
    return all(isinstance(text, str) for text in gold)


def input_text(example: Example) -> str:
    """All the text of an example's input."""
    return example.input if isinstance(example.input, str) else "\n".join(map(text_of, example.input))


def _full_input(example: Example, text: str) -> str:
    passage = passage_of(example)
    return text if passage in input_text(example) else f"{passage}\n\n{text}"


def _unlisted_options(example: Example, text: str) -> str:
    """Options that the input already lists are not listed again."""
    pairs = zip(ascii_uppercase, options_of(example), strict=False)
    listed = all(option in text and re.search(rf"\b{letter}\W+{re.escape(option)}", text) for letter, option in pairs)
    return "" if listed else lettered_options(example)


# What a prompt can use beside an example's own keys. Each is given the example and the text of its last turn.
PROMPT_VARIABLES: dict[str, Callable[[Example, str], str]] = {
    "full_input": _full_input,
    "lettered_options": _unlisted_options,
}


# Tools whose parameters are described with Python's type names

JSON_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")

_PYTHON_TYPES = {
    **dict.fromkeys(["list", "tuple", "set", "sequence"], "array"),
    **dict.fromkeys(["float", "double"], "number"),
    **{"dict": "object", "str": "string", "int": "integer", "bool": "boolean", "none": "null"},
    **dict.fromkeys(["any", "union", "callable"], ""),
    **{name: name for name in JSON_TYPES},
}
# `List[int]`, `Optional[str]` and `str, optional` are all named by their first word.
_TYPE_NAME = re.compile(r"(?:optional\[)?(?:typing\.)?(\w+)")


def _with_json_types(example: Example) -> Example:
    """The example with JSON Schema's type names in its tools. One that already has them is returned as it is."""
    tools = example.extra.get("tools")
    if not isinstance(tools, list):
        return example
    converted = list(map(_tool, tools))
    return example if converted == tools else replace(example, extra=example.extra | {"tools": converted})


def _tool(tool: Any) -> Any:
    if not isinstance(tool, dict):
        return tool
    if "function" in tool:
        return tool | {"function": _tool(tool["function"])}
    return tool | {"parameters": _schema(tool["parameters"])} if "parameters" in tool else tool


def _schema(written: Any) -> Any:
    if isinstance(written, list):
        return list(map(_schema, written))
    if not isinstance(written, dict):
        return written
    schema = dict(written)
    name = _TYPE_NAME.match(kind.lower()) if isinstance(kind := schema.get("type"), str) else None
    if name and name[1] in _PYTHON_TYPES:
        schema["type"] = _PYTHON_TYPES[name[1]]
        if not schema["type"]:
            del schema["type"]
    for key in schema.keys() & {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"}:
        schema[key] = _schema(schema[key])
    for key in schema.keys() & {"properties", "$defs"}:
        if isinstance(schema[key], dict):
            schema[key] = {name: _schema(inner) for name, inner in schema[key].items()}
    return schema
