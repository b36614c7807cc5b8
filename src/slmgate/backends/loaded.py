"""A transformers or PEFT model that the caller has loaded. It is hashed and run in this process."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from pathlib import PurePath
from typing import Any, ClassVar

from msgspec.structs import replace

from slmgate.backends.base import Answers, BackendSettings, RenderedPrompt
from slmgate.backends.checkpoint import trained_context
from slmgate.backends.embedded.backend import (
    ENGINE_VERSION,
    EmbeddedSettings,
    common_settings,
    versions,
    with_templates,
)
from slmgate.backends.embedded.prompter import CheckpointVocabulary
from slmgate.backends.likelihoods import answer_any
from slmgate.errors import UsageError
from slmgate.files.fingerprint import fingerprint
from slmgate.records import Identity, Request, digest
from slmgate.settings import Place, convert

# Saving or training a model changes these keys of its configs, and none of them changes an output.
_IDLE_KEYS = {"_name_or_path", "architectures", "use_cache", "transformers_version", "dtype", "inference_mode"}
# On the tensors of FSDP 2, of FSDP 1, and of DeepSpeed's ZeRO-3, which leaves them empty.
_MARKS_OF_SHARDS = ("placements", "_fsdp_flattened", "ds_id")
_ADAPTER_STATE = ("disable_adapters", "active_adapters", "merged_adapters", "scaling")


def is_a(value: object, *class_names: str) -> bool:
    """Like `isinstance`, without importing the library that defines the classes."""
    return any(kind.__name__ in class_names for kind in type(value).__mro__)


def unwrapped(model: Any) -> Any:
    """The model inside the wrappers of `torch.compile` and of data-parallel training."""
    if is_a(model, "OptimizedModule"):
        return unwrapped(model._orig_mod)
    return unwrapped(model.module) if is_a(model, "DistributedDataParallel", "DataParallel") else model


def is_loaded_model(value: object) -> bool:
    return is_a(unwrapped(value), "PreTrainedModel", "PeftModel", "PeftMixedModel")


@dataclass(frozen=True, eq=False, repr=False)
class LoadedModel:
    """A transformers or PEFT model in memory, with settings. Without settings, `(model, tokenizer)` is enough.

    The model runs on its own device and in its own dtype. It is left exactly as it was.

    Args:
        model: The model. Each call hashes its tensors again, so you can go on training it between calls.
        tokenizer: Its tokenizer. The default is the one in the folder or Hub repository that the model came from.
        name: The name in reports.
        adapter: Whether a PEFT model runs with its adapter. With False it is its base, with no second copy in memory.
        settings: Any of the model keys `chat_template`, `template_args`, `context`, `threads`, `concurrency` and
            `batch_tokens`.

    Example:
        >>> model = slmgate.LoadedModel(network, tokenizer, name="step 500", settings={"context": 256})
        >>> slmgate.run(model, data=rows, limit=4, max_tokens=2).runs[0].manifest.model.pinned
        'verified'
    """

    model: Any
    tokenizer: Any = None
    _: KW_ONLY
    name: str | None = None
    adapter: bool = True
    settings: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not is_loaded_model(self.model):
            raise UsageError(f"LoadedModel needs a transformers or PEFT model, not a {type(self.model).__name__}.")
        if not (self.adapter or is_a(unwrapped(self.model), "PeftModel")):
            raise UsageError("`adapter=False` needs a PeftModel.")
        if not unwrapped(self.model).can_generate():
            raise UsageError(f"A {type(self.model).__name__} cannot generate text. Wrap it in a function.")


class InMemory:
    """The backend of a `LoadedModel`. It borrows the model for one call at a time."""

    Settings: ClassVar[type[BackendSettings]] = EmbeddedSettings

    def __init__(self, loaded: LoadedModel, concurrency: int | None = None) -> None:
        self._model = unwrapped(loaded.model)
        origin = PurePath(self._model.name_or_path).name or type(self._model).__name__
        self._with_adapter = loaded.adapter
        self.name = loaded.name or f"{origin} {'in memory' if loaded.adapter else 'without its adapter'}"
        self._place = Place(keys=(self.name,))
        given = ({"concurrency": concurrency} if concurrency else {}) | loaded.settings
        self._settings = convert({**given, "source": self.name}, EmbeddedSettings, self._place)
        tokenizer = _own_tokenizer(self._model) if loaded.tokenizer is None else loaded.tokenizer
        self._tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # A processor holds one.
        if not is_a(self._tokenizer, "PreTrainedTokenizerBase"):
            raise UsageError(f"{self.name} needs a transformers tokenizer, not a {type(tokenizer).__name__}.")
        own = tokenizer.chat_template or self._tokenizer.chat_template or {}
        self._templates = {"default": own} if isinstance(own, str) else own

    @cached_property
    def _identity(self) -> Identity:
        import torch

        model, settings = self._model, self._settings
        settings = replace(settings, threads=settings.threads or torch.get_num_threads())
        with self._adapter_as_asked():
            hashes = _model_hashes(model, self._tokenizer)
        libraries = ["transformers", "torch", "tokenizers", "llguidance"]
        if hashes["adapter_sha256"]:
            libraries.append("peft")
        added_bos = self._tokenizer.bos_token if CheckpointVocabulary(self._tokenizer, None).adds_bos else None
        identity = Identity(
            backend="transformers",
            pinned="verified",
            **hashes,
            runtime=versions("transformers", *libraries) | ENGINE_VERSION,
            settings={
                **common_settings(
                    settings, trained_context(model.config.to_dict()), model.generation_config.repetition_penalty
                ),
                "device": str(model.device),
                "dtype": str(model.dtype).removeprefix("torch."),
            },
        )
        return with_templates(identity, settings, self._place, self._templates, added_bos)

    def identity(self) -> Identity:
        return self._identity

    def generate(self, requests: Sequence[Request]) -> Answers:
        from slmgate.backends.embedded.torch_engine import borrowed

        identity = self._identity
        with self._adapter_as_asked(), borrowed(self._model, self._tokenizer, identity) as decoder:
            yield from answer_any(decoder, requests)  # type: ignore[arg-type]

    likelihoods = generate

    def render(self, request: Request) -> RenderedPrompt:
        from slmgate.backends.embedded.torch_engine import OwnGenerate

        return OwnGenerate(self._model, self._tokenizer, self._identity, 0).render(request)

    def context_size(self) -> int:
        return int(self._identity.settings["context"])

    def close(self) -> None:
        pass

    def wraps(self, other: "InMemory") -> bool:
        """Whether this is a PEFT model that was made from the other, and so has put its adapter into it."""
        return hasattr(self._model, "get_base_model") and self._model.get_base_model() is other._model

    @contextmanager
    def _adapter_as_asked(self) -> Iterator[None]:
        with ExitStack() as undo:
            if not self._with_adapter:
                for parameter in self._model.parameters():  # PEFT makes an adapter trainable when it switches it on.
                    undo.callback(parameter.requires_grad_, parameter.requires_grad)
                undo.enter_context(self._model.disable_adapter())
            yield


def _own_tokenizer(model: Any) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(model.name_or_path, local_files_only=True)
    except (OSError, ValueError):
        raise UsageError("The model's tokenizer cannot be found. Pass both, as `(model, tokenizer)`.") from None


def _model_hashes(model: Any, tokenizer: Any) -> dict[str, Any]:
    """Its part of an identity. Beside the tensors, it covers the configs, the adapters in use and forward hooks."""
    tensors = _tensor_hashes(model)
    adapters = getattr(model, "peft_config", None) or {}
    own = {name: sha256 for name, sha256 in tensors.items() if not adapters.keys().isdisjoint(name.split("."))}
    base = {name: sha256 for name, sha256 in tensors.items() if name not in own}
    stops = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    configs = {name: _settings(config) for name, config in adapters.items()}
    return {
        "weights_sha256": digest([base, _settings(model.config), stops, [*_hooks(model), *_replaced_forwards(model)]]),
        "adapter_sha256": digest([own, configs, _adapter_state(model)]) if adapters else None,
        "tokenizer_sha256": _tokenizer_hash(tokenizer),
    }


def _tensor_hashes(model: Any) -> dict[str, str]:
    import torch

    tensors = {name: tensor for name, tensor in model.state_dict().items() if torch.is_tensor(tensor)}
    for name, tensor in [*tensors.items(), *model.named_parameters()]:
        if tensor.is_meta or any(hasattr(tensor, mark) for mark in _MARKS_OF_SHARDS):
            raise UsageError(
                f"The tensor {name} is offloaded or sharded, so this process does not hold the whole model. "
                "Save a checkpoint, and gate that."
            )
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:  # hashlib releases the GIL.
        return dict(zip(tensors, threads.map(_tensor_hash, tensors.values()), strict=True))


def _tensor_hash(tensor: Any) -> str:
    import torch

    data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return f"{tensor.dtype} {list(tensor.shape)} {hashlib.sha256(data).hexdigest()}"


def _settings(config: Any) -> str:
    kept = {key: value for key, value in config.to_dict().items() if key not in _IDLE_KEYS}
    return json.dumps(kept, sort_keys=True, default=lambda v: sorted(v) if isinstance(v, set) else str(v))


def _adapter_state(model: Any) -> list[Any]:
    """An adapter can be switched off, exchanged or scaled with no change to a tensor."""
    layers = [module for module in model.modules() if hasattr(module, "_disable_adapters")]
    state = [[repr(getattr(layer, key, None)) for key in _ADAPTER_STATE] for layer in layers]
    switched_off = getattr(model, "_adapters_disabled", False)  # A learned prompt has no layer that shows this.
    active = repr(model.active_adapter) if hasattr(model, "get_base_model") else None
    return [state, switched_off, active]


def _hooks(model: Any) -> list[tuple[str, str]]:
    """Those of transformers itself only record values."""
    return [
        (name, fingerprint(hook))
        for name, module in model.named_modules()
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        if not getattr(hook, "__module__", "").startswith("transformers.")
    ]


def _replaced_forwards(model: Any) -> list[tuple[str, str]]:
    """A library such as Unsloth puts its own `forward` on the classes of transformers."""
    kinds = {type(module) for module in model.modules() if type(module).__module__.startswith("transformers.")}
    owners = {kind.__name__: kind.forward.__module__ for kind in kinds}
    return sorted((name, owner) for name, owner in owners.items() if not owner.startswith(("transformers.", "torch.")))


def _tokenizer_hash(tokenizer: Any) -> str:
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        # Each call of the tokenizer leaves its own padding and truncation here.
        rules = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
    else:
        rules = tokenizer.get_vocab()
    return digest([type(tokenizer).__name__, rules, str(tokenizer.special_tokens_map)])
