"""Runs a checkpoint on images, through its own processor and its own `generate`."""

import base64
import copy
import io
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from PIL import Image

from slmgate.backends.base import RenderedPrompt, Timing
from slmgate.backends.checkpoint import Checkpoint
from slmgate.backends.embedded.decoder import Decoder
from slmgate.backends.embedded.engine import Logits
from slmgate.backends.embedded.torch_engine import OwnGenerate, load
from slmgate.backends.embedded.torch_model import explained, load_checkpoint
from slmgate.backends.messages import normalize, normalize_tools, text_of_part, unreadable_part
from slmgate.errors import ConfigError, UsageError
from slmgate.files.images import is_image, shows_images
from slmgate.records import Generation, Identity, Request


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
            if self._decoder is None or (shown and not isinstance(self._decoder, Seeing)):
                self._decoder = None  # Its memory is freed first.
                self._decoder = Seeing(self._checkpoint, self._identity)
            return getattr(self._decoder, method)(*arguments)

        return call


class Seeing(OwnGenerate):
    """Answers one request at a time, so that only one request's pixels are in memory."""

    def __init__(self, checkpoint: Checkpoint, identity: Identity) -> None:
        settings, started = identity.settings, time.perf_counter()
        trust = {"trust_remote_code": settings["trust_remote_code"]}
        model, tokenizer = load_checkpoint(checkpoint, dtype=settings["dtype"], sees=True, **trust)
        with explained(checkpoint):
            processor = transformers.AutoProcessor.from_pretrained(checkpoint.processor, local_files_only=True, **trust)
        own, changes = processor.image_processor.to_dict(), settings["processor"]["settings"]
        if unknown := changes.keys() - own.keys():
            raise ConfigError(f"The model's `processor` has no setting {min(unknown)!r}. It has: {', '.join(own)}.")
        processor.image_processor = processor.image_processor.from_dict(own | changes)
        processor.tokenizer = tokenizer
        super().__init__(model.to(settings["device"]), tokenizer, identity, time.perf_counter() - started)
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
        messages = [turn | {"content": _parts(turn["content"], request)} for turn in normalize(request.messages)]
        template = (request.tools and self.identity.tool_template) or self.identity.chat_template
        options = {"add_generation_prompt": True, "tools": normalize_tools(request.tools), "chat_template": template}
        options |= self.identity.template_args
        try:
            shown = self._processor.apply_chat_template(
                messages, tokenize=True, return_dict=True, return_tensors="pt", **options
            )
            text = self._processor.apply_chat_template(messages, **options)
        except Exception as error:
            raise ConfigError(f"The model's processor fails on example {request.example!r}: {error!s:.300}") from None
        tokens, vocabulary = shown["input_ids"][0].tolist(), self._vocabulary
        if (mark := getattr(self._model.config, "image_token_id", None)) is not None and mark not in tokens:
            raise ConfigError(f"The chat template leaves the image out of the prompt of example {request.example!r}.")
        self._shown = shown.to(self._model.device, self._model.dtype)
        return RenderedPrompt(text, tokens, len(tokens), vocabulary.bos_token, sorted(vocabulary.stop_tokens))

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Generation]]:
        for index, request in enumerate(requests):
            for _, generation in super().generate([request]):
                yield index, generation

    def time(self, request: Request, cold: bool) -> Timing | None:
        self._encoded = []
        return super().time(request, cold)

    def likelihoods(self, requests: Sequence[Request]) -> Iterator[tuple[int, Generation]]:
        if showing := next(filter(shows_images, requests), None):
            raise UsageError(f"Example {showing.example!r} has an image, so `choose` cannot apply. Let it generate.")
        self._shown = None
        return super().likelihoods(requests)

    def log_probabilities(self, tokens: list[int], start: int) -> Logits:
        self._shown = None
        return super().log_probabilities(tokens, start)

    def _inputs(self, prompts: Sequence[list[int]]) -> dict[str, Any]:
        return super()._inputs(prompts) if self._shown is None else dict(self._shown)


def _parts(content: str | list[Any], request: Request) -> list[dict[str, Any]]:
    parts = []
    for part in [content] if isinstance(content, str) else content:
        if is_image(part):
            parts.append({"type": "image", "image": _opened(part)})
        elif (text := text_of_part(part)) is not None:
            parts.append({"type": "text", "text": text})
        else:
            raise unreadable_part(request, part, "a checkpoint")
    return parts


def _opened(part: Any) -> Any:
    """Given a text, the processor would also fetch a URL."""
    return Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2])))


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor):
        return isinstance(other, torch.Tensor) and bool(torch.equal(one, other))
    return isinstance(one, str | int | float | None) and type(one) is type(other) and one == other
