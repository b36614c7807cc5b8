"""Embedded backends whose work is done by a cluster's workers, one model or several at once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar
from urllib.parse import urlsplit

from msgspec.structs import replace

from slmgate.backends.base import Answers, Backend, BackendSettings, GivesLogits, RenderedPrompt
from slmgate.backends.embedded.backend import Embedded
from slmgate.config.spec import ModelSpec
from slmgate.errors import UsageError
from slmgate.files.images import with_images
from slmgate.progress import log, track
from slmgate.records import Identity, Request
from slmgate.runs.model import Model
from slmgate.runs.tasks import Task
from slmgate.runs.workers.client import Job, Workers, batches, blamed
from slmgate.runs.workers.worker import Pinning, WorkOrder, perform, prove, release
from slmgate.settings import Place

if TYPE_CHECKING:
    from slmgate.backends.embedded.engine import Logits


class OnWorkers:
    """Speed and memory are still measured here, by `local`."""

    Settings: ClassVar[type[BackendSettings]] = BackendSettings

    def __init__(self, cluster: Workers, local: Embedded, spec: ModelSpec, place: Place) -> None:
        self._cluster = cluster
        self._local = local
        self._spec = spec
        self._place = replace(place, file=place.file and place.file.absolute())
        self._used = False
        self.load, self.process_id, self.time = local.load, local.process_id, local.time
        self.file_bytes = local.file_bytes

    @cached_property
    def _order(self) -> WorkOrder:
        """Checks that the workers have the caller's files and package versions, and all have the same hardware."""
        own = _portable(Pinning.of(self._local.identity()))
        proofs: dict[str, Pinning] = {}
        while not proofs:
            workers = self._cluster.able(self._local.gpus)
            proofs = self._cluster.ask_each(workers, partial(prove, self._spec, self._place))
        threads = min(proof.identity.settings["threads"] for proof in proofs.values())
        first = min(proofs)
        agreed = _with_threads(proofs[first], threads)
        for worker, proof in proofs.items():
            try:
                _portable(proof).require(own, "this machine's")
                _with_threads(proof, threads).require(agreed, f"that on {first}")
            except UsageError as error:
                raise blamed(worker, error) from None
        spec = replace(self._spec, options=self._spec.options | {"threads": threads})
        hosts = {urlsplit(worker).hostname for worker in proofs}
        return WorkOrder(spec, self._place, agreed, crowded=len(hosts) < len(proofs))

    def identity(self) -> Identity:
        return self._order.proof.identity

    @cached_property
    def line(self) -> str:
        return self.identity().sha256

    def jobs(self, requests: Sequence[Request]) -> Iterator[tuple[Job, list[int]]]:
        """Each batch with the places of its requests, which are of one kind. The workers do not affect the batches."""
        call = object()
        for places, prefix in batches(requests, self.identity().settings["concurrency"]):
            method = "generate" if requests[0].kind == "generate" else "likelihoods"
            job = self._job(method, [requests[place] for place in places])
            job.prefix = call, prefix
            yield job, places

    def generate(self, requests: Sequence[Request]) -> Answers:
        places = dict(self.jobs(requests))
        with closing(self._cluster.spread({self.line: list(places)})) as finished:
            for job, answers in finished:
                yield from ((places[job][index], answer) for index, answer in answers)

    def close(self) -> None:
        self._local.close()
        if self._used:
            self._cluster.tell_all(partial(release, self.identity()))
        self._used = False

    def render(self, request: Request) -> RenderedPrompt:
        rendered: RenderedPrompt = self._call("render", request)
        return rendered

    def context_size(self) -> int:
        return int(self.identity().settings["context"])

    def _job(self, method: str, *arguments: object, **keywords: object) -> Job:
        if not self._used:
            identity = self.identity()
            source, device = self._spec.source, identity.settings["device"]
            log.info("Loading %s with %s on the workers' %s.", source, identity.backend, device)
        self._used = True
        return Job(partial(perform, self._order, method, *arguments, **keywords), self._local.gpus)

    def _call(self, method: str, *arguments: object, **keywords: object) -> Any:
        ((_, result),) = self._cluster.spread({self.line: [self._job(method, *arguments, **keywords)]})
        return result


class _WithLogits(OnWorkers):
    def likelihoods(self, requests: Sequence[Request]) -> Answers:
        return self.generate(requests)

    def tokenize(self, text: str, *, add_bos: bool = False) -> list[int]:
        return list(self._call("tokenize", text, add_bos=add_bos))

    def log_probabilities(self, tokens: list[int], start: int) -> Logits:
        rows: Logits = self._call("log_probabilities", tokens, start)
        return rows


def on_cluster(cluster: Workers, backend: Backend, spec: ModelSpec, place: Place) -> Backend:
    """Servers, commands and recorded outputs are called from this machine, so that no API key goes to the cluster."""
    if not isinstance(backend, Embedded):
        log.info(
            "--cluster does not apply to the %s backend, so its requests are sent from this machine.", spec.backend
        )
        return backend
    return (_WithLogits if isinstance(backend, GivesLogits) else OnWorkers)(cluster, backend, spec, place)


def _with_threads(proof: Pinning, threads: int) -> Pinning:
    return replace(proof, identity=replace(proof.identity, settings=proof.identity.settings | {"threads": threads}))


def _portable(proof: Pinning) -> Pinning:
    """Leaves out what depends on the hardware: the resolved settings, and a build label such as `+cpu`."""
    releases = {package: version.partition("+")[0] for package, version in proof.identity.runtime.items()}
    return replace(proof, identity=replace(proof.identity, runtime=releases, settings={}))


def generate_together(cluster: Workers, models: Sequence[Model], tasks: Sequence[Task]) -> None:
    """Generates and stores the models' missing outputs, in the same batches as each model would use alone."""
    lines: dict[str, list[Job]] = defaultdict(list)
    owners: dict[Job, tuple[Model, list[str]]] = {}
    total = 0
    for model in models:
        if isinstance(backend := model.backend, OnWorkers):
            for task in tasks:
                missing = model.unanswered(model.requests(task, task.examples))
                keys = list(missing)
                total += len(keys)
                for job, places in backend.jobs(list(map(with_images, missing.values()))):
                    lines[backend.line].append(job)
                    owners[job] = model, [keys[place] for place in places]

    def kept() -> Iterator[None]:
        with closing(cluster.spread(lines)) as finished:
            for job, answers in finished:
                model, keys = owners[job]
                for index, answer in answers:
                    model.keep_ahead(keys[index], answer)
                    yield None

    if total:
        for _ in track(kept(), "On the cluster", total):
            pass
