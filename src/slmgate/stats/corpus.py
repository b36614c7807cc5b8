"""Metrics that are a function of summed counts, such as macro-F1, with intervals from the jackknife."""

import ast
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import sqrt
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slmgate.stats.intervals import Z
from slmgate.stats.paired import DECIMALS, Estimate, Indices, student_over_normal
from slmgate.stats.significance import Floats, normal_tail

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
    """A corpus metric's formula: arithmetic on summed counts. It raises ValueError for a text that is no formula.

    It is text, so a stored run holds its own definitions, and no code runs when one is opened. Each count is an array
    with a value for each class. `sum` and `mean` go over the classes, and a division by zero gives 0.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.counts: set[str] = set()
        self.averages_classes = self.has_kink = False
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
                self.has_kink |= name == "abs"
                return self._applied(function, arguments)
        raise ValueError(f"`{ast.unparse(node)}` is none of: a count, a number, + - * / **, {', '.join(_FUNCTIONS)}")

    def _applied(self, function: Callable[..., Any], nodes: list[ast.expr]) -> Callable[[Mapping[str, Floats]], Floats]:
        parts = [self._compiled(node) for node in nodes]
        return lambda sums: function(*(part(sums) for part in parts))


_ALL = slice(None)
_CELLS_AT_ONCE = 2**17
_HALVINGS = 16
# The weight of the imagined changes in all classes but the rarest. benchmarks/corpus.py checks that it is enough.
_OTHER_CLASSES = 0.25


class Counts(NamedTuple):
    """Examples' counts as a sparse table. An entry's `side` is 0 for the baseline, and 1 for the candidate."""

    names: list[str]
    classes: list[str]
    side: Indices
    example: Indices
    name: Indices
    of_class: Indices
    value: Floats

    @classmethod
    def of(cls, *sides: Sequence[Mapping[str, float]]) -> "Counts":
        """From each side's counts by example. The key `hits.spam` is the count `hits` of the class `spam`."""
        keys: dict[str, int] = {}
        entries = [
            (side, example, keys.setdefault(key, len(keys)), value)
            for side, examples in enumerate(sides)
            for example, counts in enumerate(examples)
            for key, value in counts.items()
        ]
        table = np.array(entries, float).reshape(-1, 4)
        side, example, key = table[:, :3].astype(np.intp).T
        parts = [written.partition(".") for written in keys]
        names, name = np.unique(np.array([part[0] for part in parts], object), return_inverse=True)
        classes, of_class = np.unique(np.array([part[2] for part in parts], object), return_inverse=True)
        return cls(names.tolist(), classes.tolist(), side, example, name[key], of_class[key], table[:, 3])

    def where(self, kept: NDArray[np.bool_]) -> "Counts":
        """The entries that are `kept`, and only the classes that they have."""
        used, of_class = np.unique(self.of_class[kept], return_inverse=True)
        classes = [self.classes[index] for index in used]
        return Counts(
            self.names, classes, self.side[kept], self.example[kept], self.name[kept], of_class, self.value[kept]
        )

    def distinct(self, owners: Indices, kept: NDArray[np.bool_] | slice = _ALL) -> Indices:
        """For each class, how many different owners have a count of it. `owners` has one for each entry."""
        width = len(self.classes)
        return np.bincount(np.unique((owners * width + self.of_class)[kept]) % max(width, 1), minlength=width)


class Measured(NamedTuple):
    """One value of a formula on both sides. `margin` is half the width of the 95% interval of their difference.

    `n` counts the examples that bear on it. They form `units` independent examples or clusters, of which `worse`
    pull the value down and `better` pull it up.
    `bias` is by how much a sample of this size is expected to overstate the difference.
    """

    of_class: str | None
    n: int
    baseline: float
    candidate: float
    margin: float
    bias: float
    worse: int
    better: int
    units: int

    @property
    def changed(self) -> int:
        return self.worse + self.better

    def estimate(self, sign: int = 1, shift: float = 0.0) -> Estimate:
        """The interval and p-values of the gain, which is `sign` times the difference, plus `shift`."""
        plain = sign * (self.candidate - self.baseline) + shift
        low, high = sorted([plain, plain - sign * self.bias])
        error = self.margin / Z
        return Estimate(low - self.margin, high + self.margin, normal_tail(-high / error), normal_tail(low / error))


