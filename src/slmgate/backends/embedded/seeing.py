"""Runs a checkpoint on images: in batches where its architecture allows that, and else one request at a time."""

import copy
import hashlib
import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch

from slmgate.backends.base import RenderedPrompt, Timing
from slmgate.backends.checkpoint import Checkpoint
from slmgate.backends.embedded.decoder import Decoder, Loaded
from slmgate.backends.embedded.engine import Logits
from slmgate.backends.embedded.processor import Processor
from slmgate.backends.embedded.prompter import Prompted
from slmgate.backends.embedded.torch_engine import OwnGenerate, load, load_model, prepare
from slmgate.errors import ConfigError, UsageError
from slmgate.files.images import is_image, parts_in, shows_images
from slmgate.records import Generation, Identity, Request

# These read an image's vectors exactly as they read words. Others change the attention or the positions for an image.
# Each is tested against its own `generate`.
BATCHED_TYPES = ("idefics3", "llava", "smolvlm")
_TOKENS_PER_IMAGE = 2**24  # More than any vocabulary or context has.


def load_seeing(checkpoint: Checkpoint, identity: Identity, keep_base: bool = False) -> object:
    """Loads a checkpoint that has an image processor. With `keep_base`, its base stays for the next adapter."""
    if checkpoint.config.get("model_type") not in BATCHED_TYPES:
        return TextUntilShown(checkpoint, identity, keep_base)
    started = time.perf_counter()
    model, tokenizer = load_model(checkpoint, identity, keep_base=keep_base, sees=True)
    processor = Processor(checkpoint, identity, model, tokenizer)
    if isinstance(text := prepare(model, tokenizer, identity, started=started), Loaded):
        return InBatches(text, processor)
    return OneByOne(processor, started)


class InBatches(Loaded):
    """Each of an image's vectors gets a token number above the vocabulary, so the engine runs it like any text.

    Questions that start with the same image thus share a prefix. An image is encoded when the engine first reads it.
    """

    def __init__(self, text: Loaded, processor: Processor) -> None:
        super().__init__(text.engine, text.identity, text.seconds_to_load(), text.method(), torch.OutOfMemoryError)
        self._processor = processor
        self._numbers: dict[bytes, int] = {}  # by the hash of a request's images
        self._showing: dict[int, Request] = {}
        self._vectors: dict[int, Any] = {}
        embedding = processor.model.get_input_embeddings()
        embedding.forward = partial(self._embed, embedding.forward)

    def render(self, request: Request) -> RenderedPrompt:
        if not shows_images(request):
            return super().render(request)
        return self._processor.prompt(request, self._processor.tensors(request), self._vocabulary)

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Generation]]:
        self._showing, self._vectors = {}, {}
        return super().generate(requests)

    def time(self, request: Request, cold: bool) -> Timing | None:
        self._showing, self._vectors = {}, {}
        return super().time(request, cold)

    def likelihoods(self, requests: Sequence[Request]) -> Iterator[tuple[int, Generation]]:
        return super().likelihoods(_of_text(requests))

    def _job(self, index: int, request: Request, prompt: RenderedPrompt) -> Prompted | None:
        if (job := super()._job(index, request, prompt)) and shows_images(request):
            urls = " ".join(part["image_url"]["url"] for part in parts_in(request.messages) if is_image(part))
            number = self._numbers.setdefault(hashlib.sha256(urls.encode()).digest(), len(self._numbers) + 1)
            self._showing[number], own = request, count(number * _TOKENS_PER_IMAGE)
            job.prompt = [next(own) if token == self._processor.mark else token for token in job.prompt]
        return job

    def _embed(self, words: Any, tokens: Any) -> Any:
        numbers, places = tokens // _TOKENS_PER_IMAGE, tokens % _TOKENS_PER_IMAGE
        rows = words(tokens.masked_fill(numbers > 0, 0))
        for number in numbers[numbers > 0].unique().tolist():
            rows[numbers == number] = self._encoded(number)[places[numbers == number]].to(rows.dtype)
        return rows

    def _encoded(self, number: int) -> Any:
        if number not in self._vectors:
            tensors = self._processor.tensors(request := self._showing[number])
            pixels = {name: value for name, value in tensors.items() if name.startswith("pixel_")}
            found = self._processor.model.get_image_features(**pixels, return_dict=True).pooler_output
            vectors = torch.cat([one.flatten(0, -2) for one in found])
            if len(vectors) != (places := int((tensors["input_ids"] == self._processor.mark).sum())):
                raise ConfigError(
                    f"The processor makes room for {places} image tokens in example {request.example!r}, "
                    f"and the model gives {len(vectors)}. Use the processor that was saved with this model."
                )
            self._vectors[number] = vectors
        return self._vectors[number]


