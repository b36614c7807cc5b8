"""Times slmgate and its peers on one workload, each as a whole process that starts with nothing stored."""

import json
import shutil
import statistics
import sys
from functools import cache
from typing import NamedTuple

import slmgate
from benchmarks.tools import RIVALS, SLMGATE, row, timed, write_harness_task, write_lines

HARNESS_BATCH = 16


class Result(NamedTuple):
    """For a peer that was timed on a sample, the times are estimates for the whole workload."""

    seconds: float
    cpu_seconds: float
    outputs: list


@cache
def tokenizer(model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model)


def command(folder, *arguments):
    shutil.rmtree(folder / ".slmgate", ignore_errors=True)
    return timed([SLMGATE, *arguments, "--json"], folder)


def exported(folder, run):
    return list(slmgate.export(run, config=folder / "slmgate.yaml"))


def ours(folder, model, work):
    rows = ({"id": f"{place:04}", "input": chat, "expected": "-"} for place, chat in enumerate(work.chats))
    write_lines(folder / "chats.jsonl", rows)
    (folder / "slmgate.yaml").write_text("")
    cost = command(folder, "run", model, "--data", "chats.jsonl", "--scorer", "exact", "--max-tokens", work.max_tokens)
    outputs = [example["output"] for example in exported(folder, cost.json["runs"][0]["id"])]
    return Result(cost.seconds, cost.cpu_seconds, outputs)


def plain(folder, runtime, model, work, sample):
    (folder / "chats.json").write_text(json.dumps(work.chats[:sample]))
    script = [RIVALS / "plain_runtimes.py", runtime, model, "chats.json", work.max_tokens]
    return estimate(script, folder, _scale(work, sample))


def harness(folder, model, work, sample):
    prompts = tokenizer(model).apply_chat_template(work.chats[:sample], add_generation_prompt=True, tokenize=False)
    write_lines(folder / "prompts.jsonl", ({"prompt": prompt, "expected": "-"} for prompt in prompts))
    write_harness_task(
        folder,
        "prompts",
        folder / "prompts.jsonl",
        output_type="generate_until",
        doc_to_text="prompt",
        doc_to_target="expected",
        generation_kwargs={"until": [], "max_gen_toks": work.max_tokens, "do_sample": False},
        metric_list=[{"metric": "exact_match"}],
    )
    return estimate([RIVALS / "harness_run.py", model, "prompts", HARNESS_BATCH], folder, _scale(work, sample))


def estimate(script, folder, scale):
    """Starting the peer counts once. Only the time that its loaded model took is multiplied by `scale`."""
    cost = timed([sys.executable, *script], folder)
    report = json.loads(cost.printed.splitlines()[-1])
    seconds, cpu_seconds = (
        total + report[key] * (scale - 1) for total, key in ((cost.seconds, "seconds"), (cost.cpu_seconds, "cpu"))
    )
    return Result(seconds, cpu_seconds, report["outputs"])


def total(*results):
    seconds, cpu_seconds, outputs = zip(*results, strict=True)
    return Result(sum(seconds), sum(cpu_seconds), [output for part in outputs for output in part])


def compare(name, repeats, own, peers):
    """`own` and each of `peers` is a function that runs once. They take turns, because a machine's speed drifts."""
    rounds = [[run() for run in (own, *peers.values())] for _ in range(repeats)]
    mine, *others = (
        Result(statistics.median(r.seconds for r in rs), statistics.median(r.cpu_seconds for r in rs), rs[0].outputs)
        for rs in zip(*rounds, strict=True)
    )
    for peer, result in zip(peers, others, strict=True):
        pairs = [(a, b) for a, b in zip(mine.outputs, result.outputs, strict=False) if None not in (a, b)]
        equal = sum(str(a).strip() == str(b).strip() for a, b in pairs)
        ratios = (result.seconds / mine.seconds, result.cpu_seconds / mine.cpu_seconds)
        row(name, peer, f"{mine.seconds:.1f}", f"{result.seconds:.1f}", *ratios, f"{equal} of {len(pairs)}")


def _scale(work, sample):
    """By the length of the prompts, since they differ and take most of the time."""
    lengths = [sum(len(message["content"]) for message in chat) for chat in work.chats]
    return sum(lengths) / sum(lengths[:sample])
