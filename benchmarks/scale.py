"""Ten times the examples: a run on a server that answers at once, a gate against a file, and their history."""

import tempfile
from collections import deque
from pathlib import Path

from support.server import Server

from benchmarks.served import echoes
from benchmarks.tools import SLMGATE, row, table, timed, write_lines

SIZES = (20_000, 200_000)


def costs(n, url):
    with tempfile.TemporaryDirectory() as scratch:
        folder, work = Path(scratch), ["--data", "data.jsonl", "--json"]
        write_lines(folder / "data.jsonl", echoes(n))
        write_lines(folder / "new.jsonl", ({"id": f"e{i}", "output": f"q {i}" if i % 50 else "no"} for i in range(n)))
        run = timed([SLMGATE, "run", url, *work, "--allow-unpinned", "--concurrency", 32], folder)
        gate = timed([SLMGATE, "gate", "new.jsonl", "--baseline", run.json["runs"][0]["id"], *work], folder)
        assert gate.json["rows"][0]["worse"] == n / 50
        history = timed([SLMGATE, "history", "--json"], folder)
        assert len(history.json["falls"]) == 1
        return run, gate, history


if __name__ == "__main__":
    with Server() as server:
        server.requests = server.headers = deque(maxlen=1)
        small, large = (costs(n, server.url) for n in SIZES)
    table("command", "20,000, s", "200,000, s", "ratio", "peak memory at 200,000, MB")
    for name, few, many in zip(("run", "gate", "history"), small, large, strict=True):
        row(f"`{name}`", few.seconds, many.seconds, many.seconds / few.seconds, round(many.peak_mb))
