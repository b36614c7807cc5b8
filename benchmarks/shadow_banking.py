"""A real model against its own quantized build, with BANKING77 as traffic and its labels in place of a person.

python -m benchmarks.shadow_banking BANKING77_FOLDER BASELINE CANDIDATE [ROWS] [PROJECT_FOLDER]

Given all 77 intents, a 135M model names the first one every time. So this takes the queries of eight intents.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

import yaml

import slmgate
from slmgate.files.rows import read_rows
from slmgate.files.tables import write_table

INTENTS = [
    "card_arrival",
    "exchange_rate",
    "change_pin",
    "terminate_account",
    "top_up_failed",
    "cancel_transfer",
    "age_limit",
    "country_support",
]


def queries(file):
    rows = [row.values for row in read_rows(file) if row.values["category"] in INTENTS]
    random.Random(0).shuffle(rows)
    return [
        {"id": f"q{n}", "input": row["text"].strip(), "expected": row["category"].replace("_", " ")}
        for n, row in enumerate(rows)
    ]


def write_project(folder, data, size):
    labelled = queries(data / "train.csv")[:size]
    shots = {row["expected"]: row for row in queries(data / "test.csv")}
    write_table(folder / "labelled.jsonl", labelled)
    write_table(folder / "traffic.jsonl", [{"id": row["id"], "input": row["input"]} for row in labelled])
    write_table(folder / "shots.jsonl", shots.values())
    (folder / "intents.gbnf").write_text("root ::= " + " | ".join(map(json.dumps, shots)) + "\n")
    task = {
        "data": "labelled.jsonl",
        "system": "Name the topic of the message. The topics are: " + ", ".join(shots) + ".",
        "fewshot": "shots.jsonl",
        "grammar": "intents.gbnf",
        "decoding": {"max_tokens": 16},
    }
    (folder / "slmgate.yaml").write_text(yaml.safe_dump({"tasks": {"intents": task}}))
    return {row["id"]: row["expected"] for row in labelled}


def report(name, decision, labels):
    row = decision.rows[0]
    rules = ", ".join(sorted({reason.rule for reason in decision.reasons}))
    interval = f"{row.lo * 100:+.1f} to {row.hi * 100:+.1f}"
    print(f"| {name} | {decision.decision} | {row.n:,} | {labels:,} | {interval} | {rules} |", flush=True)


def main(data, baseline, candidate, size=400, folder=None):
    folder = Path(folder or tempfile.mkdtemp())
    gold = write_project(folder, Path(data), int(size))
    work = {"task": "intents", "config": folder / "slmgate.yaml"}
    whole = slmgate.gate(candidate, baseline, **work)
    print("| labels | decision | inputs | labels asked | 95% interval, points | reasons |\n|---|---|---|---|---|---|")
    report("all", whole, len(gold))
    labels, asked = None, []
    while True:
        decision = slmgate.shadow(candidate, baseline, traffic=folder / "traffic.jsonl", labels=labels, **work)
        if not decision.shadow.next:
            break
        asked += decision.shadow.next
        write_table(labels := folder / "labels.jsonl", [{"id": id, "expected": gold[id]} for id in asked])
    report("only the disagreements", decision, len(asked))
    row = whole.rows[0]
    print(f"\nWith all labels, the baseline scores {row.baseline:.1%} and the candidate {row.candidate:.1%}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