def measure(formula: Formula, counts: Counts, clusters: Indices | None = None, *, by_class: bool) -> list[Measured]:
    """The formula's value on each side, with the doubt in their difference. With one side, the baseline is 0.

    Each example, or each cluster, is left out in turn. To that variance comes one imagined loss and one imagined gain,
    so that a sample with no change still allows for one: overall, and in each class that has a weight of its own.

    Args:
        formula: The metric.
        counts: The counts of the examples that both sides answered.
        clusters: The cluster of each example, by its number in `counts`.
        by_class: Whether to give one result for each class. Otherwise a count outside `sum` and `mean` is a total.
    """
    if not len(counts.value):
        return []
    units = np.unique(counts.example if clusters is None else clusters[counts.example], return_inverse=True)[1]
    table = _Table(formula, counts, by_class)
    total = table.sums(np.ones(len(units), bool), np.zeros_like(units), 1)
    whole = table.values(total)[:, 0]
    middle = np.mean(total, axis=0)
    shifts = squares = worse = better = np.zeros(whole.shape[-1])
    for sums in table.by_unit(units):
        old, new = table.values(total - sums) - whole[:, None]
        shifts, squares = shifts + (new - old).sum(axis=0), squares + ((new - old) ** 2).sum(axis=0)
        # Taken at the middle of the two sides, a unit's pull only changes its sign when they are swapped.
        old, new = table.values(middle + (sums - sums.mean(axis=0)) / 2)
        pull = (new - old).round(DECIMALS)
        worse, better = worse + (pull < 0).sum(axis=0), better + (pull > 0).sum(axis=0)

    size = int(units.max()) + 1
    used = np.isin(counts.name, [index for index, name in enumerate(counts.names) if name in formula.counts])
    support = counts.distinct(units, used) if by_class else np.array([size])
    variance = (squares - shifts**2 / size) * (size - 1) / size + 2 / (support + 2) ** 2
    if formula.averages_classes and not by_class:
        imagined = 2 / (counts.distinct(units) + 2) ** 2 / len(counts.classes) ** 2
        variance += imagined.max() + _OTHER_CLASSES * (imagined.sum() - imagined.max())
    if formula.has_kink:
        variance += _noise_in_kinks(table, units) ** 2
    examples = counts.distinct(counts.example, used) if by_class else [len(np.unique(counts.example))]
    return [
        Measured(
            counts.classes[index] if by_class else None,
            int(examples[index]),
            float(whole[0, index]),
            float(whole[1, index]),
            Z * student_over_normal(max(int(support[index]) - 1, 1)) * sqrt(variance[index]),
            float(shifts[index]) * (size - 1) / size,
            int(worse[index]),
            int(better[index]),
            int(support[index]),
        )
        for index in range(whole.shape[-1])
    ]


def _noise_in_kinks(table: "_Table", units: Indices) -> Floats:
    """By how much noise overstates a formula with `abs`, on the side where it does so most.

    The jackknife cannot see this bias, which shrinks with the root of the size. Random halves of the sample show it.
    """
    size, zeros = int(units.max()) + 1, np.zeros_like(units)
    draws = np.random.default_rng(0)
    halves = (draws.permutation(size)[units] < size / 2 for _ in range(_HALVINGS))
    values = [table.values(2 * table.sums(kept, zeros, 1)) for half in halves for kept in (half, ~half)]
    whole = table.values(table.sums(np.ones(len(units), bool), zeros, 1))
    return np.asarray(abs(np.mean(values, axis=0) - whole).max(axis=0)[0] / (sqrt(2) - 1) / Z)


class _Table:
    """Dense sums, with the axes side, count, unit and class."""

    def __init__(self, formula: Formula, counts: Counts, by_class: bool) -> None:
        self._formula, self._counts = formula, counts
        self._paired = bool(counts.side.any())
        pooled = not by_class and not formula.combines_classes
        self._of_class = np.zeros_like(counts.of_class) if pooled else counts.of_class
        self._width = 1 if pooled else len(counts.classes)
        self._by_class = by_class

    def sums(self, kept: NDArray[np.bool_], units: Indices, size: int) -> Floats:
        counts = self._counts
        shape = (2, len(counts.names) + 1, size, self._width)  # The last count is for those that never occur.
        side = counts.side[kept] if self._paired else 1
        cells = np.ravel_multi_index((side, counts.name[kept], units[kept], self._of_class[kept]), shape)
        return np.bincount(cells, counts.value[kept], int(np.prod(shape))).astype(float).reshape(shape)

    def by_unit(self, units: Indices) -> Iterator[Floats]:
        size, step = int(units.max()) + 1, max(_CELLS_AT_ONCE // self._width, 1)
        for start in range(0, size, step):
            yield self.sums((units >= start) & (units < start + step), units - start, min(step, size - start))

    def values(self, sums: Floats) -> Floats:
        names = self._counts.names
        named = {name: sums[:, names.index(name) if name in names else -1] for name in self._formula.counts}
        values = self._formula(named)
        if self._by_class:
            values = np.broadcast_to(values, sums[:, 0].shape)
        return values if self._paired else values * np.array([0, 1])[:, None, None]
