"""The embedded backends beside their peers: python -m benchmarks.embedded [ROW...] [OPTIONS].

The workloads need the public data that `benchmarks.canary` describes, with gsm8k, mmlu, banking77 and receipts too.
The GGUF rows also time the program in $LLAMA_SERVER, which should be built for this CPU.
"""

import argparse
import json
import os
import tempfile
from functools import partial
from pathlib import Path

import yaml

from benchmarks import workloads
from benchmarks.canary import DATA, TASKS
from benchmarks.side_by_side import Result, command, compare, estimate, exported, harness, ours, plain, total
from benchmarks.tools import RIVALS, SMALL_MODEL, gguf, table, write_harness_task, write_lines
from slmgate.data.tickets import make_tickets

LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
SEEING_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = ("What is the total? Answer with the number only.", "What is the date?", "Which company issued it?")
CANARY_ITEMS, BLOCK_TICKETS, RECEIPT_TOKENS = 40, 1200, 16


def checkpoint(folder, options, name, work, model=SMALL_MODEL, *, with_harness=True, sampled=True):
    sample = options.sample if sampled else len(work.chats)
    peers = {f"`generate`, on {sample}": partial(plain, folder, "transformers", model, work, sample)}
    peers[f"`generate_batch`, on {sample}"] = partial(plain, folder, "generate_batch", model, work, sample)
    if with_harness:
        peers[f"lm-eval, on {sample}"] = partial(harness, folder, model, work, sample)
    compare(
        f"{name}, {len(work.chats)} prompts",
        options.repeats,
        partial(ours, folder, model, work),
        _chosen(peers, options),
    )


def quantized(folder, options, name, work):
    """slmgate sorts its prompts, so its time holds for both orders. The peer reuses only the previous prompt."""
    path, mixed = gguf("Q8_0"), work.shuffled()

    def shuffled():
        result = plain(folder, "llamacpp", path, mixed, options.sample)
        answers = dict(zip(map(json.dumps, mixed.chats), result.outputs, strict=False))
        return result._replace(outputs=[answers.get(json.dumps(chat)) for chat in work.chats])

    peers = {
        "llama-cpp-python, grouped": partial(plain, folder, "llamacpp", path, work, len(work.chats)),
        f"llama-cpp-python, shuffled, on {options.sample}": shuffled,
    }
    if "LLAMA_SERVER" in os.environ:
        peers["llama-server, grouped"] = partial(plain, folder, "llama_server", path, work, len(work.chats))
    compare(f"{name}, Q8_0", options.repeats, partial(ours, folder, path, work), _chosen(peers, options))


def _chosen(peers, options):
    return {name: run for name, run in peers.items() if options.peer in name}


