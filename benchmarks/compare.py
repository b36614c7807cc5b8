"""Times `slmgate compare` on 100,000 pairs over 50 slices, as a whole process."""

import json
import random
import tempfile
from pathlib import Path

from benchmarks.tools import SLMGATE, timed

PAIRS, SLICES = 100_000, 50


def binary(rng):
    old = rng.random() < 0.8
    return int(old), int(old ^ (rng.random() < 0.1))


def graded(rng):
    old = rng.random()
    return old, min(max(old + rng.gauss(-0.001, 0.1), 0), 1)


def measure(folder, draw):
    """Slices are drawn at random, so about half fall short of 2,000 examples and need the bootstrap."""
    rng = random.Random(0)
    rows = [(f"e{number}", draw(rng), [f"s{rng.randrange(SLICES)}"]) for number in range(PAIRS)]
    for side, name in enumerate(["old.jsonl", "new.jsonl"]):
        lines = (json.dumps({"id": id, "score": scores[side], "slices": tags}) + "\n" for id, scores, tags in rows)
        (folder / name).write_text("".join(lines))
    cost = timed([SLMGATE, "compare", "old.jsonl", "new.jsonl", "--json"], folder)
    assert cost.json["rows"][0]["n"] == PAIRS
    return f"{cost.seconds:.1f} s | {cost.cpu_seconds:.1f} s | {cost.peak_mb:.0f} MB"


if __name__ == "__main__":
    print("| scores | time | CPU | peak memory |\n|---|---|---|---|")
    for draw in (binary, graded):
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {draw.__name__} | {measure(Path(folder), draw)} |")
