"""What goes into each key. Run ids and generation keys of format 1 depend on this, so it only grows."""

import hashlib
from functools import cache
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

_canonical = msgspec.json.Encoder(order="sorted")


class HashedFields(NamedTuple):
    """A record's fields by their part in its hash. A test fails on a field that is in none of the three.

    `frozen` are those of format 1: they are always hashed, and never edited. `when_set` are hashed only if they
    differ from their default, so adding one changes no stored key. `ignored` cannot change an output.
    """

    frozen: tuple[str, ...]
    when_set: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()


HASHED = {
    "Decoding": HashedFields(
        ("max_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "stop"), when_set=("repetition_penalty",)
    ),
    "Request": HashedFields(
        ("messages", "decoding", "tools", "schema", "grammar", "repeat"),
        when_set=("continuations", "logprobs"),
        ignored=("task", "example"),
    ),
    "Identity": HashedFields(
        ("backend", "pinned", "weights_sha256", "adapter_sha256", "tokenizer_sha256", "runtime", "settings",
         "chat_template", "template_args", "quantization", "attempt", "answers_by"),
        when_set=("tool_template", "hardware"),
    ),
    "Hardware": HashedFields((), when_set=("system", "cpu", "cores", "memory_bytes", "gpus", "product")),
    "Prompting": HashedFields(
        ("system", "prompt", "fewshot", "decoding", "schema", "grammar", "repeats"), when_set=("choose", "logprobs")
    ),
    "Choosing": HashedFields((), when_set=("among", "labels", "per_character", "delimiter")),
    "Selection": HashedFields(("split", "limit", "n", "ids_sha256")),
    "Manifest": HashedFields(
        ("model", "prompting", "dataset_sha256", "selection", "scorers"), when_set=("dropped",), ignored=("hardware",)
    ),
}  # fmt: skip


def digest(value: object) -> str:
    """The SHA-256 of a value's JSON form, whatever the order of its keys. Pass a record through `hashed` first."""
    return hashlib.sha256(_canonical.encode(value)).hexdigest()


def hashed(record: Struct) -> dict[str, Any]:
    """The part of a record that is hashed, with its fields in their order."""
    fields = HASHED[type(record).__name__]
    values = {name: getattr(record, name) for name in fields.frozen}
    defaults = _defaults(type(record))
    values |= {name: value for name in fields.when_set if (value := getattr(record, name)) != defaults[name]}
    return {name: hashed(value) if isinstance(value, Struct) else value for name, value in values.items()}


def hashed_request(request: Struct) -> dict[str, Any]:
    """Like `hashed`, with a likelihood request's continuations in the place where format 1 put them."""
    values = hashed(request)
    if continuations := values.pop("continuations", None):
        values["messages"] = [{"role": "log-likelihood", "content": continuations}]
    return values


def generation_key(model_sha256: str, request: Struct, selectors: list[str]) -> str:
    """Keys of mappings are not sorted here, because their order in tools and schemas reaches the model."""
    values = hashed_request(request)
    inputs = [model_sha256, *map(values.pop, HASHED["Request"].frozen), selectors]
    return hashlib.sha256(msgspec.json.encode([*inputs, values] if values else inputs)).hexdigest()[:32]


@cache
def _defaults(kind: type[Struct]) -> dict[str, object]:
    return {
        field.name: field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        for field in msgspec.structs.fields(kind)
    }
