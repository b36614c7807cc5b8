"""Hashes a function, so that two functions with the same name can be distinguished."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from types import CodeType, FunctionType, NoneType, SimpleNamespace

from slmgate.hashing import digest

_SCALARS = (str, bytes, int, float, complex, PurePath, Enum, re.Pattern, NoneType)


def name_of(function: object) -> str:
    """A short name for people. It does not identify the function."""
    if isinstance(function, functools.partial):
        return name_of(function.func)
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def fingerprint(function: object) -> str:
    """A hash of a function's code and of the plain values that it reads: text, numbers, containers and dataclasses.

    It follows defaults, closures, globals, the arguments of a partial, the attributes of a method's object, and the
    functions of the same module. Any other object, such as a client or an index, counts only by its type.
    """
    return digest(_Description(function).of(function))


class _Description:
    def __init__(self, root: object) -> None:
        self._seen: set[int] = set()
        self._root = root

    def of(self, value: object, module: str | None = None) -> object:
        if isinstance(value, _SCALARS):
            return repr(value)
        if isinstance(value, CodeType):
            return [value.co_code.hex(), value.co_names, [self.of(constant) for constant in value.co_consts]]
        if isinstance(value, tuple):
            return [self.of(item, module) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(digest(self.of(item, module)) for item in value)
        if id(value) in self._seen:
            return type(value).__qualname__
        self._seen.add(id(value))
        if isinstance(value, list):
            return self.of(tuple(value), module)
        if isinstance(value, dict):
            return self.of(tuple(value.items()), module)
        if isinstance(value, functools.partial):
            return [self._callable(value.func), self.of((value.args, *value.keywords.items()))]
        if inspect.ismethod(value):
            return [self.of(value.__func__), self._attributes(value.__self__)]
        if isinstance(value, FunctionType):
            return self._function(value) if module in (None, value.__module__) else value.__qualname__
        if value is self._root:
            return self._callable(value)
        if isinstance(value, SimpleNamespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
            return [type(value).__qualname__, self._attributes(value)]
        return value.__qualname__ if isinstance(value, type) else type(value).__qualname__

    def _callable(self, value: object) -> object:
        if isinstance(value, FunctionType | functools.partial) or inspect.ismethod(value):
            return self.of(value)
        return [name_of(value), self.of(type(value).__call__), self._attributes(value)]

    def _attributes(self, owner: object) -> object:
        return self.of(tuple(getattr(owner, "__dict__", {}).items()))

    def _function(self, function: FunctionType) -> object:
        code, known = function.__code__, function.__globals__
        used = tuple((name, known[name]) for name in _names(code) if name in known)
        given = (function.__defaults__, function.__kwdefaults__, *_captured(function))
        return [self.of(code), self.of(given), self.of(used, function.__module__)]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _captured(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents
