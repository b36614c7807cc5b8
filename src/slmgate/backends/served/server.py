"""A generic OpenAI-compatible server. Classes for servers that report more extend it."""

import asyncio
import re
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from msgspec.structs import replace

from slmgate.backends.base import RenderedPrompt, Timing
from slmgate.backends.cut_prompts import count_words
from slmgate.backends.messages import normalize, normalize_tools, prefixed, with_json_arguments
from slmgate.backends.served.client import Client, Failure, decode
from slmgate.backends.served.endpoint import Endpoint, below
from slmgate.backends.served.names import allowed_tool_names, is_same_model, with_tool_names
from slmgate.backends.served.parameters import RECORDED, Accepted, merged
from slmgate.backends.served.replies import Choice, Completion, Listed, Piece, as_generation, as_timing, ending_of
from slmgate.backends.served.settings import ServedSettings
from slmgate.errors import BackendError, UsageError
from slmgate.records import FinishReason, Generation, Identity, Request
from slmgate.settings import suggest

if TYPE_CHECKING:
    import psutil

T = TypeVar("T")


class Server:
    kind: ClassVar[str] = "openai"
    # Settings that OpenAI's API lacks, with the values that switch them off.
    neutral: ClassVar[dict[str, Any]] = {"top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0, "repeat_penalty": 1.0}

    def __init__(self, client: Client, endpoint: Endpoint, settings: ServedSettings, listed: list[Listed]) -> None:
        self.client = client
        self.endpoint = endpoint
        self.settings = settings
        self.listed = listed
        self.name = settings.name
        self.context = settings.context
        self.slots = 8
        self.file_bytes: int | None = None
        self.process: psutil.Process | None = None
        self.identity = Identity(backend=self.kind, pinned="unpinned")
        self.needs_recheck = False
        self._chat_url = below(endpoint.api, "chat/completions")
        self._accepted = Accepted(self.neutral, self.user_parameters)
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

    async def answer(self, request: Request) -> Generation:
        await self._recheck_identity()
        started = time.perf_counter()
        try:
            reply, left_out, tool_names = await self._send(self.complete, request)
        except Failure as failure:
            if ending := self._ending(failure, request):
                return Generation("", ending, error=str(failure).removeprefix(f"{self.endpoint} "))
            raise
        answer = as_generation(reply, time.perf_counter() - started, self.endpoint)
        self._check_model(answer.model)
        if answer.tool_calls and tool_names:
            own_names = {new: old for old, new in tool_names.items()}
            answer = replace(answer, tool_calls=[with_tool_names(call, own_names) for call in answer.tool_calls])
        if "stop" in left_out and "stop" not in self.user_parameters:
            answer = _stopped(answer, request.decoding.stop)
        dropped = tuple(key for key in RECORDED if key in left_out)
        # The hash of verified weights says more than a name, which may be a path.
        model = None if self.identity.pinned == "verified" else answer.model
        return replace(answer, model=model, dropped=dropped, prompt_words=count_words(request))

    async def time(self, request: Request, cold: bool) -> Timing | None:
        try:
            asked, more = self.without_cache(request) if cold else (request, {})
            events, _, _ = await self._send(lambda body: self.stream(body | more), asked)
        except Failure as failure:
            if self._ending(failure, request):
                return None
            raise
        return as_timing(events)

    async def render(self, request: Request) -> RenderedPrompt:
        """A generic server reports only a prompt's length, and only when it answers the prompt."""
        answer = await self.answer(replace(request, decoding=replace(request.decoding, max_tokens=1)))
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

    def body(self, request: Request, parameters: dict[str, Any] | None = None) -> dict[str, Any]:
        """What is posted. `extra_body` has the last word on all but who is asked, what, and how it replies."""
        ours = self.arrange(request, self._accepted.adapt(parameters or self.parameters(request)))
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
        return _piece(await self.client.fetch(self.endpoint, self._chat_url, Completion, body))

    async def stream(self, body: dict[str, Any]) -> list[tuple[float, Piece]]:
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        lines = await self.client.lines(self.endpoint, self._chat_url, body)
        events = [(arrived, line[5:].strip()) for arrived, line in lines if line.startswith(b"data:")]
        return [(at, _piece(decode(event, Completion, self.endpoint))) for at, event in events if event != b"[DONE]"]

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

    def _ending(self, failure: Failure, request: Request) -> FinishReason | None:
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
            sent, renames = self._accepted.adapt(wanted), self._restricts_tool_names
            try:
                reply = await send(self.body(request, wanted))
                left_out = wanted.keys() - merged(sent, self.user_parameters).keys()
                return reply, left_out, self._tool_names(request) if renames else {}
            except Failure as failure:
                if failure.status not in (400, 403, 422) or self._ending(failure, request):
                    raise
                if self._accepted.learn(str(failure), sent):
                    continue
                if renames or "name" not in str(failure).lower() or not self._tool_names(request):
                    raise
                self._restricts_tool_names = True


def _stopped(answer: Generation, stops: Sequence[str]) -> Generation:
    """Cuts the answer at a stop string, for a server that does not take any."""
    found = re.search("|".join(map(re.escape, stops)), answer.text)
    return replace(answer, text=answer.text[: found.start()], finish_reason="stop", logprobs=None) if found else answer


def _piece(completion: Completion) -> Piece:
    choice = completion.choices[0] if completion.choices else Choice()
    logprobs = choice.logprobs.content if choice.logprobs else None
    return Piece(choice.message or choice.delta, choice.finish_reason, completion.usage, completion.model, logprobs)
