"""The transformers engines once a model is loaded: python -m benchmarks.kernels [rate] [architectures] [busy]."""

import os
import statistics
import subprocess
import sys
import time
from contextlib import closing
from itertools import takewhile

import torch
from support.asking import answers, ask, texts
from support.tiny_models import tiny_identity, tiny_model, tiny_tokenizer

from benchmarks.tools import SMALL_MODEL, row, table
from slmgate.backends.embedded.torch_engine import borrowed, pack_linear_layers
from slmgate.backends.transformers import Transformers, TransformersSettings
from slmgate.data.tickets import make_tickets
from slmgate.settings import Place

# The weights of SmolLM2-135M that each token meets, and those that each row of logits meets.
LAYER_WEIGHTS, HEAD_WEIGHTS = 106_168_320, 28_311_552
REPEATS = 3
DEFAULTS = {"threads": torch.get_num_threads(), "context": 8192, "concurrency": 32, "batch_tokens": 512}
# Two layers, as wide as those of a real model of 350M parameters.
SIZES = {"hidden_size": 1024, "intermediate_size": 3072, "head_dim": 64, "num_attention_heads": 16}
ARCHITECTURES = {
    "gemma3": {},
    "gemma4": {"global_head_dim": 64},
    "gpt_oss": {"intermediate_size": 1024},
    "granitemoehybrid:mamba": {"shared_intermediate_size": 3072, "mamba_d_head": 256, "mamba_d_state": 32},
    "lfm2": {},
    "phi3:longrope": {
        "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 32, "long_factor": [2.0] * 32},
        "original_max_position_embeddings": 2048,
    },
    "qwen3_5": {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
}


def seconds(function, *arguments):
    started = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - started, result


def small_model(**settings):
    backend = Transformers(TransformersSettings(source=SMALL_MODEL, **settings), Place())
    answers(backend, [ask("Hello", max_tokens=2)])
    return closing(backend)


def rate():
    """The limit is the best of several large float32 products, by torch's plain kernel and by oneDNN's."""
    layer, rows = torch.nn.Sequential(torch.nn.Linear(2048, 2048, bias=False)), torch.randn(2048, 2048)
    layer.dtype, best = torch.float32, []
    for _ in range(2):
        best.append(2 * 2048**3 / min(seconds(layer, rows)[0] for _ in range(5)) / 1e9)
        pack_linear_layers(layer, keep_weights=True)
    table("float32", "tokens per second", "GFLOP/s in the weights", "share of the limit")
    row("a 2048 by 2048 product", "", f"{max(best):.0f}", "100%")
    tickets = [ticket["input"] for ticket in make_tickets(160, seed=0)]
    prompts = [ask(f"{n} " + " ".join(tickets[n::32]), max_tokens=1) for n in range(16)]
    stories = [ask(f"{n}. Once", max_tokens=32) for n in range(32)]
    with small_model(chat_template="plain") as model:
        for name, requests in (("reading prompts", prompts), ("writing 32 answers together", stories)):
            taken, found = seconds(answers, model, requests)
            written = sum(answer.completion_tokens for answer in found)
            tokens = sum(answer.prompt_tokens - 1 for answer in found) + written
            gflops = 2 * (tokens * LAYER_WEIGHTS + written * HEAD_WEIGHTS) / taken / 1e9
            row(name, f"{tokens / taken:.0f}", f"{gflops:.0f}", f"{gflops / max(best):.0%}")


def architectures():
    """Random weights, and prompts that share nothing. No answer ends early, which is the best case for `generate`."""
    tickets = make_tickets(32, seed=0)
    requests = [ask(f"{n} {ticket['input']}"[: 30 + 37 * n % 90], max_tokens=16) for n, ticket in enumerate(tickets)]
    tokenizer = tiny_tokenizer()

    def generate(model):
        for batch in (requests[:16], requests[16:]):
            prompts = [request.messages[0]["content"] for request in batch]
            inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
            for tokens in model.generate(**inputs, max_new_tokens=16, do_sample=False)[:, inputs.input_ids.shape[1] :]:
                yield tokenizer.decode(list(takewhile(lambda token: token != tokenizer.eos_token_id, tokens.tolist())))

    table("architecture", "path", "slmgate, s", "`generate`, batch 16, s", "times as fast", "equal outputs")
    for name, changes in ARCHITECTURES.items():
        model = tiny_model(name, **SIZES | {"initializer_range": 0.04} | changes)
        own, peer = [], []
        for _ in range(REPEATS):
            with borrowed(model, tokenizer, tiny_identity(**DEFAULTS)) as loaded:
                own.append(seconds(texts, loaded, requests))
            peer.append(seconds(list, generate(model)))
        equal = sum(ours == theirs for ours, theirs in zip(own[0][1], peer[0][1], strict=True))
        own, peer = (statistics.median(taken for taken, _ in runs) for runs in (own, peer))
        row(name, loaded.method(), own, peer, peer / own, f"{equal} of {len(requests)}")


def busy():
    """OpenMP's idle threads spin for a while before they sleep, and so take the core from the thread they wait for."""
    table("OpenMP's waiting", "alone, s", "beside one busy process, s", "beside two, s")
    os.environ.pop("OMP_WAIT_POLICY", None)
    choices = {"slmgate's default": {}, "OpenMP's default": {"GOMP_SPINCOUNT": "300000"}}
    for name, variables in (choices | {"passive": {"OMP_WAIT_POLICY": "PASSIVE"}}).items():
        os.environ.update(variables)
        with small_model() as model:
            row(name, *(_beside(count, model) for count in range(3)))
        for variable in variables:
            del os.environ[variable]


def _beside(count, model):
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        stories = (range(16 * batch, 16 * batch + 16) for batch in range(REPEATS))
        batches = ([ask(f"Write story number {count}{n:02}.", max_tokens=8) for n in numbers] for numbers in stories)
        return statistics.median(seconds(answers, model, batch)[0] for batch in batches)
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for part in sys.argv[1:] or ["rate", "architectures", "busy"]:
        {"rate": rate, "architectures": architectures, "busy": busy}[part]()
