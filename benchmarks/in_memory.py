"""What a gate costs on models that are already loaded, against the same models as checkpoints on disk."""

import os
import sys
import tempfile
import time
from contextlib import chdir

import psutil
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import slmgate
from benchmarks import workloads
from benchmarks.tools import row, table

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load():
    return AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")


def cpu_seconds():
    """Of this process, and of its workers whether or not they have ended."""
    me = psutil.Process()
    return sum(sum(process.cpu_times()[:4]) for process in (me, *me.children(recursive=True)))


def gated(candidate, baseline, workload):
    """Seconds, CPU seconds and both sides' outputs of a gate on an empty store."""
    rows = [{"id": str(number), "messages": chat, "expected": "-"} for number, chat in enumerate(workload.chats)]
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        started, used = time.perf_counter(), cpu_seconds()
        decision = slmgate.gate(candidate, baseline, data=rows, max_tokens=workload.max_tokens)
        cost = time.perf_counter() - started, cpu_seconds() - used
        runs = (*decision.baseline.runs, *decision.candidate.runs)
        return *cost, [example.output for run in runs for example in slmgate.show(run).examples]


if __name__ == "__main__":
    os.environ.pop("SLMGATE_HOME", None)
    count = int(sys.argv[1]) if sys.argv[1:] else 32
    torch.manual_seed(0)
    tokenizer, base = AutoTokenizer.from_pretrained(NAME), load()
    tuned = get_peft_model(load(), LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    for name, tensor in tuned.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(tensor, std=0.01)
    work = {f"{count} tickets": workloads.tickets(count), f"{count} unshared prompts": workloads.unshared(count, 24)}
    table("a LoRA against its base", "in memory, s", "CPU s", "from disk, s", "CPU s", "equal outputs")
    with tempfile.TemporaryDirectory() as folder:
        tuned.save_pretrained(folder)
        for name, workload in work.items():
            *memory, ours = gated((tuned, tokenizer), (base, tokenizer), workload)
            *disk, theirs = gated(folder, NAME, workload)
            equal = sum(one == other for one, other in zip(ours, theirs, strict=True))
            row(name, *(f"{seconds:.1f}" for seconds in (*memory, *disk)), f"{equal} of {len(ours)}")
