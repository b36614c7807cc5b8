"""A model as the runner sees it: a pinned backend whose outputs go through the store."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import closing
from copy import copy
from functools import cache, cached_property
from typing import Any, Self

from msgspec.structs import replace

from slmgate.backends.base import Answers, Backend, KnowsItsInputs, Traits, traits_of
from slmgate.backends.embedded.backend import PLAIN_TEMPLATE, Embedded
from slmgate.backends.likelihoods import answer_any, gives_likelihoods
from slmgate.backends.machine import this_machine
from slmgate.backends.messages import is_plain
from slmgate.backends.openai import OpenAI
from slmgate.config.spec import ModelSpec
from slmgate.errors import UsageError
from slmgate.files.images import shows_images
from slmgate.hashing import generation_key, hashed
from slmgate.progress import track
from slmgate.records import Example, Generation, Hardware, Identity, Prompting, Request, digest
from slmgate.runs.prompts import build_prompting, build_requests
from slmgate.runs.replay import Recorded
from slmgate.runs.tasks import Task
from slmgate.settings import Place
from slmgate.store.store import Store

OpenBackend = Callable[[ModelSpec, Place], Backend]


def generation_keys(identity: Identity, requests: Sequence[Request]) -> list[str]:
    """The key under which the store keeps this model's answer to each request."""

    @cache
    def model(has_tools: bool, has_images: bool, kind: str) -> str:
        """What cannot change the answer to such a request stays out of its key."""
        settings = dict(identity.settings)
        if can_see and not has_images:
            settings.pop("processor", None)
        if kind == "likelihood":
            settings.pop("repetition_penalty", None)
        return replace(identity, settings=settings, tool_template=identity.tool_template if has_tools else None).sha256

    can_see = "processor" in identity.settings
    return [
        generation_key(model(bool(one.tools), can_see and shows_images(one), one.kind), one, _selectors(identity, one))
        for one in requests
    ]


def _selectors(identity: Identity, request: Request) -> list[str]:
    selectors = [getattr(request, field) for field in identity.answers_by]
    # Format 1 gave such messages to the template as they were, so its outputs for them answered a garbled prompt.
    return [*selectors, "normalized"] if identity.chat_template and not is_plain(request.messages) else selectors


