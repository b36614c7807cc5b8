"""Checkpoints through Hugging Face transformers: a folder, a Hub id, or a LoRA adapter on its base."""

from functools import cached_property
from pathlib import Path
from typing import ClassVar, Literal

from slmgate.backends.base import BackendSettings
from slmgate.backends.checkpoint import Checkpoint, find_checkpoint
from slmgate.backends.embedded.backend import ENGINE_VERSION, Embedded, EmbeddedSettings, choose_template
from slmgate.backends.embedded.hardware import find_gpu, versions
from slmgate.records import Identity

TORCH_GPU_PROBE = """import torch
if torch.cuda.is_available(): print("cuda", torch.cuda.get_device_name())
elif torch.backends.mps.is_available(): print("mps")"""


class TransformersSettings(EmbeddedSettings, frozen=True, kw_only=True):
    base: str | None = None
    adapter: str | None = None
    dtype: Literal["float32", "float16", "bfloat16"] | None = None
    device: str | None = None
    trust_remote_code: bool = False


class Transformers(Embedded):
    Settings: ClassVar[type[BackendSettings]] = TransformersSettings
    loader = "slmgate.backends.embedded.torch_engine:load"
    settings: TransformersSettings

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        s = self.settings
        return find_checkpoint(s.source, self.place, base=s.base, adapter=s.adapter, revision=s.revision)

    def files(self) -> Checkpoint:
        return self._checkpoint

    def weight_files(self) -> list[Path]:
        return self._checkpoint.weight_files

    def pin(self) -> Identity:
        runtime = versions("transformers", "transformers", "torch", "tokenizers", "llguidance")
        checkpoint, settings = self._checkpoint, self.settings
        hashes, config = checkpoint.hashes(), checkpoint.config
        gpu, _, gpu_name = ("" if settings.device == "cpu" else find_gpu(TORCH_GPU_PROBE, "torch")).partition(" ")
        device = settings.device or gpu or "cpu"
        saved_dtype = config.get("dtype") or config.get("torch_dtype") or "float32"
        return Identity(
            backend="transformers",
            pinned="verified",
            **hashes,
            runtime=runtime | ENGINE_VERSION | (versions("transformers", "peft") if checkpoint.adapter else {}),
            settings={
                **self.common_settings(checkpoint.trained_context),
                "device": device,
                "gpu": gpu_name or None,
                # Most processors only emulate 16-bit floats, slowly.
                "dtype": settings.dtype or ("float32" if device == "cpu" else saved_dtype),
                "trust_remote_code": settings.trust_remote_code,
            },
            chat_template=choose_template(settings.chat_template, checkpoint.chat_template, self.place),
            template_args=settings.template_args,
            quantization=config.get("quantization_config"),
        )
