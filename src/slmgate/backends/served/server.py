"""A generic OpenAI-compatible server. Requests are adapted to what it accepts, which is learnt from its errors."""

import asyncio
import json
import re
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from msgspec.structs import replace

from slmgate.backends.base import RenderedPrompt, Timing
from slmgate.backends.messages import count_words, normalize, normalize_tools, prefixed, with_json_arguments
from slmgate.backends.served.client import Client, Endpoint, RequestError, below, decode
from slmgate.backends.served.replies import (
    ChatChoice,
    ChatCompletion,
    Listed,
    Piece,
    as_generation,
    as_timing,
    ending_of,
    stated_context,
)
from slmgate.backends.served.settings import ServedSettings
from slmgate.errors import BackendError, UsageError
from slmgate.files.images import is_image, parts_in, without_images
from slmgate.records import Decoding, FinishReason, Generation, Identity, Message, Request, digest
from slmgate.settings import suggest

if TYPE_CHECKING:
    import psutil

# Leaving one of these out can change the answer, so each is recorded with it.
RECORDED = ("seed", "strict", "temperature")

_DISPENSABLE: list[str] = ["logprobs", "stop", "seed", "temperature"]  # The least missed comes first.
_REFUSAL = re.compile(
    r"unsupported|not support|no longer support|unknown|unrecogni[sz]ed|unexpected|deprecated|extra.(inputs|forbidden)"
    r"|not (permitted|allowed|enabled)|only .{0,20}(default|allowed|supported)|may only be",
    re.IGNORECASE,
)

T = TypeVar("T")

_DATE = re.compile(r"[-_@.:](\d{4}-\d\d-\d\d|\d\d-\d{4}|\d\d-\d\d|\d{8}|\d{4}|0\d\d)")
_DECORATION = re.compile(r"([-:@]latest|:free|\.gguf)$")
_FORBIDDEN_IN_TOOL_NAME = re.compile(r"[^a-zA-Z0-9_-]")
_LONGEST_TOOL_NAME = 64


