"""`choose: options` against lm-eval run directly, item by item, on ARC-Easy from a local file."""

import json
import sys
import tempfile
from pathlib import Path

import slmgate
from benchmarks.canary import LIMIT, TASKS
from benchmarks.tools import SMALL_MODEL, harness_samples, peer, row, table, timed, write_harness_task
from slmgate.store.store import Store

ARC = TASKS["arc_easy_local"]


def direct(folder, lm_eval):
    metrics = [{"metric": "acc"}, {"metric": "acc_norm"}]
    write_harness_task(folder, "arc", **ARC, output_type="multiple_choice", metric_list=metrics)
    flags = f"run --model hf --model_args pretrained={SMALL_MODEL},dtype=float32 --device cpu --batch_size 8 "
    flags += f"--tasks arc --include_path tasks --limit {LIMIT} --apply_chat_template --log_samples -o out"
    timed([lm_eval, *flags.split()], folder)
    return harness_samples(folder / "out")


def chosen(folder, per_character):
    task = {"data": "arc.jsonl", "prompt": "Question: {{ input }}\nAnswer:"}
    task["choose"] = {"among": "options", "per_character": per_character}
    config = {"defaults": {"transformers": {"dtype": "float32"}}, "tasks": {"arc": task}}
    (folder / "slmgate.yaml").write_text(json.dumps(config))
    (run,) = slmgate.run(SMALL_MODEL, config=folder / "slmgate.yaml").runs
    with Store(folder / ".slmgate") as store:
        return {outcome.example.id: outcome for outcome in store.load_run(run.id).outcomes}


def compare(samples, outcomes, metric):
    same, difference = 0, 0.0
    for sample in samples:
        outcome, theirs = outcomes[sample["doc"]["id"]], [float(reply[0]) for reply in sample["filtered_resps"]]
        ours = outcome.generations[0].likelihoods.log_likelihoods
        difference = max(difference, *(abs(a - b) for a, b in zip(ours, theirs, strict=True)))
        lengths = [len(text) if metric == "acc_norm" else 1 for text in sample["doc"]["choices"]["text"]]
        merits = [total / length for total, length in zip(theirs, lengths, strict=True)]
        same += (outcome.output, outcome.scores["score"]) == ("ABCDE"[merits.index(max(merits))], sample[metric])
    right = sum(sample[metric] for sample in samples), sum(one.scores["score"] for one in outcomes.values())
    row(f"`{metric}`", *map(round, right), same, f"{difference:.0e}")


if __name__ == "__main__":
    if not ARC["data"].exists():
        sys.exit(f"{ARC['data']} does not exist.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "arc.jsonl").write_bytes(b"".join(ARC["data"].read_bytes().splitlines(keepends=True)[:LIMIT]))
        ours = {"acc": chosen(folder, False), "acc_norm": chosen(folder, True)}
        samples = direct(folder, sys.argv[1] if sys.argv[1:] else peer("lm_eval"))
    table(f"{LIMIT} items", "lm-eval, right", "slmgate, right", "same choice", "largest difference in log-likelihood")
    for metric, outcomes in ours.items():
        compare(samples, outcomes, metric)
