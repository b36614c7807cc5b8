"""The viewer's pages on a store of 1,000 runs and one of 100,000 examples, loaded in Chromium."""

import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import psutil
from support.browser import chromium

import slmgate
from benchmarks.tools import row, table, write_lines
from slmgate.records import Example, Generation, Identity, Manifest, Outcome, Prompting, Run, Selection, digest
from slmgate.store.store import Store

RUNS, TASKS, SMALL, LARGE, SHEET = 1000, 10, 200, 100_000, 1000
TRAFFIC = 5000
REPEATS = 5
DRAW = random.Random(0)
WORDS = [DRAW.randbytes(DRAW.randint(1, 4)).hex() for _ in range(5000)]


def text(words):
    return " ".join(DRAW.choices(WORDS, k=words))


def examples(n):
    return [Example(f"e{i}", text(40), text(4), (f"lang:{i % 4}", f"team:{i % 20}")) for i in range(n)]


def store_run(store, model, task, examples):
    outcomes = []
    for example in examples:
        right = DRAW.random() < 0.8
        answer = store.add_generation(DRAW.randbytes(16).hex(), Generation(example.expected if right else text(4)))
        outcomes.append(Outcome(example, [answer], {"score": float(right)}, failure=None if right else "wrong answer"))
    manifest = Manifest(
        model=Identity(backend="recorded", pinned="verified", weights_sha256=digest(model), chat_template=text(300)),
        prompting=Prompting(system="Answer briefly."),
        dataset_sha256=digest(task),
        selection=Selection("dev", None, len(examples), digest(task)),
        scorers=[],
    )
    names = {"model": model, "task": task, "dataset": task, "time": "2026-01-01T00:00:00Z"}
    store.save_run(Run(id=manifest.run_id, **names, outcomes=outcomes, manifest=manifest))
    return manifest.run_id


def fill_store():
    tasks = [examples(SMALL) for _ in range(TASKS)]
    with Store(Path(".slmgate")) as store, store.transaction():
        small = [store_run(store, f"v{n // TASKS}", f"task{n % TASKS}", tasks[n % TASKS]) for n in range(RUNS)]
        return small[::TASKS], store_run(store, "v0", "large", examples(LARGE))


def start_shadow():
    """Two recorded models that disagree on a tenth of the traffic."""
    write_lines(Path("log.jsonl"), ({"id": f"t{n}", "input": text(40)} for n in range(TRAFFIC)))
    write_lines(Path("old.jsonl"), ({"id": f"t{n}", "output": "yes"} for n in range(TRAFFIC)))
    write_lines(Path("new.jsonl"), ({"id": f"t{n}", "output": "yes" if n % 10 else "no"} for n in range(TRAFFIC)))
    return slmgate.shadow("new.jsonl", "old.jsonl", traffic="log.jsonl", scorer="exact").id


def seconds(action, server):
    """By the clock, and of the server's CPU."""
    started, used = time.perf_counter(), sum(server.cpu_times()[:2])
    action()
    return time.perf_counter() - started, sum(server.cpu_times()[:2]) - used


def press(page, key):
    # The page takes no press just after a new item appears. That pause is for people, and is not timed.
    page.evaluate("document.body.ariaBusy = null")
    with page.expect_navigation():
        page.keyboard.press(key)


def browse(page, server, small, large, shadow):
    url, process = server.stdout.readline().strip(), psutil.Process(server.pid)

    def measure(name, action):
        first, *again = (seconds(action, process) for _ in range(1 + REPEATS))
        clock, cpu = map(statistics.median, zip(*again, strict=True))
        row(name, *(f"{value:.2f} s" for value in (first[0], clock, first[1], cpu)))

    def load(path):
        assert page.goto(url + path).ok

    pages = {
        "overview": "",
        "list of runs": "runs",
        "run of 100,000 examples": f"run?id={large}",
        "its last page of wrong answers in a slice": f"run?id={large}&grade=wrong&slice=lang:1&page=9999",
        "a search in it": f"run?id={large}&search={WORDS[0]}",
        "comparison of two runs of 200": f"compare?run={small[0]}&run={small[1]}",
        "table of five runs of 200": "table?" + "&".join(f"run={run}" for run in small[:5]),
        "a stored decision": f"decision?id={shadow}",
        "labelling screen of a shadow on 5,000 inputs": f"label?queue={shadow}",
    }
    for name, path in pages.items():
        measure(name, lambda path=path: load(path))
    measure("label an item of that shadow, and show the next", lambda: press(page, "a"))
    load("label?queue=sheet-0")
    measure("label an item of a sheet of 1,000, and show the next", lambda: press(page, "p"))


def main():
    with tempfile.TemporaryDirectory() as folder, chdir(folder), chromium() as browser:
        small, large = fill_store()
        shadow = start_shadow()
        rows = ({"id": f"r{n}", "input": text(40), "output": text(40), "human": ""} for n in range(SHEET))
        write_lines(Path("sheet.jsonl"), rows)
        command = [sys.executable, "-m", "slmgate", "view", "--no-open", "--label", "sheet.jsonl"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
            try:
                table("page", "first time", "again", "server CPU, first time", "server CPU, again")
                browse(browser.new_page(), server, small, large, shadow)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
