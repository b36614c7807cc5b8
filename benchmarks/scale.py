"""Large work: ten times the examples, a shadow on a long log, and a model that is gated again and again."""

import statistics
import tempfile
import time
from collections import deque
from pathlib import Path

from support.server import Server

import slmgate
from benchmarks.served import echoes
from benchmarks.tools import SLMGATE, row, table, timed, write_lines

SIZES = (20_000, 200_000)
LOG_ROWS, GATES = 500_000, 200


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


def long_log(url):
    with tempfile.TemporaryDirectory() as scratch:
        folder, numbers = Path(scratch), range(LOG_ROWS)
        write_lines(folder / "log.jsonl", ({"input": f"q {i}", "output": f"q {i}"} for i in numbers))
        shadow = timed([SLMGATE, "shadow", url, "--allow-unpinned", "--traffic", "log.jsonl", "--json"], folder)
        assert shadow.json["decision"] in ("pass", "warn")
        return shadow


def repeated_gates():
    """The CPU seconds of the first and the last few gates of one blocked model, each under another policy."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, seconds = Path(scratch), []
        (folder / "slmgate.yaml").write_text("tasks: {t: {data: data.jsonl}}")
        write_lines(folder / "data.jsonl", echoes(300))
        for name, wrong in (("old", 0), ("new", 60)):
            rows = ({"id": f"e{i}", "output": "no" if i < wrong else f"q {i}"} for i in range(300))
            write_lines(folder / f"{name}.jsonl", rows)
        for number in range(GATES):
            start, options = time.process_time(), {"config": folder / "slmgate.yaml", "policy": {"seed": number}}
            assert slmgate.gate(folder / "new.jsonl", folder / "old.jsonl", **options).decision == "block"
            seconds.append(time.process_time() - start)
        return statistics.median(seconds[1:6]), statistics.median(seconds[-5:])


if __name__ == "__main__":
    with Server() as server:
        server.requests = server.headers = deque(maxlen=1)
        small, large = (costs(n, server.url) for n in SIZES)
        shadow = long_log(server.url)
    table("command", "20,000, s", "200,000, s", "ratio", "peak memory at 200,000, MB")
    for name, few, many in zip(("run", "gate", "history"), small, large, strict=True):
        row(f"`{name}`", few.seconds, many.seconds, many.seconds / few.seconds, round(many.peak_mb))
    early, late = repeated_gates()
    print(f"\nA shadow on {LOG_ROWS:,} rows takes {shadow.cpu_seconds:.1f} CPU seconds and {shadow.peak_mb:.0f} MB.")
    print(f"A gate after {GATES} gates takes {late / early:.2f} times as long as the first ones.")
