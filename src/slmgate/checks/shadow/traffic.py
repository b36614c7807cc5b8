"""A log of traffic: its distinct inputs, and its rows in the seeded order of the visit."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from slmgate.checks.shadow.proof import thinned
from slmgate.data.columns import LOGGED_KEYS as LOGGED_KEYS
from slmgate.data.columns import Columns
from slmgate.data.examples import slice_names
from slmgate.data.loading import load_traffic
from slmgate.data.options import options_of, passage_of
from slmgate.data.selection import draw
from slmgate.errors import DataError
from slmgate.files.rows import Reading, lookup
from slmgate.gating.comparison import cluster_of
from slmgate.records import OVERALL, Example, digest
from slmgate.stats.paired import Indices
from slmgate.stats.significance import Floats


def read_log(path: Path, columns: Columns, reading: Reading) -> list[Example]:
    """Every row that has an input. Its `expected` is the answer that was logged, if there is one."""
    examples = list(load_traffic(path, columns, reading))
    if not examples:
        raise DataError(f"{path} holds no input.")
    return examples


def with_slices(example: Example, columns: Collection[str]) -> Example:
    """The row with a slice for each of these columns that it has."""
    found = {name: value for name in columns if not isinstance(value := lookup(example.extra, name), dict | None)}
    return replace(example, slices=slice_names(list(example.slices), found)) if found else example


def words_in(templates: Iterable[str | None]) -> set[str]:
    """Every name that these prompts could read from a row."""
    tags = (tag for template in templates for tag in re.findall(r"\{[{%].*?[}%]\}", template or "", re.DOTALL))
    return {word for tag in tags for word in re.findall(r"\w+", tag)}


def input_key(example: Example, used: Collection[str]) -> str:
    """The same for rows that ask the same of a model, whatever their ids, times and slices."""
    extra = example.extra
    shown = {name: value for name, value in extra.items() if name in used or name in ("tools", "check", "system")}
    parts = [shown, options_of(example), passage_of(example)] if extra else []
    return digest([example.input, *filter(None, parts)])[:16]


class Traffic:
    """Numbers the distinct inputs, and orders the rows.

    Attributes:
        examples: The distinct inputs, without any answer, each under the id of its first row.
        keys: Each input's hash, under which its labels are kept.
        logged: Each input's first logged answer, or None.
        repeats: How many rows each input has.
        by_id: The input that each id in the log names.
        order: The input of each row that is visited, in the order of the visit.
        draws: For each place, the uniform random number that put its row there.
        slices: For each slice, the places of its rows in that order.
        audit_draws: For each place, a uniform random number that decides whether a judge's verdict is audited.
    """

    def __init__(self, rows: list[Example], used: Collection[str], seed: int, cluster: str | None = None) -> None:
        self.size, self.used = len(rows), used
        self.examples: list[Example] = []
        self.logged: list[Any] = []
        self.by_key: dict[str, int] = {}
        self.by_id: dict[str, int] = {}
        inputs = np.array([self._number(row, input_key(row, used)) for row in rows], np.intp)
        self.keys = list(self.by_key)
        self.repeats = np.bincount(inputs)
        # A row's place depends on its content alone, so it keeps that place when the log is sorted or grows.
        seen: Counter[tuple[str, ...]] = Counter()
        names = []
        for row, number in zip(rows, inputs, strict=True):
            seen[kind := (self.keys[number], *row.slices)] += 1
            names.append("\0".join([str(seed), *kind, str(seen[kind])]))
        units: dict[str, int] = {}
        unit_of = [
            units.setdefault((cluster and cluster_of(row, cluster)) or self.keys[number], len(units))
            for row, number in zip(rows, inputs, strict=True)
        ]
        rounding = _draws("rounding", (f"{seed} {unit}" for unit in units))
        kept = np.flatnonzero(thinned(np.array(unit_of), _draws("keep", names), rounding))
        draws = _draws("visit", (names[row] for row in kept))
        visit, self.draws = kept[np.argsort(draws)], np.sort(draws)
        self.order: Indices = inputs[visit]
        self.audit_draws = _draws("audit", (names[row] for row in visit))
        members = defaultdict(list)
        for place, row_number in enumerate(visit):
            for name in rows[row_number].slices:
                members[name].append(place)
        named = sorted({name for row in rows for name in row.slices})
        self.slices: dict[str, Indices] = {OVERALL: np.arange(len(visit))}
        self.slices |= {name: np.array(members[name], np.intp) for name in named}

    def _number(self, row: Example, key: str) -> int:
        number = self.by_key.setdefault(key, len(self.by_key))
        # A log may use one id, such as a conversation's, for several inputs.
        name = row.id if self.by_id.get(row.id, number) == number else f"{row.id}~{key[:8]}"
        self.by_id[name] = number
        if number == len(self.examples):
            self.examples.append(replace(row, id=name, expected=None, split="dev"))
            self.logged.append(row.expected)
        elif self.logged[number] is None:
            self.logged[number] = row.expected
        return number


def _draws(purpose: str, names: Iterable[str]) -> Floats:
    return np.fromiter((draw(purpose, name) for name in names), float)