class Accepted:
    """What a server has refused so far.

    Args:
        neutral: The parameters that are sent only to switch something off, each with the value that does so.
        fixed: The keys that the user set in `extra_body`. They are never left out.
    """

    def __init__(self, neutral: Mapping[str, Any], fixed: Mapping[str, Any]) -> None:
        self._neutral = {"top_p": 1.0, "frequency_penalty": 0, "presence_penalty": 0, **neutral}
        self._fixed = set(fixed)
        self._refused: set[str] = set()

    def adapt(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """Leaves out what the server refuses. A sampling setting that the task has switched on always stays."""
        if not self._refused:
            return dict(parameters)
        kept = {
            key: value
            for key, value in parameters.items()
            if key not in self._refused or (key in self._neutral and value != self._neutral[key])
        }
        if "max_tokens" in self._refused:
            kept["max_completion_tokens"] = parameters["max_tokens"]
        return kept

    def is_neutral(self, key: str, value: object) -> bool:
        return key in self._neutral and value == self._neutral[key]

    def allow_only(self, supported: Sequence[str]) -> None:
        """For a server that lists the parameters that it honours."""
        self._refused.update({*self._neutral, *_DISPENSABLE} - set(supported))

    def learn(self, message: str, sent: Mapping[str, Any]) -> bool:
        """Reads an error message, and returns whether the request is worth sending again in another form.

        A message may quote more keys than it refuses, so the changes that cost least are tried first.
        """
        named = [key for key in sent if key not in self._fixed and _names(message, key)]
        refused = [key for key in named if self.is_neutral(key, sent[key])]
        if not refused and "max_tokens" in sent and "max_completion_tokens" in message and _REFUSAL.search(message):
            refused = ["max_tokens"]
        if not refused and "strict" in sent and re.search(r"invalid schema|\bstrict\b", message, re.IGNORECASE):
            refused = ["strict"]
        if not refused and _REFUSAL.search(message):
            refused = [key for key in _DISPENSABLE if key in named][:1]
        self._refused.update(refused)
        return bool(refused)


def merged(body: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The body with the changes applied as a JSON merge patch: objects are merged, and null deletes a key."""
    result = dict(body)
    for key, value in changes.items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, dict) and isinstance(result.get(key), dict):
            result[key] = merged(result[key], value)
        else:
            result[key] = value
    return result


def _names(message: str, key: str) -> bool:
    """Providers write a key in snake case or camel case. Gemini says only "Penalty" for both penalties."""
    spelling = key.replace("_", "_?")
    if key in ("frequency_penalty", "presence_penalty"):
        spelling += "|penalty"
    return bool(re.search(rf"(?<!\w)(?:{spelling})(?!\w)", message, re.IGNORECASE))


class Server:
    kind: ClassVar[str] = "openai"
    # Settings that OpenAI's API lacks, with the values that switch them off.
    neutral: ClassVar[dict[str, Any]] = {"top_k": 0, "min_p": 0.0}
    penalty_keys: ClassVar[tuple[str, ...]] = ("repetition_penalty", "repeat_penalty")

    def __init__(self, client: Client, endpoint: Endpoint, settings: ServedSettings, listed: list[Listed]) -> None:
        self.client = client
        self.endpoint = endpoint
        self.settings = settings
        self.listed = listed
        self.name = settings.name
        self.context = settings.context
        self.slots = 8
        self.file_bytes: int | None = None
        self.weights: Path | None = None  # the file or folder that it loaded, if that is on this machine
        self.process: psutil.Process | None = None
        self.identity = Identity(backend=self.kind, pinned="unpinned")
        self.needs_recheck = False
        self._chat_url = below(endpoint.api, "chat/completions")
        self.accepted = Accepted(self.neutral | dict.fromkeys(self.penalty_keys, 1.0), self.user_parameters)
        self._restricts_tool_names = False
        self._rechecking = asyncio.Lock()

    async def read_identity(self) -> Identity:
        """Asks the server which model it serves now."""
        self.name = self.choose_name([model.id for model in self.listed])
        return Identity(backend=self.kind, pinned="unpinned")

    async def call(self, path: str, kind: type[T], body: object = None) -> T:
        """A server-specific route outside /v1."""
        return await self.client.fetch(self.endpoint, below(self.endpoint.root, path), kind, body)

    def choose_name(self, served: Sequence[str]) -> str | None:
        if self.settings.name is None and len(served) > 1:
            raise UsageError(f"{self.endpoint} serves several models: name one, as in URL#NAME. {suggest('', served)}")
        return self.settings.name or next(iter(served), None)

    def not_served(self, served: Sequence[str]) -> UsageError:
        return UsageError(
            f"{self.endpoint} does not serve {self.name or 'a model'!r}. {suggest(self.name or '', served)}"
        )

    def differs_from(self, other: "Server") -> str | None:
        """Describes how a replica's model or settings differ, if they do."""
        for field in Identity.__struct_fields__:
            if getattr(self.identity, field) != getattr(other.identity, field):
                return field
        offers = {any(model.id == server.name for model in server.listed) for server in (self, other) if server.listed}
        return "the models that they list" if self.name != other.name or len(offers) > 1 else None

    async def refuse_ignored(self, requests: Sequence[Request]) -> None:
        """Raises if the server would silently ignore part of a request."""
        if any(request.grammar for request in requests):
            raise UsageError(f"{self.endpoint} may silently ignore a grammar. Use `schema` with `constrain: true`.")

    async def sees(self, request: Request) -> bool:
        """Whether an image reaches the model. It must add tokens or, where none are counted, change the answer."""
        image = next(filter(is_image, parts_in(request.messages)))
        turn = {"role": "user", "content": [image, {"type": "text", "text": "Describe the image."}]}
        probe = Request([turn], Decoding(max_tokens=8))
        whole, bare = [await self.answer(one) for one in (probe, without_images(probe))]
        if whole.prompt_tokens and bare.prompt_tokens:
            return whole.prompt_tokens > bare.prompt_tokens + 1
        return whole.text != bare.text

    async def answer(self, request: Request) -> Generation:
        await self._recheck_identity()
        started = time.perf_counter()
        try:
            reply, left_out, tool_names = await self._send(self.complete, request)
        except RequestError as failure:
            if (ending := self._ending(failure, request)) is None:
                raise
            if ending == "context_overflow" and (shorter := await self._with_room_left(request, failure)):
                return await self.answer(shorter)
            return Generation("", ending, error=str(failure).removeprefix(f"{self.endpoint} "))
        answer = as_generation(reply, time.perf_counter() - started, self.endpoint)
        self._check_model(answer.model)
        if answer.tool_calls and tool_names:
            own_names = {new: old for old, new in tool_names.items()}
            answer = replace(answer, tool_calls=[with_tool_names(call, own_names) for call in answer.tool_calls])
        if "stop" in left_out and "stop" not in self.user_parameters:
            answer = _stopped(answer, request.decoding.stop)
        if request.schema is not None and _breaks_schema(answer, request):
            left_out.add("strict")
        dropped = tuple(key for key in RECORDED if key in left_out)
        # The hash of verified weights says more than a name, which may be a path.
        model = None if self.identity.pinned == "verified" else answer.model
        if model and reply.provider:  # Each provider has its own quantization and runtime.
            model = f"{model} via {self.endpoint.redact(reply.provider)}"
        return replace(answer, model=model, dropped=dropped, prompt_words=count_words(request))

    async def _with_room_left(self, request: Request, overflow: RequestError) -> Request | None:
        """The request with as many tokens as fit after its prompt, if any do.

        vLLM refuses a prompt that leaves no room for all of `max_tokens`, and may state only a lower bound of its size.
        """
        if request.decoding.max_tokens == 1 or (context := stated_context(overflow)) is None:
            return None
        counted = await self.answer(_with_max_tokens(request, 1))
        if counted.finish_reason == "context_overflow":
            return None
        room = context - (counted.prompt_tokens or 0)
        if not 0 < room < request.decoding.max_tokens:
            raise overflow
        return _with_max_tokens(request, room)

    async def time(self, request: Request, cold: bool) -> Timing | None:
        try:
            asked, more = self.without_cache(request) if cold else (request, {})
            events, _, _ = await self._send(lambda body: self.stream(body | more), asked)
        except RequestError as failure:
            if self._ending(failure, request):
                return None
            raise
        return as_timing(events)

    async def render(self, request: Request) -> RenderedPrompt:
        """A generic server reports only a prompt's length, and only when it answers the prompt."""
        answer = await self.answer(_with_max_tokens(request, 1))
        return RenderedPrompt(None, None, answer.prompt_tokens)

    def parameters(self, request: Request) -> dict[str, Any]:
        """Every setting that we want to send. `body` puts those that the server accepts in their places."""
        decoding = request.decoding
        optional = {
            "top_k": decoding.top_k,
            "min_p": decoding.min_p,
            "stop": decoding.stop,
            "strict": request.schema is not None,
            "logprobs": request.logprobs,
            **dict.fromkeys(self.penalty_keys, decoding.repetition_penalty),
        }
        return {
            **self.neutral,
            "max_tokens": decoding.max_tokens,
            "temperature": decoding.temperature,
            "top_p": decoding.top_p,
            "frequency_penalty": 0,
            "presence_penalty": 0,
            "seed": request.seed,
            **{key: value for key, value in optional.items() if value},
        }

    @property
    def user_parameters(self) -> dict[str, Any]:
        """The part of `extra_body` that stands beside our `parameters`."""
        return self.settings.extra_body

    def body(self, request: Request, accepted: dict[str, Any] | None = None) -> dict[str, Any]:
        """What is posted. `extra_body` has the last word on all but who is asked, what, and how it replies."""
        ours = self.arrange(request, dict(accepted or self.accepted.adapt(self.parameters(request))))
        fixed = {key: ours[key] for key in ("model", "messages") if key in ours}
        return merged(ours, self.settings.extra_body) | fixed | {"stream": False}

    def arrange(self, request: Request, parameters: dict[str, Any]) -> dict[str, Any]:
        """The request in the server's own layout."""
        names = self._tool_names(request) if self._restricts_tool_names else {}
        schema: dict[str, Any] = {"name": "answer", "schema": request.schema}
        if parameters.pop("strict", False):
            schema["strict"] = True
        optional = {
            "model": self.name,
            "tools": [with_tool_names(tool, names) for tool in normalize_tools(request.tools) or ()],
            "response_format": request.schema is not None and {"type": "json_schema", "json_schema": schema},
            "chat_template_kwargs": self.settings.template_args,
        }
        messages = [with_tool_names(with_json_arguments(message), names) for message in normalize(request.messages)]
        return parameters | {"messages": messages} | {key: value for key, value in optional.items() if value}

    def without_cache(self, request: Request) -> tuple[Request, dict[str, Any]]:
        """The request and further keys, such that no cached prefix is used. Here, a random start does it."""
        first, *rest = request.messages
        return replace(request, messages=[prefixed(first, f"{secrets.token_hex(2)} "), *rest]), {}

    async def complete(self, body: dict[str, Any]) -> Piece:
        return _piece(await self.client.fetch(self.endpoint, self._chat_url, ChatCompletion, body))

    async def stream(self, body: dict[str, Any]) -> list[tuple[float, Piece]]:
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        lines = await self.client.lines(self.endpoint, self._chat_url, body)
        events = [(arrived, line[5:].strip()) for arrived, line in lines if line.startswith(b"data:")]
        return [
            (at, _piece(decode(event, ChatCompletion, self.endpoint))) for at, event in events if event != b"[DONE]"
        ]

    async def _recheck_identity(self) -> None:
        """A server that went away may have come back with other weights."""
        if self.needs_recheck and self.identity.pinned == "verified":
            async with self._rechecking:
                if self.needs_recheck and await self.read_identity() != self.identity:
                    raise self.changed_error()
                self.needs_recheck = False

    def changed_error(self) -> BackendError:
        return BackendError(f"{self.endpoint} changed its model or settings during the run. Run again.")

    def names_of_model(self) -> list[str]:
        """The names under which the model that was asked for may answer."""
        name = self.name or self.settings.extra_body.get("model")
        return [name, *(alias for model in self.listed if model.id == name for alias in model.aliases)] if name else []

    def _check_model(self, answered: str | None) -> None:
        """A gateway can fall back to another model, and some servers answer to any name."""
        expected = [self.settings.answers_as] if self.settings.answers_as else self.names_of_model()
        if (
            answered
            and expected
            and answered not in expected
            and not any(is_same_model(name, answered) for name in expected)
        ):
            raise BackendError(
                f"{self.endpoint} was asked for {expected[0]!r} and answered as {answered!r}. "
                "If that is the same model, give the second name as `answers_as` in the model's settings."
            )

    def _ending(self, failure: RequestError, request: Request) -> FinishReason | None:
        """llama-server uses the same words for a malformed call in the conversation, which is not the model's fault."""
        calls = [call for message in normalize(request.messages) for call in message.get("tool_calls", ())]
        sound = all(isinstance(call["function"]["arguments"], dict) for call in calls)
        return ending_of(failure, has_tools=bool(request.tools) and sound)

    def _tool_names(self, request: Request) -> dict[str, str]:
        return allowed_tool_names(normalize_tools(request.tools) or [], normalize(request.messages))

    async def _send(
        self, send: Callable[[dict[str, Any]], Awaitable[T]], request: Request
    ) -> tuple[T, set[str], dict[str, str]]:
        """Sends a request, and adapts it for as long as the server names something that can change.

        Returns the reply, the parameters that were left out, and the tools that were renamed.
        """
        wanted = self.parameters(request)
        while True:
            sent, renames = self.accepted.adapt(wanted), self._restricts_tool_names
            try:
                reply = await send(self.body(request, sent))
                left_out = wanted.keys() - merged(sent, self.user_parameters).keys()
                return reply, left_out, self._tool_names(request) if renames else {}
            except RequestError as failure:
                if failure.status not in (400, 403, 422) or self._ending(failure, request):
                    raise
                if self.accepted.learn(str(failure), sent):
                    continue
                if renames or "name" not in str(failure).lower() or not self._tool_names(request):
                    raise
                self._restricts_tool_names = True


def _with_max_tokens(request: Request, max_tokens: int) -> Request:
    return replace(request, decoding=replace(request.decoding, max_tokens=max_tokens))


def _breaks_schema(answer: Generation, request: Request) -> bool:
    """A whole answer that breaks the schema shows that the server did not enforce it, as Anthropic's does not."""
    if answer.finish_reason != "stop" or answer.tool_calls or request.decoding.stop:
        return False
    written = answer.text.partition("</think>")[2] if answer.text.startswith("<think>") else answer.text
    try:
        value = json.loads(written)
    except (ValueError, RecursionError):
        return True
    return not _validator(json.dumps(request.schema)).is_valid(value)


@lru_cache(maxsize=64)
def _validator(schema: str) -> Any:
    import jsonschema_rs

    # What a schema refers to is never fetched, and so is taken to allow anything.
    return jsonschema_rs.validator_for(json.loads(schema), retriever=lambda _: {})


def _stopped(answer: Generation, stops: Sequence[str]) -> Generation:
    """Cuts the answer at a stop string, for a server that does not take any."""
    found = re.search("|".join(map(re.escape, stops)), answer.text)
    return replace(answer, text=answer.text[: found.start()], finish_reason="stop", logprobs=None) if found else answer


def _piece(completion: ChatCompletion) -> Piece:
    choice = completion.choices[0] if completion.choices else ChatChoice()
    logprobs = choice.logprobs.content if choice.logprobs else None
    provider = completion.provider if isinstance(completion.provider, str) else None
    return Piece(
        choice.message or choice.delta, choice.finish_reason, completion.usage, completion.model, logprobs, provider
    )


def is_same_model(asked: str, answered: str) -> bool:
    """Whether a reply's model is the one that was asked for, perhaps with a date after it or an owner before it."""
    (*asked_path, asked_name), (*answered_path, answered_name) = (
        _DECORATION.sub("", name.lower()).split("/") for name in (asked, answered)
    )
    if any(one != other for one, other in zip(reversed(asked_path), reversed(answered_path), strict=False)):
        return False
    rest = answered_name.removeprefix(asked_name)
    return answered_name.startswith(asked_name) and (not rest or bool(_DATE.fullmatch(rest)))


def allowed_tool_names(tools: list[dict[str, Any]], messages: list[Message]) -> dict[str, str]:
    """A new name for each tool whose name OpenAI's API forbids, such as `math.sqrt`."""
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    names = dict.fromkeys(str(item["function"].get("name")) for item in (*tools, *calls) if "function" in item)
    renamed: dict[str, str] = {}
    for name in names:
        allowed = _FORBIDDEN_IN_TOOL_NAME.sub("_", name)[:_LONGEST_TOOL_NAME]
        if allowed != name:
            taken = allowed in names or allowed in renamed.values()
            renamed[name] = f"{allowed[: _LONGEST_TOOL_NAME - 7]}_{digest(name)[:6]}" if taken else allowed
    return renamed


def with_tool_names(item: dict[str, Any], renamed: dict[str, str]) -> dict[str, Any]:
    """A tool, a call or a message, with the new names in the place of the old."""
    if "function" in item:
        return item | {"function": with_tool_names(item["function"], renamed)}
    if "tool_calls" in item:
        return item | {"tool_calls": [with_tool_names(call, renamed) for call in item["tool_calls"]]}
    return item | {"name": renamed[item["name"]]} if item.get("name") in renamed else item
