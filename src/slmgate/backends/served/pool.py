"""Spreads requests over a model's replicas, retries temporary failures, and gives up on lasting ones."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Generator, Sequence
from contextlib import closing
from itertools import islice
from typing import TypeVar

from slmgate.backends.base import Answers
from slmgate.backends.served.client import Client, RequestError
from slmgate.backends.served.server import Server
from slmgate.errors import BackendError
from slmgate.records import Generation, Request

T = TypeVar("T")
Task = asyncio.Task[Generation | RequestError]

_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 20
_REPLICA_COOLDOWN_SECONDS = 10
_FEWEST_FAILURES_TO_STOP = 8
_RATE_LIMIT_SECONDS = 65  # Providers count requests and tokens by the minute.
# A server that still replies may fail on one stretch of examples and answer the rest.
_PATIENCE_WITH_REPLIES = 10


class Pool:
    def __init__(self, client: Client, servers: Sequence[Server], retries: int) -> None:
        self.client = client
        self.servers = servers
        self._retries = retries
        self._busy = Counter[Server]()
        self._cooldown_until = dict.fromkeys(servers, 0.0)
        self._successes = 0
        self._answering_model: str | None = None

    def call(self, job: Callable[[Server], Awaitable[T]]) -> T:
        return self.client.run(self._with_retries(job))

    def generate(self, requests: Sequence[Request], concurrency: int) -> Answers:
        unanswered = set(range(len(requests)))
        patience, streak = max(concurrency, _FEWEST_FAILURES_TO_STOP), 0
        with closing(self._results(requests, concurrency)) as results:
            for index, result in results:
                unanswered.remove(index)
                if isinstance(result, Generation):
                    streak = 0
                    yield index, result
                    continue
                streak += 1
                if streak >= patience and not self._successes:
                    raise BackendError(f"The first {streak} requests all failed: {result}")
                yield index, Generation.failure(str(result))
                if streak >= patience * (_PATIENCE_WITH_REPLIES if result.status else 1):
                    break
        for index in sorted(unanswered):
            yield index, Generation.failure(f"gave up after {streak} failures in a row: {result}")

    def _results(
        self, requests: Sequence[Request], concurrency: int
    ) -> Generator[tuple[int, Generation | RequestError]]:
        """A request counts against the concurrency limit until the caller has taken its answer."""
        waiting, flying = enumerate(requests), dict[Task, int]()
        finished = asyncio.Queue[Task]()

        async def step() -> list[Task]:
            for index, request in islice(waiting, concurrency - len(flying)):
                task = asyncio.create_task(self._result(request))
                task.add_done_callback(finished.put_nowait)
                flying[task] = index
            first = [await finished.get()] if flying else []
            return first + [finished.get_nowait() for _ in range(finished.qsize())]

        async def cancel() -> None:
            for task in flying:
                task.cancel()
            await asyncio.gather(*flying, return_exceptions=True)

        try:
            while done := self.client.run(step()):
                for task in done:
                    yield flying.pop(task), task.result()
        finally:
            self.client.run(cancel())

    async def _result(self, request: Request) -> Generation | RequestError:
        try:
            generation = await self._with_retries(lambda server: server.answer(request))
        except RequestError as failure:
            return failure
        self._successes += 1
        self._answering_model = self._answering_model or generation.model
        if generation.model not in (None, self._answering_model):
            raise BackendError(
                f"{self.servers[0].endpoint} answered as {self._answering_model!r} and then as {generation.model!r}. "
                "One run must come from one model. Run again when the server is stable."
            )
        return generation

    async def _with_retries(self, job: Callable[[Server], Awaitable[T]]) -> T:
        failures, successes, server, waited = 0, self._successes, None, 0.0
        while True:
            server = self._choose(avoiding=server)
            try:
                return await self._attempt(job, server)
            except RequestError as failure:
                # Being asked to wait while other requests succeed is queueing, not a failure.
                is_queued = failure.status == 429 and self._successes > successes
                if not is_queued:
                    failures += 1
                successes = self._successes
                waits_out_limit = self._retries and failure.is_bare_rate_limit and waited < _RATE_LIMIT_SECONDS
                tries_again = failures <= self._retries or waits_out_limit
                if not (tries_again and failure.is_transient) or failure.retry_after > self.client.timeout:
                    raise
                pause = min(_FIRST_PAUSE_SECONDS * 2 ** max(failures - 1, 0), _LONGEST_PAUSE_SECONDS)
                pause = max(pause * random.uniform(0.75, 1.25), failure.retry_after)
                waited += pause
                await asyncio.sleep(pause)

    async def _attempt(self, job: Callable[[Server], Awaitable[T]], server: Server) -> T:
        self._busy[server] += 1
        try:
            return await job(server)
        except RequestError as failure:
            if failure.status in (None, 502, 503):
                self._cooldown_until[server] = time.monotonic() + _REPLICA_COOLDOWN_SECONDS
                server.needs_recheck = True
            raise
        finally:
            self._busy[server] -= 1

    def _choose(self, avoiding: Server | None) -> Server:
        now = time.monotonic()
        return min(self.servers, key=lambda s: (self._cooldown_until[s] > now, s is avoiding, self._busy[s]))
