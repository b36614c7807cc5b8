"""Whether the device lane's timings are true: against set delays, and against llama.cpp's own clock."""

import json
import shutil
import statistics
import tempfile
import urllib.request
from contextlib import chdir, closing
from pathlib import Path

from support.asking import ask
from support.server import Server

import slmgate
from benchmarks.tools import gguf, row, table, write_lines
from slmgate.backends.embedded.backend import default_threads
from slmgate.backends.llama_server import LlamaServer, LlamaServerSettings
from slmgate.settings import Place

STORIES = [f"Write a long story about a {thing}." for thing in ("dragon", "ship", "robot", "forest")]
MAX_TOKENS, ROUNDS = 48, 3


def measured(model):
    return slmgate.measure(model, data="data.jsonl", max_tokens=MAX_TOKENS, sustained_seconds=0, allow_unpinned=True)


def compare(name, truth, found):
    row(name, f"{truth:.1f}", f"{found:.1f}", f"{found / truth - 1:+.1%}")


def set_delays(first, between):
    with Server(lambda _: "word " * 20 + "end", delay=first, token_delay=between) as server:
        resources = measured(server.url)
    compare("set delay: first token, ms", first * 1000, resources.first_token_cold.p50 * 1000)
    compare("set delay: tokens/s", 1 / between, resources.decode_tokens_per_second)


def library_speed(path):
    import llama_cpp

    threads = default_threads()
    model = llama_cpp.Llama(path, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False)
    for story in STORIES:
        model.create_chat_completion(ask(story).messages, temperature=0, max_tokens=MAX_TOKENS)
    counted = llama_cpp.llama_perf_context(model.ctx)
    return 1000 * counted.n_eval / counted.t_eval_ms


def server_speed(server):
    speeds = []
    for story in STORIES:
        body = json.dumps(server.body(ask(story, max_tokens=MAX_TOKENS))).encode()
        with urllib.request.urlopen(f"{server.endpoint}/v1/chat/completions", body) as reply:
            speeds.append(json.load(reply)["timings"]["predicted_per_second"])
    return statistics.harmonic_mean(speeds)


def in_turns(name, theirs, model):
    """Medians of rounds that alternate, since a machine's speed drifts."""
    rounds = [(theirs(), measured(model).decode_tokens_per_second) for _ in range(ROUNDS)]
    compare(name, *map(statistics.median, zip(*rounds, strict=True)))


if __name__ == "__main__":
    path = gguf("Q8_0")
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        write_lines(Path("data.jsonl"), ({"input": story, "expected": "-"} for story in STORIES))
        table("figure", "truth", "slmgate", "off by")
        set_delays(0.05, 0.01)
        set_delays(0.4, 0.05)
        in_turns("Q8_0 embedded, tokens/s, by `llama_perf_context`", lambda: library_speed(path), path)
        if shutil.which("llama-server"):
            with closing(LlamaServer(LlamaServerSettings(source=path), Place())) as backend:
                url = f"{backend.server.endpoint}/v1"
                in_turns("Q8_0 on llama-server, tokens/s, by its `timings`", lambda: server_speed(backend.server), url)
