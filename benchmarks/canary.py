"""The canary against lm-eval run directly, on ARC-Easy and HellaSwag from local files.

They are looked for in $BENCHMARK_DATA, or else in ../shared/data, as arc-easy/ARC-Easy-test.jsonl and
hellaswag/hellaswag.jsonl.
"""

import os
import tempfile
from pathlib import Path

import slmgate
from benchmarks.tools import ROOT, SMALL_MODEL, gguf, harness_samples, peer, row, table, timed, write_harness_task

LIMIT = 100
DATA = Path(os.environ.get("BENCHMARK_DATA") or ROOT.parent / "shared/data")
TASKS = {
    "arc_easy_local": {
        "data": DATA / "arc-easy/ARC-Easy-test.jsonl",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_target": "{{choices.label.index(answerKey)}}",
        "doc_to_choice": "{{choices.text}}",
    },
    "hellaswag_local": {
        "data": DATA / "hellaswag/hellaswag.jsonl",
        "doc_to_text": "{{activity_label}}: {{ctx}}",
        "doc_to_target": "label",
        "doc_to_choice": "endings",
    },
}


def compare(folder, name):
    write_harness_task(folder, name, **TASKS[name], output_type="multiple_choice", metric_list=[{"metric": "acc"}])
    flags = f"run --model hf --model_args pretrained={SMALL_MODEL},dtype=float32 --device cpu --batch_size 8 "
    flags += f"--tasks {name} --include_path tasks --limit {LIMIT} --apply_chat_template --log_samples -o {name}"
    timed([peer("lm_eval"), *flags.split()], folder)
    direct = [sample["acc"] for sample in harness_samples(folder / name)]
    (config := folder / "slmgate.yaml").touch()
    decision = slmgate.canary(
        gguf("F16"), SMALL_MODEL, tasks=[name], limit=LIMIT, task_folder=folder / "tasks", config=config
    )
    cells = []
    for side in (decision.baseline, decision.candidate):
        scores = [one["scores"]["score"] for one in slmgate.export(side.runs[0], config=config)]
        cells += [round(sum(scores)), sum(a == b for a, b in zip(scores, direct, strict=True))]
    row(name, round(sum(direct)), *cells)


if __name__ == "__main__":
    table(
        f"{LIMIT} items", "lm-eval, right", "canary, right", "items that agree", "F16 GGUF, right", "items that agree"
    )
    with tempfile.TemporaryDirectory() as scratch:
        for task, keys in TASKS.items():
            if keys["data"].exists():
                compare(Path(scratch), task)
            else:
                print(f"{task} is left out: {keys['data']} does not exist.")
