"""From requests to tokens, for all loaded models. A request gives the same tokens in each runtime, and is never cut."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from slmgate.backends.base import RenderedPrompt
from slmgate.backends.embedded.backend import PLAIN_TEMPLATE
from slmgate.backends.embedded.engine import Vocabulary
from slmgate.backends.templates import opens_thinking, render_chat
from slmgate.errors import DataError
from slmgate.records import Generation, Identity, Request

# With unlimited white space, a small model can fill its whole token limit with it.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class CheckpointVocabulary:
    """The tokens of a checkpoint.

    Args:
        tokenizer: The checkpoint's tokenizer.
        ends: The `eos_token_id` of its generation config.
        logits_width: How many logits the model gives, if that is more than the tokenizer has tokens.
    """

    adds_bos_to_chats = False

    def __init__(self, tokenizer: Any, ends: int | list[int] | None, logits_width: int = 0) -> None:
        self._tokenizer = tokenizer
        self._logits_width = logits_width
        self.bos_token: int | None = tokenizer.bos_token_id
        self.adds_bos: bool = tokenizer.encode("a")[0] == self.bos_token
        stops = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
        self.stop_tokens: set[int] = {token for token in stops if token is not None}
        self.special_tokens: dict[str, str] = dict(tokenizer.special_tokens_map)

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def grammar_tokenizer(self) -> Any:
        from llguidance.hf import from_tokenizer

        return from_tokenizer(self._tokenizer, max(len(self._tokenizer), self._logits_width), sorted(self.stop_tokens))


class ModelVocabulary(CheckpointVocabulary):
    """The vocabulary of a transformers model that is loaded."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        width = getattr(model.get_output_embeddings(), "out_features", 0)
        super().__init__(tokenizer, model.generation_config.eos_token_id, width)
        self._model = model


def hide_torch() -> None:
    """For a worker only. transformers imports torch if it can, which would count as the runtime's time and memory."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:
        raise DataError(f"{folder}: transformers cannot load the tokenizer: {error!s:.300}") from None


@dataclass
class Prompted:
    """A request with its prompt. `room` is the most tokens that its answer may have."""

    index: int
    request: Request
    prompt: list[int]
    room: int


class Prompter(ABC):
    def __init__(self, vocabulary: Vocabulary, identity: Identity, load_seconds: float) -> None:
        self.identity = identity
        self._vocabulary = vocabulary
        self._load_seconds = load_seconds
        self._context: int = identity.settings["context"]

    @abstractmethod
    def _complete(self, jobs: Sequence[Prompted]) -> Iterator[tuple[Prompted, Generation]]:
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
        if request.tools and self.identity.tool_template:
            template = self.identity.tool_template
        text = render_chat(template, request, self.identity.template_args, vocabulary.special_tokens)
        if not (tokens := self.tokenize(text, add_bos=vocabulary.adds_bos_to_chats or template == PLAIN_TEMPLATE)):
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

    def _job(self, index: int, request: Request, prompt: RenderedPrompt) -> Prompted | None:
        tokens = prompt.tokens or []
        room = self._room(request, len(tokens))
        return Prompted(index, request, tokens, room) if room > 0 else None

    def _room(self, request: Request, prompt_tokens: int) -> int:
        return min(request.decoding.max_tokens, self._context - prompt_tokens)

    def _penalty(self, request: Request) -> float:
        return float(request.decoding.repetition_penalty or self.identity.settings.get("repetition_penalty", 1))
