"""The starter project's 3-shot task on SmolLM2-135M, as whole processes. Name parts to run only those."""

import json
import sys
import tempfile
from pathlib import Path

import yaml

import slmgate
from benchmarks.tools import (
    RIVALS,
    SLMGATE,
    SMALL_MODEL,
    gguf,
    harness_samples,
    peer,
    row,
    table,
    timed,
    write_harness_task,
    write_lines,
)
from slmgate.data.tickets import make_tickets
from slmgate.runs.runner import Runner

N, MAX_TOKENS = 200, 64
BATCH_SIZES = (16, 32, 64)


def prepare(folder):
    """Answers are compared as text, which lm-eval can do as well. Returns the system prompt."""
    slmgate.init(folder)
    system = yaml.safe_load((folder / "slmgate.yaml").read_text())["tasks"]["tickets"]["system"]
    write_lines(
        folder / "tickets.jsonl", (t | {"expected": json.dumps(t["expected"])} for t in make_tickets(N, seed=0))
    )
    task = {"data": "tickets.jsonl", "system": system, "fewshot": "shots.jsonl", "scorers": ["exact"]}
    (folder / "slmgate.yaml").write_text(
        yaml.safe_dump({"tasks": {"t": task | {"decoding": {"max_tokens": MAX_TOKENS}}}})
    )
    with Runner({"config": folder / "slmgate.yaml"}) as runner:
        requests = runner.model(SMALL_MODEL).requests(runner.tasks[0], runner.tasks[0].examples)
    (folder / "chats.json").write_text(json.dumps([request.messages for request in requests]))
    return system


def ours(folder, model):
    cost = timed([SLMGATE, "run", model, "--json"], folder)
    return cost.seconds, [
        one["output"] for one in slmgate.export(cost.json["runs"][0]["id"], config=folder / "slmgate.yaml")
    ]


def plain(folder, runtime, model):
    cost = timed([sys.executable, RIVALS / "plain_runtimes.py", runtime, model, "chats.json", MAX_TOKENS], folder)
    return cost.seconds, cost.json


def harness(folder, system, batch_size):
    shots = [json.loads(line) for line in (folder / "shots.jsonl").read_text().splitlines()]
    write_harness_task(
        folder,
        "tickets",
        folder / "tickets.jsonl",
        output_type="generate_until",
        doc_to_text="input",
        doc_to_target="expected",
        num_fewshot=len(shots),
        fewshot_config={"sampler": "first_n", "samples": [s | {"expected": json.dumps(s["expected"])} for s in shots]},
        generation_kwargs={"until": [], "max_gen_toks": MAX_TOKENS, "do_sample": False},
        metric_list=[{"metric": "exact_match"}],
    )
    flags = (
        f"run --model hf --model_args pretrained={SMALL_MODEL},dtype=float32 --device cpu --batch_size {batch_size} "
    )
    flags += "--tasks tickets --include_path tasks --apply_chat_template --log_samples -o out --system_instruction"
    cost = timed([peer("lm_eval"), *flags.split(), system], folder)
    return cost.seconds, [sample["filtered_resps"][0] for sample in harness_samples(folder / "out")]


def compare(folder, name, result, own):
    expected = [json.loads(line)["expected"] for line in (folder / "tickets.jsonl").read_text().splitlines()]
    right, same = (
        sum(a.strip() == b.strip() for a, b in zip(result[1], other, strict=True)) for other in (expected, own[1])
    )
    row(name, f"{result[0]:.1f}", result[0] / own[0], right, same)


def llamacpp(folder, _):
    own = ours(folder, gguf("Q8_0"))
    compare(folder, "slmgate, Q8_0", own, own)
    compare(folder, "llama-cpp-python, one at a time", plain(folder, "llamacpp", gguf("Q8_0")), own)


def transformers(folder, system):
    own = ours(folder, SMALL_MODEL)
    compare(folder, "slmgate, float32", own, own)
    for size in BATCH_SIZES:
        compare(folder, f"lm-eval `hf`, batch {size}", harness(folder, system, size), own)
    compare(folder, "`generate`, batch 16", plain(folder, "transformers", SMALL_MODEL), own)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        system_prompt = prepare(Path(scratch))
        table("200 examples", "time, s", "over slmgate's", "right", "outputs equal to slmgate's")
        for part in sys.argv[1:] or ["llamacpp", "transformers"]:
            globals()[part](Path(scratch), system_prompt)
