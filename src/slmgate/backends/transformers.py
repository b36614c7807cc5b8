"""Checkpoints through Hugging Face transformers: a folder, a Hub id, or a LoRA adapter on its base."""

from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, Literal

from slmgate.backends.base import BackendSettings
from slmgate.backends.checkpoint import PROCESSOR_FILES, Checkpoint, find_checkpoint
from slmgate.backends.embedded.backend import (
    ENGINE_VERSION,
    PLAIN_TEMPLATE,
    Embedded,
    EmbeddedSettings,
    common_settings,
    find_gpu,
    versions,
    with_templates,
)
from slmgate.errors import ConfigError, SlmgateError
from slmgate.files.digests import folder_sha256
from slmgate.records import Identity

TORCH_GPU_PROBE = """import torch
if torch.cuda.is_available(): print("cuda", torch.cuda.get_device_name())
elif torch.backends.mps.is_available(): print("mps")"""
# Outputs without this mark had their attention scores rounded to 16 bits, and must not be reused.
_SIXTEEN_BIT_VERSION = {"slmgate-attention": "float32"}
# Outputs without this mark had their adapter merged into a quantized base, which rounded it away.
_UNMERGED_VERSION = {"slmgate-adapter": "unmerged"}


class TransformersSettings(EmbeddedSettings, frozen=True, kw_only=True):
    base: str | None = None
    adapter: str | None = None
    dtype: Literal["float32", "float16", "bfloat16"] | None = None
    device: str | None = None
    trust_remote_code: bool = False
    engine: Literal["batched", "generate"] = "batched"
    processor: dict[str, Any] = {}


def _load(checkpoint: Checkpoint, identity: Identity, keep_base: bool = False) -> object:
    if checkpoint.processor:
        from slmgate.backends.embedded.seeing import load_seeing

        return load_seeing(checkpoint, identity, keep_base)
    from slmgate.backends.embedded.torch_engine import load

    return load(checkpoint, identity, keep_base)


class Transformers(Embedded):
    Settings: ClassVar[type[BackendSettings]] = TransformersSettings
    loader = staticmethod(_load)
    settings: TransformersSettings

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        settings = self.settings
        return find_checkpoint(
            settings.source, self.place, base=settings.base, adapter=settings.adapter, revision=settings.revision
        )

    def files(self) -> Checkpoint:
        return self._checkpoint

    def weight_files(self) -> list[Path]:
        return self._checkpoint.weight_files

    def shares_base_with(self, other: object) -> bool:
        if not isinstance(other, Transformers) or not (ours := self._at_hand()) or not (theirs := other._at_hand()):
            return False
        return ours.base == theirs.base and bool(ours.adapter or theirs.adapter)

    def _at_hand(self) -> Checkpoint | None:
        """The checkpoint, unless it would have to be downloaded or is faulty. That is reported when it is used."""
        with suppress(SlmgateError):
            if "_checkpoint" in vars(self) or self.place.path(self.settings.source).is_dir():
                return self._checkpoint
        return None

    def _processor(self) -> dict[str, Any]:
        """All that decides which pixels the model gets. torchvision resizes differently from Pillow."""
        changes = self.settings.processor
        if not (folder := self._checkpoint.processor):
            if changes:
                raise ConfigError(f"{self.place / 'processor'}: {self.settings.source} has no processor for images.")
            return {}
        resizer = "torchvision" if find_spec("torchvision") else "pillow"
        files = folder_sha256(folder, PROCESSOR_FILES)
        return {"processor": {"sha256": files, "settings": changes, **versions("transformers", resizer)}}

    def pin(self) -> Identity:
        runtime = versions("transformers", "transformers", "torch", "tokenizers", "llguidance")
        checkpoint, settings = self._checkpoint, self.settings
        hashes, config = checkpoint.hashes(), checkpoint.config
        found = "" if settings.device == "cpu" else find_gpu(TORCH_GPU_PROBE, "torch")
        gpu, _, gpu_name = found.partition(" ")
        device = settings.device or gpu or "cpu"
        # Most CPUs only emulate 16-bit floats, slowly.
        dtype = settings.dtype or ("float32" if device == "cpu" else checkpoint.saved_dtype)
        runtime |= ENGINE_VERSION if dtype == "float32" else ENGINE_VERSION | _SIXTEEN_BIT_VERSION
        if checkpoint.adapter:
            runtime |= versions("transformers", "peft")
        if checkpoint.adapter and config.get("quantization_config"):
            runtime |= _UNMERGED_VERSION
        templates = checkpoint.chat_templates
        if not templates and config.get("is_encoder_decoder"):  # Models with an encoder are not trained on chats.
            templates = {"default": PLAIN_TEMPLATE}
        # `generate` reads the checkpoint's penalty itself.
        penalty = None if settings.engine == "generate" else checkpoint.repetition_penalty
        identity = Identity(
            backend="transformers",
            pinned="verified",
            **hashes,
            runtime=runtime,
            settings={
                **common_settings(settings, checkpoint.trained_context, penalty),
                "device": device,
                "gpu": gpu_name or None,
                "dtype": dtype,
                "trust_remote_code": settings.trust_remote_code,
                **({"engine": "generate"} if settings.engine == "generate" else {}),
                **self._processor(),
            },
            quantization=config.get("quantization_config"),
        )
        return with_templates(identity, settings, self.place, templates, checkpoint.added_bos)
