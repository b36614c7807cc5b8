"""Server replies as typed values."""

import re
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from slmgate.backends.base import Timing
from slmgate.backends.served.client import Endpoint, RequestError
from slmgate.records import FinishReason, Generation

Tokens = Annotated[int, Meta(ge=0, le=2**31)]

_OVERFLOW = re.compile(
    r"exceed_context_size|context_length_exceeded|maximum context length|exceeds? (the )?(available )?context"
    r"|prompt is too long|longer than the (maximum model|model's context) length|context the overflows",
    re.IGNORECASE,
)
_FINISH_REASONS: dict[str, FinishReason] = {
    **dict.fromkeys(["", "stop", "stop_sequence", "eos", "eos_token", "end_turn", "complete"], "stop"),
    **dict.fromkeys(["tool_calls", "tool_call", "tool_use", "function_call"], "stop"),
    **dict.fromkeys(["length", "max_tokens", "model_length", "model_context_window_exceeded"], "length"),
    **dict.fromkeys(["content_filter", "refusal", "safety", "recitation", "prohibited_content"], "content_filter"),
}
_FILTERED = re.compile(r"""code["']: ?["']content_filter|ResponsibleAIPolicyViolation""")
_OUT_OF_TOKENS = re.compile(r"model output limit was reached")
# llama-server, Ollama and Groq answer with an error when they cannot parse what the model wrote.
_UNPARSED_OUTPUT = re.compile(r"Failed to parse input at pos|output that does not match the expected")
_UNPARSED_CALL = re.compile(
    r"error parsing tool call|tool call parsing failed|failed to parse (tool call|XML|JSON)|XML syntax error"
    r"|expected element type|tool_use_failed",
    re.IGNORECASE,
)


class CalledFunction(Struct):
    name: str | None = None
    arguments: Any = None


class ToolCall(Struct):
    function: CalledFunction


class Part(Struct):
    text: str = ""


class ChatMessage(Struct):
    """A whole message or a streamed chunk. Servers use three different keys for the reasoning."""

    content: str | list[Part] | None = None
    refusal: str | None = None
    tool_calls: list[ToolCall] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None

    @property
    def text(self) -> str | None:
        """The text as the model wrote it, before the server separated the reasoning."""
        content = "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        if thought := self.reasoning_content or self.reasoning or self.thinking:
            return f"<think>{thought}</think>{content or ''}"
        return self.refusal or content


class CacheUse(Struct):
    cached_tokens: Tokens | None = None


class Usage(Struct):
    prompt_tokens: Tokens | None = None
    completion_tokens: Tokens | None = None
    prompt_tokens_details: CacheUse | None = None


class TokenLogprob(Struct):
    logprob: float | None = None


class Logprobs(Struct):
    content: list[TokenLogprob] | None = None


class ChatChoice(Struct):
    message: ChatMessage | None = None
    delta: ChatMessage | None = None
    finish_reason: str | None = None
    logprobs: Logprobs | None = None


class ChatCompletion(Struct):
    choices: list[ChatChoice]
    usage: Usage | None = None
    model: str | None = None
    provider: Any = None


class Listed(Struct):
    """An entry of /v1/models."""

    id: str
    owned_by: str | None = None
    aliases: list[str] = []
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None
    meta: dict[str, Any] | None = None
    canonical_slug: str | None = None  # Only OpenRouter has this one.
    supported_parameters: list[str] | None = None


class Listing(Struct):
    data: list[Listed]


class Piece(Struct):
    """A reply, or one event of a streamed reply, in the same form for every kind of server."""

    turn: ChatMessage | None
    finish_reason: str | None
    usage: Usage | None
    model: str | None = None
    logprobs: list[TokenLogprob] | None = None
    provider: str | None = None


def stated_context(failure: RequestError) -> int | None:
    """The context size in an error that may mean only that the prompt leaves no room for all of `max_tokens`."""
    found = re.search(r"maximum context length is (\d+)", str(failure))
    return int(found[1]) if found else None


def ending_of(failure: RequestError, *, has_tools: bool) -> FinishReason | None:
    """How the answer ended, if an error reply describes the prompt or the model's output and not the server."""
    message = str(failure)
    if failure.status == 400 and _FILTERED.search(message):
        return "content_filter"
    if failure.status in (400, 500) and (
        _UNPARSED_OUTPUT.search(message) or (has_tools and _UNPARSED_CALL.search(message))
    ):
        return "malformed_output"
    if failure.status == 400 and _OUT_OF_TOKENS.search(message):
        return "length"
    return "context_overflow" if failure.status in (400, 413, 422) and _OVERFLOW.search(message) else None


def as_generation(reply: Piece, seconds: float, endpoint: Endpoint) -> Generation:
    turn, usage = reply.turn or ChatMessage(), reply.usage or Usage()
    text, ending = turn.text, _finish_reason(reply.finish_reason or "")
    if ending is None:
        raise RequestError(f"{endpoint} ended its answer with {endpoint.redact(str(reply.finish_reason))[:80]!r}", 200)
    if text is None and not turn.tool_calls and ending == "stop":
        raise RequestError(f"{endpoint} sent a reply with {'null content' if reply.turn else 'no choices'}", 200)
    logprobs = [token.logprob for token in reply.logprobs or () if token.logprob is not None]
    calls = None
    if turn.tool_calls:
        written = msgspec.json.encode([call.function for call in turn.tool_calls]).decode()
        calls = msgspec.json.decode(endpoint.redact(written, answer=True))
    return Generation(
        text=endpoint.redact(text or "", answer=True),
        finish_reason=ending,
        prompt_tokens=usage.prompt_tokens,
        completion_tokens=usage.completion_tokens,
        seconds=round(seconds, 4),
        tool_calls=calls,
        logprobs=logprobs if logprobs and len(logprobs) == len(reply.logprobs or ()) else None,
        model=endpoint.redact(reply.model, answer=True) if reply.model else None,
    )


def _finish_reason(reported: str) -> FinishReason | None:
    """None for a reason that we do not know, after which the answer may be incomplete."""
    if "MALFORMED_FUNCTION_CALL" in reported.upper():
        return "malformed_output"
    return _FINISH_REASONS.get(reported.partition(":")[0].lower())  # Gemini writes a detail after the reason.


def as_timing(events: Sequence[tuple[float, Piece]]) -> Timing | None:
    """The end token is counted but never sent, so the answer lasts until the event that gives its finish reason."""
    tokens = [arrived for arrived, piece in events if piece.turn and (piece.turn.text or piece.turn.tool_calls)]
    ends = [arrived for arrived, piece in events if piece.finish_reason]
    if not (tokens and ends):
        return None
    usage = next((piece.usage for _, piece in reversed(events) if piece.usage), Usage())
    # Tokens that arrived in one packet were buffered somewhere, so they do not show the model's speed.
    counted = usage.completion_tokens if tokens[0] < tokens[-1] else None
    cache = usage.prompt_tokens_details or CacheUse()
    return Timing(tokens[0], ends[-1], usage.prompt_tokens, counted, cache.cached_tokens)