class TextUntilShown:
    """Text runs on the faster engines, which load no image encoder. The first image loads the whole model."""

    def __init__(self, checkpoint: Checkpoint, identity: Identity, keep_base: bool = False) -> None:
        self._checkpoint, self._identity = checkpoint, identity
        self._decoder: Decoder | None = load(checkpoint, identity, keep_base)

    def method(self) -> str:
        assert self._decoder
        return f"on text {self._decoder.method()}, and on images through its own `generate`"

    def __getattr__(self, method: str) -> Any:
        def call(*arguments: Any) -> Any:
            requests = [one for value in arguments for one in (value if isinstance(value, list) else [value])]
            shown = any(isinstance(one, Request) and shows_images(one) for one in requests)
            if self._decoder is None or (shown and not isinstance(self._decoder, OneByOne)):
                self._decoder, started = None, time.perf_counter()  # Its memory is freed first.
                model, tokenizer = load_model(self._checkpoint, self._identity, sees=True)
                self._decoder = OneByOne(Processor(self._checkpoint, self._identity, model, tokenizer), started)
            return getattr(self._decoder, method)(*arguments)

        return call


class OneByOne(OwnGenerate):
    """Answers one request at a time through the model's `generate`, so that only one request's pixels are in memory."""

    def __init__(self, processor: Processor, started: float) -> None:
        model = processor.model
        super().__init__(model, processor.tokenizer, processor.identity, time.perf_counter() - started)
        self._processor = processor
        self._shown: Any = None  # the processor's tensors for the request that was rendered last
        self._encoded: list[Any] = []  # the image encoder's last arguments and result
        encoder = model.get_encoder("image")  # It is the whole model where transformers finds none.
        if model.get_input_embeddings() not in encoder.modules():
            self._remember_last_call(encoder)

    def _remember_last_call(self, encoder: Any) -> None:
        """Encoding takes most of the time, and the questions about one image come one after another."""
        forward = encoder.forward

        def remembering(*arguments: Any, **options: Any) -> Any:
            given = [*arguments, *options, *options.values()]
            if not self._encoded or len(given) != len(self._encoded[0]) or not all(map(_same, given, self._encoded[0])):
                self._encoded = [given, forward(*arguments, **options)]
            return copy.deepcopy(self._encoded[1])

        encoder.forward = remembering

    def render(self, request: Request) -> RenderedPrompt:
        self._shown = None
        if not shows_images(request):
            return super().render(request)
        self._shown = self._processor.tensors(request)
        return self._processor.prompt(request, self._shown, self._vocabulary)

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Generation]]:
        for index, request in enumerate(requests):
            for _, generation in super().generate([request]):
                yield index, generation

    def time(self, request: Request, cold: bool) -> Timing | None:
        self._encoded = []
        return super().time(request, cold)

    def likelihoods(self, requests: Sequence[Request]) -> Iterator[tuple[int, Generation]]:
        self._shown = None
        return super().likelihoods(_of_text(requests))

    def log_probabilities(self, tokens: list[int], start: int) -> Logits:
        self._shown = None
        return super().log_probabilities(tokens, start)

    def _inputs(self, prompts: Sequence[list[int]]) -> dict[str, Any]:
        return super()._inputs(prompts) if self._shown is None else dict(self._shown)


def _of_text(requests: Sequence[Request]) -> Sequence[Request]:
    if showing := next(filter(shows_images, requests), None):
        raise UsageError(f"Example {showing.example!r} has an image, so `choose` cannot apply. Let it generate.")
    return requests


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor):
        return isinstance(other, torch.Tensor) and bool(torch.equal(one, other))
    return isinstance(one, str | int | float | None) and type(one) is type(other) and one == other