class Model:
    def __init__(
        self, name: str, spec: ModelSpec, place: Place, store: Store, open_backend: OpenBackend, *, resume: bool = False
    ) -> None:
        self.name = name
        self.spec = spec
        self.place = place
        self.backend = open_backend(spec, place)
        self.generated = 0
        self._store = store
        self._open_backend = open_backend
        self._resume = resume
        self._ahead: set[str] = set()
        self._server: str | None = None
        self.promoted_as: str | None = None
        self._promptings: dict[str, Prompting] = {}
        self._built: dict[Task, Prompting] = {}

    @cached_property
    def identity(self) -> Identity:
        identity = self.backend.identity()
        if identity.pinned == "unpinned" and not self.spec.unpinned:
            raise UsageError(
                f"{self.name}: it does not report which weights it serves. Name them with `weights:` in the config, "
                "or accept that with `unpinned: true` or --allow-unpinned."
            )
        if isinstance(self.backend, Recorded) and (exact := self.backend.earlier_identity()) != identity:
            # Stored runs and the ledger may know a file with CRLF line ends by the hash of its exact bytes.
            known = (run.manifest.model for run in self._store.headers() if run.manifest)
            return exact if exact in known else identity
        if identity.pinned == "verified" or identity.attempt:
            return identity
        self._server = digest([hashed(identity), self.name, self.spec.source, self.spec.options.get("name")])
        earlier = self._store.last_attempt(self._server) if self._resume else None
        return replace(identity, attempt=earlier or uuid.uuid4().hex[:16])

    @property
    def traits(self) -> Traits:
        return traits_of(self.identity.backend)

    @property
    def hardware(self) -> Hardware | None:
        """What the model runs on. A remote server, a cluster or a user's own program does not say."""
        is_here = isinstance(self.backend, Embedded) or (isinstance(self.backend, OpenAI) and self.backend.is_here)
        return this_machine().hardware if is_here else self.identity.hardware

    @property
    def live(self) -> "Model | None":
        """The model that can be asked new questions: this one, unless it is known only by its stored outputs."""
        return self

    def as_promoted(self, fingerprint: str, promptings: dict[str, Prompting]) -> Self:
        """This model with the prompts that it was promoted with, whatever the config says today."""
        promoted = copy(self)
        promoted.promoted_as, promoted._promptings = fingerprint, promptings
        return promoted

    def prompting(self, task: Task) -> Prompting:
        if task.name in self._promptings:
            return self._promptings[task.name]
        if task not in self._built:
            changes, place = self.spec.tasks.get(task.name, {}), self.place / "tasks" / task.name
            self._built[task] = self._with_delimiter(build_prompting(task, changes, place))
        return self._built[task]

    def _with_delimiter(self, prompting: Prompting) -> Prompting:
        """A plain prompt ends with its last word, so a space goes before each choice."""
        if prompting.choose and prompting.choose.delimiter is None and self.identity.chat_template == PLAIN_TEMPLATE:
            return replace(prompting, choose=replace(prompting.choose, delimiter=" "))
        return prompting

    def check(self, task: Task) -> None:
        """Raises what is wrong with this model's prompt for a task, or with its backend for that prompt."""
        prompting = self.prompting(task)
        build_requests(prompting, task, task.examples[:1])
        if prompting.choose and not gives_likelihoods(self.backend):
            raise UsageError(
                f"{task.name} chooses its answers by likelihood, and {self.name} cannot give likelihoods through the "
                f"{self.identity.backend} backend. Use its checkpoint or GGUF file, or let it generate by setting "
                f"`tasks: {{{task.name}: {{choose: null}}}}` for this model."
            )
        if task.spec.confidence and self.traits.replays:
            raise UsageError(
                f"{task.name} measures `confidence`, and {self.name} holds only texts, with no log-probabilities. "
                "Run the model itself, or remove `confidence` from the task."
            )

    def requests(self, task: Task, examples: Sequence[Example]) -> list[Request]:
        return build_requests(self.prompting(task), task, examples)

    def other_questions(self, task: Task, examples: Sequence[Example]) -> dict[str, str]:
        """The ids of the examples whose recorded answer is for another question, each with the cause."""
        if not isinstance(self.backend, KnowsItsInputs):
            return {}
        return self.backend.other_questions(task.name, examples, task.dataset.examples)

    def generate(self, requests: Sequence[Request], *, quiet: bool = False, purpose: str = "") -> list[Generation]:
        """Generates only the outputs that are not stored, and commits each one as it arrives."""
        keys = generation_keys(self.identity, requests)
        found = self._store.generations(keys)
        missing = {key: request for key, request in zip(keys, requests, strict=True) if key not in found}
        if missing:
            asked = list(missing)
            with closing(self._answers(list(missing.values()), quiet, purpose)) as answers:
                for index, answer in answers:
                    key = asked[index]
                    found[key] = answer if answer.failed else self._keep(key, answer)
        generations = [found.get(key) or _UNANSWERED for key in keys]
        self.generated += sum(key in missing or key in self._ahead for key in keys)
        self._ahead.difference_update(keys)
        return generations

    def unanswered(self, requests: Sequence[Request]) -> dict[str, Request]:
        """The requests that the store lacks, by key."""
        keys = generation_keys(self.identity, requests)
        found = self._store.generations(keys)
        return {key: request for key, request in zip(keys, requests, strict=True) if key not in found}

    def keep_ahead(self, key: str, answer: Generation) -> None:
        """Stores an answer before `generate` asks for it. It then counts as generated, and not as reused."""
        if not answer.failed:
            self._keep(key, answer)
            self._ahead.add(key)

    def ask(self, requests: Sequence[Request], *, purpose: str = "") -> list[Generation]:
        """New answers that bypass the store."""
        answers = dict(self._answers(requests, len(requests) < 2, purpose)) if requests else {}
        return [answers.get(index, _UNANSWERED) for index in range(len(requests))]

    def with_options(self, **options: Any) -> "Model":
        """The same model under other settings of its backend. The caller closes it."""
        spec = replace(self.spec, options=self.spec.options | options)
        return Model(self.name, spec, self.place, self._store, self._open_backend, resume=self._resume)

    def close(self) -> None:
        self.backend.close()

    def _keep(self, key: str, answer: Generation) -> Generation:
        # An attempt replaces the last one only once it has an output, so --resume still finds those of the last.
        if self._server and self.identity.attempt:
            self._store.keep_attempt(self._server, self.identity.attempt)
            self._server = None
        return self._store.add_generation(key, answer)

    def _answers(self, requests: Sequence[Request], quiet: bool, purpose: str) -> Answers:
        label = " on ".join(filter(None, [self.name, requests[0].task])) + (f" ({purpose})" if purpose else "")
        with closing(answer_any(self.backend, requests)) as answers:
            yield from answers if quiet else track(answers, label, len(requests))


_UNANSWERED = Generation.failure("the backend gave no answer")
