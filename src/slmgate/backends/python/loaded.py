"""A transformers or PEFT model that the caller has loaded."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, ClassVar

from slmgate.backends.base import Answers, BackendSettings, RenderedPrompt
from slmgate.backends.embedded.backend import ENGINE_VERSION, EmbeddedSettings, choose_template
from slmgate.backends.embedded.hardware import versions
from slmgate.backends.likelihoods import answer_any
from slmgate.errors import UsageError
from slmgate.records import Identity, Request
from slmgate.settings import Place, convert

if TYPE_CHECKING:
    from slmgate.backends.embedded.loaded import Decoder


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
        self._template = tokenizer.chat_template or self._tokenizer.chat_template

    @cached_property
    def _identity(self) -> Identity:
        from slmgate.backends.embedded.borrowed import borrowed_settings
        from slmgate.backends.python.tensors import model_hashes

        settings = self._settings
        chosen = {key: getattr(settings, key) for key in ("context", "threads", "concurrency", "batch_tokens")}
        with self._adapter_as_asked():
            hashes = model_hashes(self._model, self._tokenizer)
        libraries = ["transformers", "torch", "tokenizers", "llguidance", *["peft"] * bool(hashes["adapter_sha256"])]
        template = self._template.get("default") if isinstance(self._template, dict) else self._template
        return Identity(
            backend="transformers",
            pinned="verified",
            **hashes,
            runtime=versions("transformers", *libraries) | ENGINE_VERSION,
            settings=borrowed_settings(self._model, **{key: value for key, value in chosen.items() if value}),
            chat_template=choose_template(settings.chat_template, template, self._place),
            template_args=settings.template_args,
        )

    def identity(self) -> Identity:
        return self._identity

    def generate(self, requests: Sequence[Request]) -> Answers:
        with self._borrowed() as decoder:
            yield from answer_any(decoder, requests)  # type: ignore[arg-type]

    likelihoods = generate

    def render(self, request: Request) -> RenderedPrompt:
        with self._borrowed() as decoder:
            return decoder.render(request)

    def context_size(self) -> int:
        return int(self._identity.settings["context"])

    def close(self) -> None:
        pass

    def wraps(self, other: "InMemory") -> bool:
        """Whether this is a PEFT model that was made from the other, and so has put its adapter into it."""
        return hasattr(self._model, "get_base_model") and self._model.get_base_model() is other._model

    @contextmanager
    def _borrowed(self) -> "Iterator[Decoder]":
        from slmgate.backends.embedded.borrowed import borrowed

        identity = self._identity
        with self._adapter_as_asked(), borrowed(self._model, self._tokenizer, identity) as decoder:
            yield decoder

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
