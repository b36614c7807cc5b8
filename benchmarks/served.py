"""2,000 requests to a server that answers at once, 32 at a time: what each tool itself costs.

`python -m benchmarks.served bare` leaves out lm-eval and Inspect, which are slow to install and to run.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from support.server import Server

from benchmarks.tools import RIVALS, SLMGATE, median, peer, row, table, timed, write_harness_task, write_lines

N = 2_000
TRIES = {"Inspect": 1, "lm-eval": 3}


def echoes(n):
    return ({"id": f"e{i}", "input": f"q {i}", "expected": f"q {i}", "slices": [f"s:{i % 10}"]} for i in range(n))


def light_commands(url):
    return {
        "slmgate": [SLMGATE, "run", f"{url}#m", "--data", "data.jsonl", "--allow-unpinned", "--concurrency", 32],
        "bare aiohttp": [sys.executable, RIVALS / "bare_client.py", url, "data.jsonl"],
    }


def heavy_commands(folder, url):
    write_harness_task(
        folder,
        "echo",
        folder / "data.jsonl",
        output_type="generate_until",
        doc_to_text="input",
        doc_to_target="expected",
        generation_kwargs={"until": ["\n"]},
        metric_list=[{"metric": "exact_match"}],
    )
    shutil.copy(RIVALS / "inspect_task.py", folder)
    served = f"model=m,base_url={url}/chat/completions,num_concurrent=32,tokenized_requests=False"
    harness = f"run --model local-chat-completions --model_args {served} --apply_chat_template --log_samples -o out"
    inspect = f"eval inspect_task.py --model openai-api/local/m --model-base-url {url} --max-connections 32"
    return {
        "lm-eval": [peer("lm_eval"), *harness.split(), "--tasks", "echo", "--include_path", "tasks"],
        "Inspect": [peer("inspect"), *inspect.split(), "--display", "none"],
    }


def requests(folder):
    table("tool", "CPU, s", "time, s", "CPU over slmgate's")
    costs = {}
    with Server() as server:
        heavy = {} if sys.argv[1:] == ["bare"] else heavy_commands(folder, server.url)
        for name, command in (light_commands(server.url) | heavy).items():
            tries = range(TRIES.get(name, 7))
            server.requests.clear()
            cost = costs[name] = median(
                timed(command, folder, SLMGATE_HOME=f"store{n}", LOCAL_API_KEY="none") for n in tries
            )
            assert len(server.requests) == N * len(tries), f"{name} sent {len(server.requests)} requests"
            row(name, cost.cpu_seconds, cost.seconds, cost.cpu_seconds / costs["slmgate"].cpu_seconds)


def stored(folder):
    for name, every in (("old", 7), ("new", 9)):
        write_lines(
            folder / f"{name}.jsonl", ({"id": f"e{i}", "output": f"q {i}" if i % every else "no"} for i in range(N))
        )
    gate = [SLMGATE, "gate", "new.jsonl", "--baseline", "old.jsonl", "--data", "data.jsonl"]
    timed(gate, folder)
    table("command", "time, s")
    for name, command in (("a gate of 2,000, all stored", gate), ("`slmgate --help`", [SLMGATE, "--help"])):
        row(name, median(timed(command, folder) for _ in range(9)).seconds)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_lines(Path(scratch, "data.jsonl"), echoes(N))
        stored(Path(scratch))
        requests(Path(scratch))
