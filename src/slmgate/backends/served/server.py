"""A server known only to speak OpenAI's chat protocol. The kinds that tell more extend it."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from msgspec.structs import replace

from slmgate.backends.base import RenderedPrompt, Timing
from slmgate.backends.messages import prefixed
from slmgate.backends.served.client import Client, Failure, decode
from slmgate.backends.served.endpoint import Endpoint, below
from slmgate.backends.served.replies import Choice, Completion, Listed, Piece, as_generation, as_timing, is_overflow
from slmgate.backends.served.settings import ServedSettings
from slmgate.errors import BackendError, UsageError
from slmgate.records import Generation, Identity, Request
from slmgate.settings import suggest

if TYPE_CHECKING:
    import psutil

T = TypeVar("T")


class Server:
    kind: ClassVar[str] = "openai"
    # Settings beyond OpenAI's own, at the values that switch them off.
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
        self.doubted = False
        self._chat_url = below(endpoint.api, "chat/completions")
        self._unknown_keys: set[str] = set()
        self._confirming = asyncio.Lock()

    async def look(self) -> Identity:
        """Asks the server what it holds now."""
        self.name = self.choose_name([model.id for model in self.listed])
        return Identity(backend=self.kind, pinned="unpinned")

    async def call(self, path: str, kind: type[T], body: object = None) -> T:
        """One of the server's own routes, beside /v1."""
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
        """What shows that a replica holds another model, or runs it in another way."""
        for field in Identity.__struct_fields__:
            if getattr(self.identity, field) != getattr(other.identity, field):
                return field
        offers = {any(model.id == server.name for model in server.listed) for server in (self, other) if server.listed}
        return "the models that they list" if self.name != other.name or len(offers) > 1 else None

    async def refuse_ignored(self, requests: Sequence[Request]) -> None:
        """Raises if the server would leave out a part of a request without saying so."""
        if any(request.grammar for request in requests):
            raise UsageError(f"{self.endpoint} may ignore a grammar in silence. Use `schema` with `constrain: true`.")

    async def answer(self, request: Request) -> Generation:
        await self._confirm()
        started = time.perf_counter()
        try:
            reply = await self._send(self.complete, self.body(request))
        except Failure as failure:
            if is_overflow(failure):
                return Generation("", "context_overflow", error=str(failure).removeprefix(f"{self.endpoint} "))
            raise
        return as_generation(reply, time.perf_counter() - started, self.endpoint)

    async def time(self, request: Request, cold: bool) -> Timing | None:
        try:
            return as_timing(await self._send(self.stream, self.cold_body(request) if cold else self.body(request)))
        except Failure as failure:
            if is_overflow(failure):
                return None
            raise

    async def render(self, request: Request) -> RenderedPrompt:
        """Such a server tells only how long a prompt was, and only by answering it."""
        answer = await self.answer(replace(request, decoding=replace(request.decoding, max_tokens=1)))
        return RenderedPrompt(None, None, answer.prompt_tokens)

    def body(self, request: Request) -> dict[str, Any]:
        decoding = request.decoding
        body = {
            **self.neutral,
            **self.settings.extra_body,
            "messages": request.messages,
            "max_tokens": decoding.max_tokens,
            "temperature": decoding.temperature,
            "top_p": decoding.top_p,
            "frequency_penalty": 0,
            "presence_penalty": 0,
            "seed": request.seed,
            "stream": False,
        }
        schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": request.schema}}
        optional = {
            "model": self.name,
            "top_k": decoding.top_k,
            "min_p": decoding.min_p,
            "stop": decoding.stop,
            "tools": request.tools,
            "response_format": request.schema is not None and schema,
            "chat_template_kwargs": self.settings.template_args,
        }
        return body | {key: value for key, value in optional.items() if value}

    def cold_body(self, request: Request) -> dict[str, Any]:
        """A few random characters at the start leave no cached prefix to find."""
        first, *rest = request.messages
        return self.body(replace(request, messages=[prefixed(first, f"{secrets.token_hex(2)} "), *rest]))

    async def complete(self, body: dict[str, Any]) -> Piece:
        return _piece(await self.client.fetch(self.endpoint, self._chat_url, Completion, body))

    async def stream(self, body: dict[str, Any]) -> list[tuple[float, Piece]]:
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        lines = await self.client.lines(self.endpoint, self._chat_url, body)
        events = [(arrived, line[5:].strip()) for arrived, line in lines if line.startswith(b"data:")]
        return [(at, _piece(decode(event, Completion, self.endpoint))) for at, event in events if event != b"[DONE]"]

    async def _confirm(self) -> None:
        """A server that went away may have come back with other weights."""
        if self.doubted and self.identity.pinned == "verified":
            async with self._confirming:
                if self.doubted and await self.look() != self.identity:
                    raise self.changed()
                self.doubted = False

    def changed(self) -> BackendError:
        return BackendError(f"{self.endpoint} changed its model or settings during the run. Run again.")

    async def _send(self, send: Callable[[dict[str, Any]], Awaitable[T]], body: dict[str, Any]) -> T:
        """A strict server rejects the settings that it lacks. Those that are only being switched off can go."""
        body = {
            key: value for key, value in body.items() if key not in self._unknown_keys or value != self.neutral[key]
        }
        try:
            return await send(body)
        except Failure as failure:
            named = {key for key, off in self.neutral.items() if key in str(failure) and body.get(key) == off}
            if failure.status not in (400, 422) or not named:
                raise
        self._unknown_keys |= named
        return await self._send(send, body)


def _piece(completion: Completion) -> Piece:
    choice = completion.choices[0] if completion.choices else Choice()
    return Piece(choice.message or choice.delta, choice.finish_reason, completion.usage)
