"""A connection to a Dask scheduler. It survives the loss of a worker, and every wait has a timeout."""

import logging
import time
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from uuid import uuid4

import msgspec
from rapidfuzz.distance import Prefix

from slmgate.errors import BackendError, MissingExtraError, SlmgateError, UsageError
from slmgate.progress import log
from slmgate.records import Request

T = TypeVar("T")

GPU = "GPU"
_TRIES = 4
_SECONDS_BETWEEN_LOOKS = 1
_CALLS_AT_ONCE = 256


@dataclass(eq=False)
class Job:
    """A call for one worker, which needs `gpus` of them where workers have any.

    Jobs with the same `prefix` compute the same beginning of a prompt, so one worker should do them all.
    """

    call: Callable[[], Any]
    gpus: int = 1
    failures: int = 0
    prefix: Hashable = field(default_factory=object)


class Workers:
    def __init__(self, address: str) -> None:
        """`address` is the scheduler's address, or the path of its scheduler file."""
        try:
            import dask
            import distributed
        except ImportError:
            raise MissingExtraError.naming("--cluster", "dask") from None
        is_file = address.endswith(".json")
        if is_file and not Path(address).is_file():
            raise UsageError(f"--cluster {address}: no such scheduler file.")
        self._address = address
        self._patience = dask.utils.parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
        self._lines_held: dict[str, object] = {}
        self._prefixes_held: dict[str, Hashable] = {}
        with ExitStack() as opened:
            # A job carries its own data, so a lost worker loses none. slmgate reports each failure once itself.
            opened.enter_context(dask.config.set({"distributed.admin.large-graph-warning-threshold": "1GB"}))
            opened.enter_context(distributed.utils.silence_logging_cmgr(logging.CRITICAL))
            try:
                if not is_file:
                    # A client that fails half-way takes a minute to close.
                    distributed.comm.get_address_host_port(address)
                where = {"scheduler_file" if is_file else "address": address}
                self._client = opened.enter_context(distributed.Client(**where, set_as_default=False))
            except (ValueError, TypeError) as error:
                raise UsageError(f"--cluster {address}: not an address like tcp://HOST:8786: {error}") from None
            except OSError:
                raise BackendError(f"--cluster {address}: no Dask scheduler answers there.") from None
            self.close = opened.pop_all().close

    def workers(self) -> dict[str, float]:
        """Each worker's address and GPUs. If there is no worker, it waits for Dask's connection timeout."""
        deadline = time.monotonic() + self._patience
        with self._explained():
            if not (found := self._present()):
                log.info("Waiting up to %g s for a worker at %s.", self._patience, self._address)
            while not found and time.monotonic() < deadline:
                time.sleep(_SECONDS_BETWEEN_LOOKS)
                found = self._present()
        if not found:
            raise BackendError(
                f"--cluster {self._address}: the scheduler has no workers. Start one with `dask worker`. "
                "Finished outputs are stored. Run the same command to continue."
            )
        return found

    def able(self, gpus: int) -> list[str]:
        """The workers that have enough GPUs for a job, or all workers if the cluster declares no GPUs."""
        workers = self.workers()
        if not (found := _able(workers, gpus)):
            raise UsageError(f"--cluster {self._address}: the model needs {gpus} GPUs, and no worker has that many.")
        return found

    def ask_each(self, workers: Sequence[str], call: Callable[[], T]) -> dict[str, T]:
        """What `call` returns on each of the workers that is still there."""
        with self._explained():
            replies = self._client.run(_aside, call, workers=workers, on_error="return")
            for worker, reply in replies.items():
                if isinstance(reply, Exception) and worker in self._present():
                    raise blamed(worker, reply)
        return {worker: reply for worker, reply in replies.items() if not isinstance(reply, Exception)}

    def tell_all(self, call: Callable[[], None]) -> None:
        """Starts `call` on every worker, and does not wait for it."""
        with suppress(SlmgateError), self._explained():
            self._client.run(_aside, call, wait=False, on_error="ignore")

    def spread(self, lines: Mapping[Any, Sequence[Job]]) -> Generator[tuple[Job, Any], None, None]:
        """Yields each job with its result as it finishes. A worker has one job at a time.

        The jobs in a line need the same model, so a worker stays on its line until the line is empty.
        """
        waiting = {name: deque(jobs) for name, jobs in lines.items()}
        busy: dict[str, tuple[Job, Any]] = {}
        try:
            while busy or any(waiting.values()):
                workers = self.workers()
                for worker in busy.keys() - workers.keys():
                    lost = BackendError(f"Worker {worker} is gone.")
                    _again(busy.pop(worker)[0], waiting[self._lines_held[worker]], lost)
                self._hand_out(waiting, workers, busy)
                for worker in self._finished(busy):
                    job, future = busy[worker]
                    try:
                        result = self._fetch(future, worker)
                    except TimeoutError:
                        continue
                    except BackendError as error:
                        _again(busy.pop(worker)[0], waiting[self._lines_held[worker]], error)
                    else:
                        del busy[worker]
                        yield job, result
        finally:
            for _, future in busy.values():
                future.release()

    def call(self, call: Callable[[], T]) -> T:
        """Runs `call` on whichever worker Dask chooses."""
        future = self._submit(call)
        while True:
            with suppress(TimeoutError):
                result: T = self._fetch(future, "a worker")
                return result
            self.workers()

    def _hand_out(
        self, waiting: dict[Any, deque[Job]], workers: dict[str, float], busy: dict[str, tuple[Job, Any]]
    ) -> None:
        held = self._lines_held
        for worker in sorted(workers.keys() - busy.keys(), key=lambda worker: not waiting.get(held.get(worker))):
            if open_lines := [
                name for name, jobs in waiting.items() if jobs and worker in _able(workers, jobs[0].gpus)
            ]:
                if held.get(worker) not in open_lines:
                    held[worker] = min(open_lines, key=[held[other] for other in busy].count)
                others = {self._prefixes_held.get(other) for other in workers if other != worker}
                job = take_job(waiting[held[worker]], self._prefixes_held.get(worker), others)
                self._prefixes_held[worker] = job.prefix
                resources = {GPU: job.gpus} if workers[worker] else None
                busy[worker] = job, self._submit(job.call, workers=[worker], resources=resources)
        if not busy:
            self.able(min(jobs[0].gpus for jobs in waiting.values() if jobs))

    def _submit(self, call: Callable[[], Any], **placement: Any) -> Any:
        with self._explained():
            return self._client.submit(call, key=f"slmgate-{uuid4().hex}", **placement)

    def _finished(self, busy: dict[str, tuple[Job, Any]]) -> list[str]:
        from distributed import wait

        with self._explained(), self._client.as_current(), suppress(TimeoutError):
            wait([future for _, future in busy.values()], _SECONDS_BETWEEN_LOOKS, "FIRST_COMPLETED")
        return [worker for worker, (_, future) in busy.items() if future.done()]

    def _fetch(self, future: Any, worker: str) -> Any:
        try:
            return self._client.sync(self._client.gather, future, callback_timeout=self._patience)
        except TimeoutError:
            raise
        except Exception as error:
            raise blamed(worker, error) from None

    def _present(self) -> dict[str, float]:
        workers = self._client.sync(self._client.scheduler.identity, n_workers=-1)["workers"]
        return {address: worker["resources"].get(GPU, 0) for address, worker in workers.items()}

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except SlmgateError:
            raise
        except Exception as error:
            if self._client.status == "running" and not isinstance(error, OSError | CancelledError):
                raise
            raise BackendError(
                f"--cluster {self._address}: the scheduler is gone. Finished outputs are stored. "
                "Run the same command to continue."
            ) from None


