"""Hashes a function, so that two functions with the same name can be distinguished."""

import dataclasses
import functools
import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType, NoneType, SimpleNamespace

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
    functions and methods of the user's own code. Any other object, such as a client, counts only by its type.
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
            return [self.of(value.__func__), self._attributes(value.__self__), *self._methods(value.__self__)]
        if isinstance(value, FunctionType):
            is_followed = module in (None, value.__module__) or _is_own(sys.modules.get(value.__module__))
            return self._function(value) if is_followed else value.__qualname__
        if value is self._root:
            return self._callable(value)
        if isinstance(value, SimpleNamespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
            return [type(value).__qualname__, self._attributes(value), *self._methods(value)]
        name = value.__qualname__ if isinstance(value, type) else type(value).__qualname__
        return [name, *methods] if (methods := self._methods(value)) else name

    def _callable(self, value: object) -> object:
        if isinstance(value, FunctionType | functools.partial) or inspect.ismethod(value):
            return self.of(value)
        return [name_of(value), self.of(type(value).__call__), self._attributes(value), *self._methods(value)]

    def _methods(self, owner: object) -> list[object]:
        """What is not yet described of an object's classes, or of a module, if they are the user's own code."""
        scopes = (
            [owner] if isinstance(owner, ModuleType) else (owner if isinstance(owner, type) else type(owner)).__mro__
        )
        found: list[object] = []
        for scope in scopes:
            module = scope if isinstance(scope, ModuleType) else sys.modules.get(scope.__module__)
            if not _is_own(module):
                continue
            for name, member in vars(scope).items():
                member = (
                    getattr(member, "__func__", None)
                    or getattr(member, "fget", None)
                    or getattr(member, "func", member)
                )
                is_code = isinstance(member, FunctionType) and id(member) not in self._seen
                if (is_code or isinstance(member, _SCALARS)) and (
                    name == "__call__"
                    or not name.startswith("__")
                    or (is_code and name == "__init__" and not dataclasses.is_dataclass(scope))
                ):
                    found.append([name, self.of(member, getattr(module, "__name__", None))])
        return found

    def _attributes(self, owner: object) -> object:
        return self.of(tuple(getattr(owner, "__dict__", {}).items()))

    def _function(self, function: FunctionType) -> object:
        code, known = function.__code__, function.__globals__
        used = tuple((name, known[name]) for name in _names(code) if name in known)
        given = (function.__defaults__, function.__kwdefaults__, *_captured(function))
        return [self.of(code), self.of(given), self.of(used, function.__module__)]


def _is_own(module: ModuleType | None) -> bool:
    """Whether a module is the user's own code: a script, a notebook or a file outside the installed packages."""
    if module is None or module.__name__.partition(".")[0] in ("slmgate", *sys.stdlib_module_names):
        return module is not None and module.__name__ == "__main__"
    file = getattr(module, "__file__", None)
    return module.__name__ == "__main__" or (
        file is not None and not {"site-packages", "dist-packages"} & set(PurePath(file).parts)
    )


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _captured(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents
