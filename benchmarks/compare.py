"""Times `slmgate compare` on 100,000 pairs over 50 slices, as a whole process."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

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
    command = [sys.executable, "-m", "slmgate", "compare", "old.jsonl", "new.jsonl", "--json"]
    with (folder / "decision.json").open("w") as decision:
        started = time.perf_counter()
        usage = os.wait4(subprocess.Popen(command, cwd=folder, stdout=decision).pid, 0)[2]
        seconds = time.perf_counter() - started
    assert json.loads((folder / "decision.json").read_text())["rows"][0]["n"] == PAIRS
    return f"{seconds:.1f} s | {usage.ru_utime + usage.ru_stime:.1f} s | {usage.ru_maxrss / 1024:.0f} MB"


if __name__ == "__main__":
    print("| scores | time | CPU | peak memory |\n|---|---|---|---|")
    for draw in (binary, graded):
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {draw.__name__} | {measure(Path(folder), draw)} |")