class _Calls(ThreadPoolExecutor):
    """Dask's own executor would wait for ever once the last worker has gone."""

    def __init__(self, cluster: Workers) -> None:
        super().__init__(_CALLS_AT_ONCE)
        self._cluster = cluster

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return super().submit(self._cluster.call, partial(fn, *args, **kwargs))


@contextmanager
def cluster_executor(address: str) -> Iterator[Executor]:
    with closing(Workers(address)) as cluster:
        cluster.workers()
        calls = _Calls(cluster)
        try:
            yield calls
        finally:
            calls.shutdown(wait=False, cancel_futures=True)


def take_job(line: deque[Job], own: Hashable, others: set[Hashable]) -> Job:
    """The next job with the worker's own prefix, or else with one that no other worker has.

    A worker shares another's prefix only when it would otherwise be idle. It then starts from the far end.
    """
    preferred = chain((job for job in line if job.prefix == own), (job for job in line if job.prefix not in others))
    line.remove(job := next(preferred, line[-1]))
    return job


def _able(workers: dict[str, float], gpus: int) -> list[str]:
    return [worker for worker, has in workers.items() if has >= gpus] if any(workers.values()) else list(workers)


def _again(job: Job, line: deque[Job], error: BackendError) -> None:
    """A crashed runtime is retried too, because a worker that is being stopped loses its runtime first."""
    job.failures += 1
    if job.failures == _TRIES:
        raise error
    log.warning("%s Its batch will be run again.", str(error).partition(". ")[0].rstrip(".") + ".")
    line.append(job)


def blamed(worker: str, error: Exception) -> SlmgateError:
    if isinstance(error, SlmgateError):
        return type(error)(f"On {worker}: {error}")
    if isinstance(error, ImportError):
        return UsageError(f"On {worker}: {error}. The scheduler and every worker need slmgate installed.")
    return BackendError(f"On {worker}: {type(error).__name__}: {error}")


async def _aside(call: Callable[[], T]) -> T:
    """Keeps a worker's event loop free, so that its heartbeats go on."""
    import asyncio

    return await asyncio.to_thread(call)


_WORTH_SHARING = 64  # Characters. A shorter common beginning saves too little to matter.


class Batch(NamedTuple):
    """The places of some requests. Batches with the same `prefix` number share a beginning that others lack."""

    places: list[int]
    prefix: int


def batches(requests: Sequence[Request], size: int) -> Iterator[Batch]:
    """Sorts the prompts, and ends each batch where two neighbours have the least in common.

    Args:
        requests: Requests of any kind.
        size: The most requests in a batch. All batches but the last are more than half full.
    """
    prompts = list(map(_prompt, requests))
    order = sorted(range(len(requests)), key=prompts.__getitem__)
    common = [Prefix.similarity(prompts[a], prompts[b]) for a, b in pairwise(order)]
    by_all = min(common, default=0)
    # For each place in `order`, how much it shares with the one before it, beyond what all prompts share.
    shared = [0, *((length - by_all) // _WORTH_SHARING for length in common), 0]
    start = prefix = 0
    while start < len(order):
        ends = range(start + size, start + size // 2, -1)
        end = len(order) if ends[0] >= len(order) else min(ends, key=shared.__getitem__)
        prefix += not shared[start]
        yield Batch(order[start:end], prefix)
        start = end


def _prompt(request: Request) -> str:
    """The parts of a prompt, in about the order in which a model reads them."""
    first = request.continuations[0] if request.continuations else None
    parts = [first.messages, first.context] if first else [request.tools, request.messages]
    return msgspec.json.encode(parts).decode()
