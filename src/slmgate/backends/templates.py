"""Renders a model's own chat template. Templates come with downloaded files, so they run in a sandbox."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from slmgate.backends.messages import normalize, normalize_tools, text_messages, with_json_arguments
from slmgate.errors import ConfigError
from slmgate.files.digests import remembered
from slmgate.records import Message, Request, as_text

if TYPE_CHECKING:
    import jinja2

# Some templates print today's date, which would change the prompts every day without changing the manifest.
_FIXED_DAY = date(2025, 1, 1)
_MARK = "zqxj"
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": f"{_MARK}tool",
        "description": "Looks up a key.",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
    },
}


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys; models were trained on neither."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@cache
def _compile(template: str) -> jinja2.Template:
    import jinja2.ext
    import jinja2.sandbox

    class GenerationBlocks(jinja2.ext.Extension):
        """`{% generation %}` marks the tokens to train on, and prints its body."""

        tags = {"generation"}

        def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", GenerationBlocks]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=refuse, strftime_now=_FIXED_DAY.strftime)
    return environment.from_string(template)


class _Form(NamedTuple):
    """How one template wants its input."""

    content: str
    tools: str
    calls: str
    ids: str


# The first value of each field is what most templates read.
_FORMS = [
    _Form(content, tools, calls, ids)
    for content in ("text", "parts")
    for tools in ("variable", "system message")
    for calls in ("object", "json", "text")
    for ids in ("own", "nine characters")
]


def render_chat(
    template: str, request: Request, template_args: Mapping[str, Any], special_tokens: Mapping[str, str]
) -> str:
    """The prompt for a request. Every backend that renders a chat template does it here.

    Args:
        template: The chat template's source.
        request: Its messages may be in any form that `messages.normalize` reads.
        template_args: The user's variables for the template, such as `enable_thinking`.
        special_tokens: The tokenizer's variables, such as `bos_token`.

    Raises:
        ConfigError: The template fails, or leaves out a user's message, the tools, a call or its result.
        DataError: A message has a part that is not text.
    """
    variables = {**special_tokens, "add_generation_prompt": True, **template_args}
    tools = normalize_tools(request.tools)
    messages = text_messages(request, "a chat template for text")
    try:
        outline = json.dumps([variables, _marked(messages), bool(tools)], default=str)
        form, lost = _choose_form(template, outline)
        text = _render(template, variables, messages, tools, form)
    except Exception as error:
        raise ConfigError(f"The chat template fails on example {request.example!r}: {error}") from None
    if lost == "tools":
        raise ConfigError(
            f"Example {request.example!r} has tools, and the model's chat template leaves them out. "
            "Set `chat_template` to a template that includes tools."
        )
    if lost:
        raise ConfigError(
            f"The chat template leaves {lost} out of the prompt of example {request.example!r}. "
            "Set `chat_template` to a template that includes it."
        )
    return text


def always_starts_with(template: str, bos_token: str) -> bool:
    """Whether the template itself writes the BOS, with a system message and without one."""
    user, system = ({"role": role, "content": "."} for role in ("user", "system"))

    def check() -> bool:
        prompts = []
        for messages in ([user], [system, user]):
            with suppress(ConfigError):  # A template may refuse system messages.
                prompts.append(render_chat(template, Request(messages), {}, {"bos_token": bos_token, "eos_token": ""}))
        return bool(prompts) and all(prompt.startswith(bos_token) for prompt in prompts)

    return remembered(["starts with", template, bos_token], bool, check)


def opens_thinking(prompt: str) -> bool:
    return prompt.rstrip().endswith("<think>")


def _render(
    template: str, variables: dict[str, Any], messages: list[Message], tools: list[dict[str, Any]] | None, form: _Form
) -> str:
    if form.ids != "own":
        messages = normalize(messages, keep_ids=False)
    if form.calls != "object":
        messages = [*map(with_json_arguments if form.calls == "json" else _with_calls_as_text, messages)]
    if tools and form.tools == "system message":
        if messages[0].get("role") != "system":
            messages = [{"role": "system", "content": ""}, *messages]
        messages = [messages[0] | {"tools": as_text([tool.get("function", tool) for tool in tools])}, *messages[1:]]
    if form.content == "parts":
        messages = [message | {"content": [{"type": "text", "text": message["content"] or ""}]} for message in messages]
    return _compile(template).render(variables, messages=messages, tools=tools)


def _with_calls_as_text(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = as_text([call["function"] for call in message["tool_calls"]])
    return {"role": message["role"], "content": f"{message['content']}\n{calls}".lstrip()}


def _marked(messages: list[Message]) -> list[Message]:
    """The conversation's outline, with a mark in the place of each text. Many requests share one outline."""
    marked = []
    for number, message in enumerate(messages):
        outline = {"role": message.get("role"), "content": message["content"] and f"{_MARK}{number}x"}
        if calls := message.get("tool_calls"):
            function = {"name": "lookup", "arguments": {"key": f"{_MARK}{number}y"}}
            outline["tool_calls"] = [{"id": "x" * len(str(call["id"])), "function": function} for call in calls]
        marked.append(outline)
    return normalize(marked)


@lru_cache(maxsize=1024)
def _choose_form(template: str, outline: str) -> tuple[_Form, str | None]:
    """The first form in which the template shows the whole outline. If there is none, the best one and what it loses.

    Marks are used since a template may trim or escape the real text.
    """
    variables, messages, has_tools = json.loads(outline)
    tried = []
    for form in _FORMS:
        with suppress(Exception):
            text = _render(template, variables, messages, [_PROBE_TOOL] if has_tools else None, form)
            if not (losses := _losses(text, messages, has_tools)):
                return form, None
            tried.append((form, losses))
    if not tried:
        return _FORMS[0], None  # Rendering the real messages will raise the template's own error.
    form, losses = min(tried, key=lambda attempt: len(attempt[1]))
    return form, losses[0]


def _losses(text: str, messages: list[Message], has_tools: bool) -> list[str]:
    losses = ["tools"] if has_tools and f"{_MARK}tool" not in text else []
    names = {"user": "the user's text", "tool": "a tool's result"}
    for number, message in enumerate(messages):
        said, argument = f"{_MARK}{number}x", f"{_MARK}{number}y"
        if message["role"] in names and message["content"] and (said not in text or f"'text': '{said}'" in text):
            losses.append(names[message["role"]])
        # A Python repr, or JSON inside a JSON string, is not what the model was trained on.
        garbled = f"'key': '{argument}'" in text or f'\\"{argument}' in text
        if "tool_calls" in message and (argument not in text or garbled):
            losses.append("a tool call")
    return losses
