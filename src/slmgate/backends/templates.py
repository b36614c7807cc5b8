"""Renders a model's own chat template. Templates come with downloaded files, so they run in a sandbox."""

import json
from collections.abc import Mapping
from datetime import date
from functools import cache
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from slmgate.errors import ConfigError
from slmgate.records import Request

# Some templates print today's date, which would change every prompt overnight under one manifest.
_FIXED_DAY = date(2025, 1, 1)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys; models were trained on neither."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _GenerationBlocks(jinja2.ext.Extension):
    """`{% generation %}` marks the tokens to train on, and prints its body."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@cache
def _compile(template: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationBlocks]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=_FIXED_DAY.strftime)
    return environment.from_string(template)


def render_chat(
    template: str, request: Request, template_args: Mapping[str, Any], special_tokens: Mapping[str, str]
) -> str:
    """`special_tokens` are the template's variables, such as `bos_token`."""
    variables = {**special_tokens, "add_generation_prompt": True, **template_args, "messages": request.messages}
    try:
        text = _compile(template).render(variables, tools=request.tools or None)
        ignores_tools = request.tools and text == _compile(template).render(variables, tools=None)
    except Exception as error:
        raise ConfigError(f"The chat template fails on example {request.example!r}: {error}") from None
    if ignores_tools:
        raise ConfigError(
            f"Example {request.example!r} has tools, and the model's chat template leaves them out. "
            "Name a template that shows them with `chat_template`."
        )
    return text


def opens_thinking(prompt: str) -> bool:
    return prompt.rstrip().endswith("<think>")
