"""A scriptable OpenAI-compatible server on loopback, for injecting faults and set delays.

    with Server(lambda body: prompt_of(body).upper()) as server:
        cli("run", f"{server.url}#any", "--data", "tickets.jsonl", "--allow-unpinned")

The reply function gets each chat request's JSON. It returns the answer's text, a whole assistant message as a dict,
a `Raw` HTTP reply, or a `Fault`. A word counts as a token.
"""

import asyncio
import enum
import json
import threading
import time
from dataclasses import dataclass, field

from aiohttp import web


@dataclass
class Raw:
    """`body` is text, bytes, or a value to send as JSON."""

    body: object = ""
    status: int = 200
    headers: dict = field(default_factory=dict)

    def response(self):
        if isinstance(self.body, str | bytes):
            body = self.body.encode() if isinstance(self.body, str) else self.body
            return web.Response(body=body, status=self.status, headers=self.headers)
        return web.json_response(self.body, status=self.status, headers=self.headers)


class Fault(enum.Enum):
    HANG = enum.auto()
    HALF_BODY = enum.auto()
    DISCONNECT = enum.auto()
    DIE = enum.auto()  # Drops every connection and stops listening.


def prompt_of(body):
    return body["messages"][-1]["content"]


class Server:
    """`delay` (before the first token) and `token_delay` are seconds, or functions that return them.

    `routes` maps other paths to a JSON value, a `Raw`, or a function of the request's JSON that returns one.
    `requests` and `headers` log the chat requests, and `most_at_once` is the highest concurrency seen.
    """

    def __init__(self, reply=prompt_of, *, delay=0.0, token_delay=0.0, routes=None, port=0, tls=None):
        self.reply, self.delay, self.token_delay, self.routes, self.port = reply, delay, token_delay, routes or {}, port
        self.tls, self.requests, self.headers = tls, [], []
        self.at_once = self.most_at_once = 0

    @property
    def url(self):
        return f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}/v1"

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._loop.run_until_complete(self._start())
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self):
        app = web.Application(client_max_size=2**26)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, ssl_context=self.tls).start()
        self.port = self._runner.addresses[0][1]

    async def _handle(self, request):
        body = json.loads(await request.read() or "null")
        if request.path in self.routes or not request.path.endswith("/chat/completions"):
            reply = _value(self.routes.get(request.path, Raw("not found", 404)), body)
            return (reply if isinstance(reply, Raw) else Raw(reply)).response()
        self.requests.append(body)
        self.headers.append(dict(request.headers))
        self.at_once += 1
        self.most_at_once = max(self.most_at_once, self.at_once)
        try:
            return await self._chat(request, body)
        finally:
            self.at_once -= 1

    async def _chat(self, request, body):
        reply = self.reply(body)
        if delay := _value(self.delay):
            await asyncio.sleep(delay)
        if isinstance(reply, Raw):
            return reply.response()
        if isinstance(reply, Fault):
            return await self._fail(request, reply)
        message = {"role": "assistant", **(reply if isinstance(reply, dict) else {"content": reply})}
        words = (message.get("content") or "").split(" ")
        usage = {
            "prompt_tokens": sum(len(str(turn.get("content")).split()) for turn in body["messages"]),
            "completion_tokens": len(words),
        }
        if body.get("stream"):
            return await self._stream(request, words, usage)
        choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
        usage["total_tokens"] = sum(usage.values())
        about = {"id": "1", "object": "chat.completion", "created": 0, "model": body.get("model")}
        return web.json_response({**about, "choices": choices, "usage": usage})

    async def _stream(self, request, words, usage):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)

        async def send(**event):
            await response.write(f"data: {json.dumps(event)}\n\n".encode())

        await send(choices=[{"delta": {"role": "assistant", "content": None}}])
        due = time.monotonic()
        for index, word in enumerate(words):
            await asyncio.sleep(due - time.monotonic())
            await send(choices=[{"delta": {"content": " " * bool(index) + word}}])
            due += _value(self.token_delay)
        await send(choices=[{"delta": {}, "finish_reason": "stop"}])
        await send(choices=[], usage=usage)
        await response.write(b"data: [DONE]\n\n")
        return response

    async def _fail(self, request, fault):
        if fault is Fault.HALF_BODY:
            request.transport.write(b'HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{"choices": [{"message": {"con')
        if fault is Fault.DIE:
            for site in list(self._runner.sites):
                await site.stop()
            for connection in self._runner.server.connections:
                connection.force_close()
        elif fault is not Fault.HANG:
            request.transport.close()
        await asyncio.Event().wait()


def _value(setting, *arguments):
    return setting(*arguments) if callable(setting) else setting
