"""Prompt handling shared by all loaded models. A request gives the same tokens in each runtime, and is never cut."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from slmgate.backends.base import RenderedPrompt
from slmgate.backends.embedded.batching import Job
from slmgate.backends.embedded.engine import Vocabulary
from slmgate.backends.templates import opens_thinking, render_chat
from slmgate.errors import DataError
from slmgate.records import Generation, Identity, Request


class Prompter(ABC):
    def __init__(self, vocabulary: Vocabulary, identity: Identity, load_seconds: float) -> None:
        self.identity = identity
        self._vocabulary = vocabulary
        self._load_seconds = load_seconds
        self._context: int = identity.settings["context"]

    @abstractmethod
    def _complete(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Generation]]:
        """Yields each job as it finishes."""

    def method(self) -> str:
        """How the model is run, in a few words for the log, where a backend has more than one way."""
        return ""

    def seconds_to_load(self) -> float:
        return self._load_seconds

    def tokenize(self, text: str, add_bos: bool = False) -> list[int]:
        """With `add_bos`, the tokenizer's BOS is added unless the text already starts with it."""
        tokens, bos = self._vocabulary.encode(text), self._vocabulary.bos_token
        lacks_bos = add_bos and self._vocabulary.adds_bos and tokens[:1] != [bos]
        return [bos, *tokens] if lacks_bos and bos is not None else tokens

    def render(self, request: Request) -> RenderedPrompt:
        template, vocabulary = self.identity.chat_template or "", self._vocabulary
        text = render_chat(template, request, self.identity.template_args, vocabulary.special_tokens)
        if not (tokens := self.tokenize(text, add_bos=True)):
            raise DataError(f"Example {request.example!r} gives an empty prompt.")
        return RenderedPrompt(text, tokens, len(tokens), vocabulary.bos_token, sorted(vocabulary.stop_tokens))

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Generation]]:
        jobs, thinking = [], set()
        for index, request in enumerate(requests):
            prompt = self.render(request)
            if job := self._job(index, request, prompt):
                jobs.append(job)
            else:
                error = f"the prompt has {prompt.token_count} tokens, and the context holds {self._context}"
                yield index, Generation("", "context_overflow", prompt.token_count, 0, error=error)
            if opens_thinking(prompt.text or ""):
                thinking.add(index)
        for job, generation in self._complete(jobs) if jobs else ():
            yield job.index, replace(generation, prompt_tokens=len(job.prompt), thinking=job.index in thinking)

    def _job(self, index: int, request: Request, prompt: RenderedPrompt) -> Job | None:
        tokens = prompt.tokens or []
        room = self._room(request, len(tokens))
        return Job(index, request, tokens, room) if room > 0 else None

    def _room(self, request: Request, prompt_tokens: int) -> int:
        return min(request.decoding.max_tokens, self._context - prompt_tokens)