def canary(folder, options):
    """A canary runs two models. Both sides here are the 135M model, so lm-eval's one run is counted twice."""
    sides = {"a": {"source": SMALL_MODEL}, "b": {"source": SMALL_MODEL, "concurrency": 33}}
    (folder / "slmgate.yaml").write_text(yaml.safe_dump({"models": sides}))
    sample = options.sample

    def write_task(name, count):
        items = TASKS[name]["data"].read_text(encoding="utf-8").splitlines()[:count]
        write_lines(data := folder / f"{name}.{count}.jsonl", map(json.loads, items))
        keys = TASKS[name] | {"data": data, "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
        write_harness_task(folder, name, **keys)
        return data.stat().st_size

    def own():
        for name in TASKS:
            write_task(name, CANARY_ITEMS)
        flags = [flag for name in TASKS for flag in ("--task", name)]
        cost = command(folder, "canary", "b", "--baseline", "a", "--task-folder", "tasks", *flags)
        runs = [exported(folder, run)[:sample] for run in cost.json["baseline"]["runs"]]
        return Result(cost.seconds, cost.cpu_seconds, [item["scores"]["score"] for run in runs for item in run])

    def peer():
        scale = sum(write_task(name, CANARY_ITEMS) for name in TASKS) / sum(write_task(name, sample) for name in TASKS)
        once = estimate([RIVALS / "harness_run.py", SMALL_MODEL, ",".join(TASKS), 8], folder, scale)
        return total(once, once._replace(outputs=[]))

    name = f"canary, {CANARY_ITEMS} items each of ARC-Easy and HellaSwag"
    compare(name, options.repeats, own, {f"lm-eval, on {sample} of each": peer})


def block(folder, options):
    work, tickets = workloads.tickets(BLOCK_TICKETS), make_tickets(BLOCK_TICKETS, seed=0)
    write_lines(folder / "tickets.jsonl", (t | {"input": chat} for t, chat in zip(tickets, work.chats, strict=True)))
    scorer = {"type": "fields", "fields": {"order_id": "exact", "amount": "number", "currency": "exact"}}
    task = {"data": "tickets.jsonl", "decoding": {"max_tokens": work.max_tokens}, "scorers": [scorer]}
    (folder / "slmgate.yaml").write_text(yaml.safe_dump({"tasks": {"tickets": task}, "gate": {"critical": ["lang:*"]}}))

    chats, sample = {ticket["id"]: chat for ticket, chat in zip(tickets, work.chats, strict=True)}, []

    def own():
        cost = command(folder, "gate", SMALL_MODEL, "--baseline", LARGER_MODEL, "--early-stop")
        assert cost.json["decision"] == "block", cost.json["decision"]
        sides = (exported(folder, cost.json[side]["runs"][0]) for side in ("candidate", "baseline"))
        outputs = [{e["id"]: e["output"] for e in side if e["output"] is not None} for side in sides]
        sample[:] = sorted(outputs[0])[: options.sample]
        return Result(cost.seconds, cost.cpu_seconds, [side[name] for side in outputs for name in sample])

    def peer():
        # The peer is timed on tickets that slmgate ran before it stopped, so that their outputs can be compared.
        order = [*sample, *(name for name in chats if name not in sample)]
        ordered = work._replace(chats=[chats[name] for name in order])
        return total(*(harness(folder, model, ordered, options.sample) for model in (SMALL_MODEL, LARGER_MODEL)))

    name = f"to a block, 135M against 360M, {BLOCK_TICKETS:,} tickets"
    compare(name, options.repeats, own, {f"lm-eval, on {options.sample} for each model": peer})


def receipts(folder, options, questions):
    """Each receipt is one tile. The peer runs as many prompts as there are receipts, in batches of `--sample`."""
    found = list(map(json.loads, (DATA / "receipts/receipts.jsonl").read_text().splitlines()))
    asked = [{"image": str(DATA / "receipts" / one["image"]), "input": text} for one in found for text in questions]
    rows = [row | {"id": f"{place:04}", "expected": "-"} for place, row in enumerate(asked)]
    write_lines(folder / "all.jsonl", rows)
    write_lines(folder / "some.jsonl", rows[: len(found)])
    model = {"source": SEEING_MODEL, "processor": {"do_image_splitting": False}}
    (folder / "slmgate.yaml").write_text(yaml.safe_dump({"models": {"m": model}}))

    def own():
        cost = command(folder, "run", "m", "--data", "all.jsonl", "--scorer", "exact", "--max-tokens", RECEIPT_TOKENS)
        examples = sorted(exported(folder, cost.json["runs"][0]["id"]), key=lambda example: example["id"])
        return Result(cost.seconds, cost.cpu_seconds, [example["output"] for example in examples])

    script = [RIVALS / "plain_images.py", SEEING_MODEL, "some.jsonl", RECEIPT_TOKENS, options.sample]
    peers = {f"`generate`, on {len(found)}": partial(estimate, script, folder, len(questions))}
    compare(f"{len(found)} receipts, {len(rows)} prompts", options.repeats, own, peers)


ROWS = {
    "passages": lambda *at: checkpoint(*at, "8 questions on 8 passages", workloads.passages()),
    "passages-gguf": lambda *at: quantized(*at, "8 questions on 8 passages", workloads.passages()),
    "mmlu": lambda *at: checkpoint(*at, "5-shot MMLU", workloads.mmlu()),
    "mmlu-gguf": lambda *at: quantized(*at, "5-shot MMLU", workloads.mmlu()),
    "granite": lambda *at: checkpoint(
        *at, "Granite, 3-shot tickets", workloads.tickets(48), GRANITE, with_harness=False
    ),
    "unshared": lambda *at: checkpoint(
        *at, "nothing shared", workloads.unshared(32, 64), with_harness=False, sampled=False
    ),
    "receipts": lambda *at: receipts(*at, QUESTIONS[:1]),
    "receipts-shared": lambda *at: receipts(*at, QUESTIONS),
    "canary": canary,
    "block": block,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each program, for the median")
    parser.add_argument("--sample", type=int, default=16, help="prompts on which a slow peer is timed: one full batch")
    parser.add_argument("--peer", default="", help="where a row has several peers, only those with this in their name")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"no row is called {min(unknown)}")
    if not DATA.is_dir():
        parser.exit(message=f"The benchmark is left out: {DATA} does not exist.\n")
    table("work", "peer", "slmgate, s", "peer, s", "times as fast", "in CPU time", "equal outputs")
    for chosen in arguments.rows or ROWS:
        with tempfile.TemporaryDirectory() as scratch:
            ROWS[chosen](Path(scratch), arguments)
