"""A corpus metric's formula: arithmetic on summed counts.

It is text, so a stored run holds its own definitions, and no code runs when one is opened. Each count is an array with
a value for each class. `sum` and `mean` go over the classes, and a division by zero gives 0.
"""

import ast
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from slmgate.stats.significance import Floats

_MAX_CHARACTERS = 1000


def _divide(over: Floats, under: Floats) -> Floats:
    # A sum from which an example was taken out may be left with a rounding error in place of 0.
    return np.asarray(over / np.where(abs(under) > 1e-9, under, np.inf))


def _sum(values: Floats) -> Floats:
    return np.asarray(np.sum(values, axis=-1, keepdims=True))


def _mean(values: Floats, where: Floats) -> Floats:
    counted = where > 1e-9
    return _divide(_sum(values * counted), _sum(counted.astype(np.float64)))


_OPERATORS: dict[type[ast.operator], Callable[[Floats, Floats], Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: _divide,
    ast.Pow: np.power,
}
# Each with its number of arguments.
_FUNCTIONS: dict[str, tuple[Callable[..., Any], int]] = {
    "sum": (_sum, 1),
    "mean": (_mean, 2),
    "min": (np.minimum, 2),
    "max": (np.maximum, 2),
    "abs": (np.abs, 1),
    "sqrt": (np.sqrt, 1),
    "exp": (np.exp, 1),
    "log": (np.log, 1),
}


class Formula:
    """Raises ValueError, saying why, for a text that is no formula."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.counts: set[str] = set()
        self.averages_classes = False
        try:
            if len(text) > _MAX_CHARACTERS:
                raise ValueError(f"it is longer than {_MAX_CHARACTERS} characters")
            self._value = self._compiled(ast.parse(text.strip(), mode="eval").body)
        except (SyntaxError, RecursionError, OverflowError):
            raise ValueError("it is not arithmetic, such as `errors / words`") from None
        if not self.counts:
            raise ValueError("it uses no count")
        self.combines_classes = len(self(dict.fromkeys(self.counts, np.ones(2)))) == 1
        if not self.combines_classes and re.search(r"\b(?:sum|mean)\b", text):
            raise ValueError("it uses `sum` or `mean`, so every count must stand inside one of them")

    def __call__(self, sums: Mapping[str, Floats]) -> Floats:
        """The value for sums whose last axis is the classes. After `sum` or `mean`, that axis has one entry."""
        with np.errstate(all="ignore"):
            return np.nan_to_num(self._value(sums), posinf=0.0, neginf=0.0)

    def _compiled(self, node: ast.expr) -> Callable[[Mapping[str, Floats]], Floats]:
        match node:
            case ast.Constant(int() | float() as number):
                constant = np.array([number], float)
                return lambda _: constant
            case ast.Name(name):
                self.counts.add(name)
                return lambda sums: sums[name]
            case ast.UnaryOp(ast.USub(), operand):
                return self._applied(np.negative, [operand])
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                return self._applied(_OPERATORS[type(operator)], [left, right])
            case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
                function, count = _FUNCTIONS[name]
                if len(arguments) != count:
                    raise ValueError(f"`{name}` takes {count} argument{'s' * (count > 1)}")
                self.averages_classes |= name == "mean"
                return self._applied(function, arguments)
        raise ValueError(f"`{ast.unparse(node)}` is none of: a count, a number, + - * / **, {', '.join(_FUNCTIONS)}")

    def _applied(self, function: Callable[..., Any], nodes: list[ast.expr]) -> Callable[[Mapping[str, Floats]], Floats]:
        parts = [self._compiled(node) for node in nodes]
        return lambda sums: function(*(part(sums) for part in parts))
