"""Checks the arguments of a public function against its annotations, as the command line checks its flags."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, ParamSpec, TypeVar, Union, get_args, get_origin

from slmgate.config.spec import Config
from slmgate.errors import UsageError
from slmgate.heldout import one_call
from slmgate.settings import suggest

P = ParamSpec("P")
R = TypeVar("R")

# For each annotation: the types that do as well, and what to call it.
_KINDS: dict[Any, tuple[Any, str]] = {
    str: (str | PathLike, "text"),
    Path: (str | PathLike, "a path"),
    int: (Integral, "a whole number"),
    float: (Real, "a number"),
    bool: (int | None, "True or False"),
    dict: (Mapping, "a mapping"),
    NoneType: (NoneType, ""),
}
_COUNTS = {"limit", "last", "n", "per_slice", "concurrency"}
_keywords: ContextVar[frozenset[str]] = ContextVar("keywords", default=frozenset())


class _CallError(UsageError, TypeError):
    """The arguments do not fit the signature. Python itself would raise `TypeError`."""


def verb(function: Callable[P, R]) -> Callable[P, R]:
    """Makes a wrong argument a `UsageError`, and accepts a single value where a list is expected.

    The `function` need not pass its `show_heldout` on, because `heldout` knows it for the span of the call.
    """
    signature = inspect.signature(function)

    @functools.wraps(function)
    def checked(*positional: P.args, **keywords: P.kwargs) -> R:
        try:
            bound = signature.bind(*positional, **keywords)
        except TypeError as error:
            unknown = [name for name in keywords if f"unexpected keyword argument {name!r}" in str(error)]
            hint = f" {suggest(unknown[0], signature.parameters)}" if unknown else ""
            raise _CallError(f"{function.__name__}(): {error}.{hint}") from None
        for name, value in bound.arguments.items():
            bound.arguments[name] = _argument(signature.parameters[name], value)
        token = _keywords.set(frozenset(keywords))
        try:
            with one_call(bool(bound.arguments.get("show_heldout"))):
                return function(*bound.args, **bound.kwargs)
        finally:
            _keywords.reset(token)

    return checked


def by_keyword(name: str) -> bool:
    """Whether the caller of the running verb gave the argument with this `name` by keyword."""
    return name in _keywords.get()


def _argument(parameter: inspect.Parameter, value: Any) -> Any:
    name, kind = parameter.name, parameter.annotation
    if parameter.kind is parameter.VAR_POSITIONAL:
        return tuple(_checked(name, kind, item) for item in value)
    if parameter.kind is parameter.VAR_KEYWORD or (name == "config" and isinstance(value, Mapping | Config)):
        return value
    if value is None and parameter.default in (None, ()):
        return parameter.default
    listed = [one for one in _choices(kind) if get_origin(one) is Sequence]
    if listed and object not in _choices(kind):
        items = value if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]
        return [_checked(name, get_args(listed[0])[0], item) for item in items]
    return _checked(name, kind, value)


def _checked(name: str, kind: Any, value: Any) -> Any:
    kinds = [get_origin(one) or one for one in _choices(kind)]
    if not all(isinstance(one, type) for one in kinds):
        return value
    accepted = [_KINDS.get(one, (one, f"a {one.__name__}")) for one in kinds]
    if not any(isinstance(value, types) for types, _ in accepted):
        wanted = " or ".join(filter(None, (words for _, words in accepted)))
        raise UsageError(f"`{name}` must be {wanted}, not {value!r:.60}.")
    if isinstance(value, Real) and (int in kinds or float in kinds):
        if not float(value) >= (least := int(name in _COUNTS)):
            raise UsageError(f"`{name}` must be at least {least}, not {value!r}.")
        return int(value) if isinstance(value, Integral) else float(value)  # numpy's numbers cannot be stored.
    return value


def _choices(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
