"""A real model against its own quantized build, with BANKING77 as traffic and its labels in place of a person.

python -m benchmarks.shadow_banking test.csv BASELINE CANDIDATE [ROWS] [FOLDER]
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


def write_project(folder, rows, intents):
    labelled = [{"id": f"q{n}", "input": row["text"], "expected": row["category"]} for n, row in enumerate(rows)]
    write_table(folder / "labelled.jsonl", labelled)
    write_table(folder / "traffic.jsonl", [{"id": row["id"], "input": row["input"]} for row in labelled])
    (folder / "intents.gbnf").write_text("root ::= " + " | ".join(map(json.dumps, intents)) + "\n")
    task = {
        "data": "labelled.jsonl",
        "system": "Name the intent of the bank customer's message. The intents are: " + ", ".join(intents),
        "prompt": "Message: {{ input }}\nIntent:",
        "grammar": "intents.gbnf",
        "decoding": {"max_tokens": 24},
    }
    (folder / "slmgate.yaml").write_text(yaml.safe_dump({"tasks": {"intents": task}}))
    return {row["id"]: row["expected"] for row in labelled}


def report(name, decision, labels):
    row = decision.rows[0]
    print(f"| {name} | {decision.decision} | {row.n:,} | {labels:,} | {row.lo * 100:+.1f} to {row.hi * 100:+.1f} |")


def main(file, baseline, candidate, size=1_000, folder=None):
    folder = Path(folder or tempfile.mkdtemp())
    rows = [row.values for row in read_rows(file)]
    gold = write_project(folder, random.Random(0).sample(rows, int(size)), sorted({row["category"] for row in rows}))
    work = {"task": "intents", "config": folder / "slmgate.yaml"}
    whole = slmgate.gate(candidate, baseline, **work)
    print("| labels | decision | inputs | labels asked | 95% interval, points |\n|---|---|---|---|---|")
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
