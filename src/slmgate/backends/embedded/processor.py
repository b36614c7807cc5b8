"""Turns a request with images into a checkpoint's inputs, through the checkpoint's own processor."""

import base64
import io
from functools import cached_property
from typing import Any

import transformers
from PIL import Image

from slmgate.backends.base import RenderedPrompt
from slmgate.backends.checkpoint import Checkpoint
from slmgate.backends.embedded.engine import Vocabulary
from slmgate.backends.embedded.torch_model import explained
from slmgate.backends.messages import normalize, normalize_tools, text_of_part, unreadable_part
from slmgate.errors import ConfigError
from slmgate.files.images import is_image
from slmgate.records import Identity, Request


class Processor:
    """It is loaded for the first image. `mark` is the token that stands for each of an image's vectors."""

    def __init__(self, checkpoint: Checkpoint, identity: Identity, model: Any, tokenizer: Any) -> None:
        self._checkpoint, self.identity, self.model, self.tokenizer = checkpoint, identity, model, tokenizer
        self.mark: int | None = getattr(model.config, "image_token_id", None)

    @cached_property
    def _own(self) -> Any:
        settings = self.identity.settings
        with explained(self._checkpoint):
            processor = transformers.AutoProcessor.from_pretrained(
                self._checkpoint.processor, local_files_only=True, trust_remote_code=settings["trust_remote_code"]
            )
        own, changes = processor.image_processor.to_dict(), settings["processor"]["settings"]
        if unknown := changes.keys() - own.keys():
            raise ConfigError(f"The model's `processor` has no setting {min(unknown)!r}. It has: {', '.join(own)}.")
        processor.image_processor = processor.image_processor.from_dict(own | changes)
        processor.tokenizer = self.tokenizer
        return processor

    def tensors(self, request: Request) -> Any:
        shown = self._apply(request, tokenize=True, return_dict=True, return_tensors="pt")
        return shown.to(self.model.device, self.model.dtype)

    def prompt(self, request: Request, tensors: Any, vocabulary: Vocabulary) -> RenderedPrompt:
        tokens = tensors["input_ids"][0].tolist()
        if self.mark is not None and self.mark not in tokens:
            raise ConfigError(f"The chat template leaves the image out of the prompt of example {request.example!r}.")
        stops = sorted(vocabulary.stop_tokens)
        return RenderedPrompt(self._apply(request), tokens, len(tokens), vocabulary.bos_token, stops)

    def _apply(self, request: Request, **options: Any) -> Any:
        messages = [turn | {"content": _parts(turn["content"], request)} for turn in normalize(request.messages)]
        template = (request.tools and self.identity.tool_template) or self.identity.chat_template
        options |= {"add_generation_prompt": True, "tools": normalize_tools(request.tools), "chat_template": template}
        processor = self._own
        try:
            return processor.apply_chat_template(messages, **options | self.identity.template_args)
        except Exception as error:
            raise ConfigError(f"The model's processor fails on example {request.example!r}: {error!s:.300}") from None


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
