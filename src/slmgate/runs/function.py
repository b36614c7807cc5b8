"""A Python function as a model."""

import asyncio
import copy
import inspect
import threading
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import KW_ONLY, dataclass
from functools import cache
from typing import Any, ClassVar

from msgspec.structs import replace

from slmgate.backends.base import Answers, BackendSettings
from slmgate.errors import UsageError
from slmgate.files.fingerprint import fingerprint, name_of
from slmgate.records import Generation, Identity, Request, digest
from slmgate.runs.replay import as_generation

_ASYNC_CONCURRENCY = 8
# A function gets each of these parts of a request if it has a parameter of that name.
_ON_REQUEST = ("tools", "schema", "grammar", "decoding", "seed")


@dataclass(frozen=True, eq=False)
class FunctionModel:
    """A function as a model, with settings. A function that needs no settings can be passed as it is.

    Args:
        function: Takes a list of chat messages and returns the answer's text. It may be `async`.
        name: The name in reports. The default is the function's own.
        version: Your promise that the function answers as it did the last time that it had this version. Its stored
            outputs are then reused. Without a version, every call generates all outputs again.
        batch_size: If set, the function takes a list of up to this many conversations and returns a list of answers.
        concurrency: The number of calls at a time. The default is 8 for an `async` function, and 1 for any other.

    Example:
        >>> def shout(conversations):
        ...     return [messages[-1]["content"].upper() for messages in conversations]
        >>> model = slmgate.FunctionModel(shout, version="1", batch_size=16)
        >>> [slmgate.run(model, data=rows).runs[0].generated for _ in range(2)]
        [200, 0]
    """

    function: Callable[..., Any]
    _: KW_ONLY
    name: str | None = None
    version: str | int | None = None
    batch_size: int | None = None
    concurrency: int | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise UsageError(f"FunctionModel needs a function, not a value of type {type(self.function).__name__}.")
        for key, value in (("batch_size", self.batch_size), ("concurrency", self.concurrency)):
            if value is not None and (type(value) is not int or value < 1):
                raise UsageError(f"`{key}` must be a whole number of at least 1, not {value!r}.")


class Function:
    """The backend of a `FunctionModel`."""

    Settings: ClassVar[type[BackendSettings]] = BackendSettings

    def __init__(self, model: FunctionModel, concurrency: int | None = None) -> None:
        function = model.function
        self.name = model.name or name_of(function)
        self._model = model
        self._wanted = _wanted_parts(function, self.name)
        is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        self._concurrency = model.concurrency or concurrency or (_ASYNC_CONCURRENCY if is_async else 1)
        if model.version is None:
            self._identity = Identity(backend="function", pinned="unpinned", attempt=uuid.uuid4().hex[:16])
        else:
            sha256 = digest([self.name, str(model.version), model.batch_size, fingerprint(function)])
            settings = {"version": str(model.version)}
            self._identity = Identity(
                backend="function", pinned="declared", weights_sha256=sha256, settings=settings, attempt=sha256[:16]
            )

    def identity(self) -> Identity:
        return self._identity

    def clashes(self, other: "Function") -> bool:
        """Whether the two would share outputs, although they are different functions."""
        return self._identity == other._identity and self._model.function != other._model.function

    def generate(self, requests: Sequence[Request]) -> Answers:
        for part in ("schema", "grammar"):
            if part not in self._wanted and any(getattr(request, part) for request in requests):
                raise UsageError(f"The task constrains the output, so {self.name} needs a parameter `{part}`.")
        size = self._model.batch_size or 1
        batches = {start: requests[start : start + size] for start in range(0, len(requests), size)}
        if self._concurrency == 1:
            for start, batch in batches.items():
                yield from enumerate(self._answer(batch), start)
            return
        threads = ThreadPoolExecutor(self._concurrency)
        try:
            starts = {threads.submit(self._answer, batch): start for start, batch in batches.items()}
            for done in as_completed(starts):
                yield from enumerate(done.result(), starts[done])
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        pass

    def _answer(self, batch: Sequence[Request]) -> list[Generation]:
        started = time.perf_counter()
        try:
            returned = self._call(batch)
        except (Exception, SystemExit) as error:  # User code must not set the gate's exit status.
            return [Generation.failure(f"{self.name} raised {type(error).__name__}: {error}")] * len(batch)
        if self._model.batch_size is None:
            return [replace(as_generation(returned), seconds=time.perf_counter() - started)]
        if not isinstance(returned, list | tuple) or len(returned) != len(batch):
            cause = f"{self.name} was given {len(batch)} conversations, and did not return a list of as many answers"
            return [Generation.failure(cause)] * len(batch)
        return [as_generation(output) for output in returned]

    def _call(self, batch: Sequence[Request]) -> Any:
        def argument(part: str) -> Any:
            # Requests share their examples' messages, which the function may well change.
            values = [copy.deepcopy(getattr(request, part)) for request in batch]
            return values if self._model.batch_size else values[0]

        returned = self._model.function(argument("messages"), **{part: argument(part) for part in self._wanted})
        if inspect.isawaitable(returned):
            return asyncio.run_coroutine_threadsafe(_awaited(returned), _event_loop()).result()
        return returned


def _wanted_parts(function: Callable[..., Any], name: str) -> list[str]:
    try:
        signature = inspect.signature(function)
    except ValueError:  # Some built-in functions have none.
        return []
    further = list(signature.parameters.values())[1:]
    # A default other than None is the caller's own choice, as in `partial(answer, seed=3)`.
    wanted = [p.name for p in further if p.name in _ON_REQUEST and (p.default is None or p.default is p.empty)]
    try:
        signature.bind([], **dict.fromkeys(wanted))
    except TypeError as error:
        raise UsageError(f"The model {name} must take a list of messages as its one argument: {error}.") from None
    return wanted


async def _awaited(answer: Awaitable[Any]) -> Any:
    try:
        return await answer
    except SystemExit as error:  # It would stop the loop.
        raise RuntimeError(f"SystemExit({error})") from None


@cache
def _new_event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="slmgate-functions", daemon=True).start()
    return loop


_starting = threading.Lock()


def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for the process, since async clients stay bound to theirs. The caller's own loop may be running."""
    with _starting:
        return _new_event_loop()
