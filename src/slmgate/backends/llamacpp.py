"""GGUF files through llama.cpp, embedded with llama-cpp-python."""

from functools import cached_property
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from slmgate.backends.base import BackendSettings, Traits
from slmgate.backends.embedded.backend import ENGINE_VERSION, Embedded, EmbeddedSettings, choose_template
from slmgate.backends.embedded.hardware import find_gpu, versions
from slmgate.backends.gguf_file import read_gguf
from slmgate.backends.hub import locate
from slmgate.backends.served.settings import is_url
from slmgate.files.digests import gguf_parts, weights_sha256
from slmgate.records import Identity

_ALL_LAYERS = 999
_GPU_PROBE = """import llama_cpp
llama_cpp.llama_backend_init()
if llama_cpp.llama_supports_gpu_offload(): print(llama_cpp.llama_print_system_info().decode().partition(":")[0])"""


class LlamaCppSettings(EmbeddedSettings, frozen=True, kw_only=True):
    gpu_layers: Annotated[int, Meta(ge=0)] | None = None
    flash_attention: bool = True
    kv_cache_type: Literal["f32", "f16", "bf16", "q8_0", "q4_0"] = "f16"


def _is_gguf(source: str, path: Path) -> bool:
    return source.lower().endswith(".gguf") and not (is_url(source) or path.is_dir())


def _load(path: Path, identity: Identity) -> object:
    from slmgate.backends.embedded.llama_engine import load

    return load(path, identity)


class LlamaCpp(Embedded):
    Settings: ClassVar[type[BackendSettings]] = LlamaCppSettings
    traits = Traits(claims=_is_gguf, served=False)
    loader = staticmethod(_load)
    settings: LlamaCppSettings

    @cached_property
    def _path(self) -> Path:
        return locate(self.settings.source, self.place, self.settings.revision)

    def files(self) -> Path:
        return self._path

    def weight_files(self) -> list[Path]:
        return gguf_parts(self._path)

    def pin(self) -> Identity:
        runtime = versions("llamacpp", "llama-cpp-python", "llguidance")
        settings, info = self.settings, read_gguf(self._path)
        gpu = "" if settings.gpu_layers == 0 else find_gpu(_GPU_PROBE, "llama_cpp")
        return Identity(
            backend="llamacpp",
            pinned="verified",
            weights_sha256=weights_sha256(self._path),
            runtime=runtime | ENGINE_VERSION,
            settings={
                **self.common_settings(info.context_length),
                "device": gpu or "cpu",
                "gpu_layers": (settings.gpu_layers or _ALL_LAYERS) if gpu else 0,
                "flash_attention": settings.flash_attention,
                "kv_cache_type": settings.kv_cache_type,
            },
            chat_template=choose_template(settings.chat_template, info.chat_template, self.place),
            template_args=settings.template_args,
            quantization=info.quantization,
        )
