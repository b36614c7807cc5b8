"""Draws a sheet to label from a log of production traffic."""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from slmgate.data.examples import SLICE_SEPARATOR, input_id
from slmgate.data.images import as_columns
from slmgate.data.selection import draw, question_key
from slmgate.records import OVERALL, Example, digest


@dataclass
class TrafficSample:
    """Keeps each slice's examples with the highest hash-based draws.

    This needs one pass, and ignores the log's order.
    """

    per_slice: int
    seed: int
    read: int = 0
    duplicates: int = 0
    excluded: int = 0
    _best: dict[str, list[tuple[float, str, Example]]] = field(default_factory=lambda: defaultdict(list))

    def take(self, traffic: Iterable[Example], known: Iterable[Example]) -> list[Example]:
        left_out = {digest(question_key(example)) for example in known}
        seen: set[str] = set()
        for example in traffic:
            self.read += 1
            key = digest(question_key(example))
            if key in seen:
                self.duplicates += 1
            elif key in left_out:
                self.excluded += 1
            else:
                self._offer(key, example)
            seen.add(key)
        drawn = {key: example for name in sorted(self._best) for _, key, example in sorted(self._best[name])}
        return list(drawn.values())

    def _offer(self, key: str, example: Example) -> None:
        entry = (draw("sample", str(self.seed), key), key, example)
        for name in example.slices or (OVERALL,):
            best = self._best[name]
            (heapq.heappush if len(best) < self.per_slice else heapq.heappushpop)(best, entry)


def sheet_row(example: Example, sheet: Path) -> dict[str, Any]:
    """The production answer is shown next to the empty label, because it may be wrong."""
    logged = {} if example.expected is None else {"logged_output": example.expected}
    return {
        "id": f"sample-{input_id(example.input)}",
        **as_columns(example.input, sheet),
        "expected": None,
        "slices": list(example.slices)
        if any(map(SLICE_SEPARATOR.search, example.slices))
        else "; ".join(example.slices),
        "source": example.source or "traffic",
        **logged,
        **example.extra,
    }
