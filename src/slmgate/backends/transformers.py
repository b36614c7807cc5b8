"""Checkpoints through Hugging Face transformers: a folder, a Hub id, or a LoRA adapter on its base."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Literal

from slmgate.backends.base import BackendSettings
from slmgate.backends.checkpoint import Checkpoint, find_checkpoint
from slmgate.backends.embedded.backend import (
    ENGINE_VERSION,
    PLAIN_TEMPLATE,
    Embedded,
    EmbeddedSettings,
    choose_template,
)
from slmgate.backends.embedded.hardware import find_gpu, versions
from slmgate.errors import SlmgateError
from slmgate.records import Identity

TORCH_GPU_PROBE = """import torch
if torch.cuda.is_available(): print("cuda", torch.cuda.get_device_name())
elif torch.backends.mps.is_available(): print("mps")"""
# Outputs without this mark had their attention scores rounded to 16 bits, and must not be reused.
_SIXTEEN_BIT_VERSION = {"slmgate-attention": "float32"}


class TransformersSettings(EmbeddedSettings, frozen=True, kw_only=True):
    base: str | None = None
    adapter: str | None = None
    dtype: Literal["float32", "float16", "bfloat16"] | None = None
    device: str | None = None
    trust_remote_code: bool = False
    engine: Literal["batched", "generate"] = "batched"


def _load(checkpoint: Checkpoint, identity: Identity, keep_base: bool = False) -> object:
    from slmgate.backends.embedded.torch_engine import load

    return load(checkpoint, identity, keep_base)


class Transformers(Embedded):
    Settings: ClassVar[type[BackendSettings]] = TransformersSettings
    loader = staticmethod(_load)
    settings: TransformersSettings

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        s = self.settings
        return find_checkpoint(s.source, self.place, base=s.base, adapter=s.adapter, revision=s.revision)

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

    def pin(self) -> Identity:
        runtime = versions("transformers", "transformers", "torch", "tokenizers", "llguidance")
        checkpoint, settings = self._checkpoint, self.settings
        hashes, config = checkpoint.hashes(), checkpoint.config
        gpu, _, gpu_name = ("" if settings.device == "cpu" else find_gpu(TORCH_GPU_PROBE, "torch")).partition(" ")
        device = settings.device or gpu or "cpu"
        # Most CPUs only emulate 16-bit floats, slowly.
        dtype = settings.dtype or ("float32" if device == "cpu" else checkpoint.saved_dtype)
        runtime |= ENGINE_VERSION if dtype == "float32" else ENGINE_VERSION | _SIXTEEN_BIT_VERSION
        # Models with an encoder are not trained on chats.
        own_template = checkpoint.chat_template or (PLAIN_TEMPLATE if config.get("is_encoder_decoder") else None)
        return Identity(
            backend="transformers",
            pinned="verified",
            **hashes,
            runtime=runtime | (versions("transformers", "peft") if checkpoint.adapter else {}),
            settings={
                **self.common_settings(checkpoint.trained_context),
                "device": device,
                "gpu": gpu_name or None,
                "dtype": dtype,
                "trust_remote_code": settings.trust_remote_code,
                **({"engine": "generate"} if settings.engine == "generate" else {}),
            },
            chat_template=choose_template(settings.chat_template, own_template, self.place),
            template_args=settings.template_args,
            quantization=config.get("quantization_config"),
        )
