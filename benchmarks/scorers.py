"""CPU seconds to check 4,000 examples and score an output of each, scorer by scorer."""

import json
import tempfile
import time
from pathlib import Path

from slmgate.records import Generation
from slmgate.runs.scoring import Scoring
from slmgate.runs.workspace import Workspace

N = 4000
TRIES = 5
WORKING = "She has 16 - 7 = 9 eggs left.\nAt $2 each, they bring in 9 * 2 = $18 a day.\n" * 3
TIMER = {"name": "set_timer", "parameters": {"type": "object", "properties": {"minutes": {"type": "integer"}}}}


def cases(n):
    """Each scorer's example and output. Every fifth output is wrong."""
    given = n + (n % 5 == 0)
    order = {"queue": "refund", "order_id": "A-17", "total": n}
    call = {"name": "set_timer", "arguments": {"minutes": n}}
    called = json.dumps({**call, "arguments": {"minutes": given}})
    return {
        "exact": ({"expected": f"label {n}"}, f"label {given}"),
        "check": ({"check": {"type": "substr", "value": f"is {n}."}}, f"{WORKING}The answer is {given}."),
        "f1": ({"expected": f"the house at number {n}"}, f"A house at number {given}."),
        "number": ({"expected": f"#### {n}"}, f"{WORKING}The answer is {given}."),
        "choice": ({"expected": "ABCD"[n % 4]}, f"The answer is **({'ABCD'[given % 4]})**."),
        "label": ({"expected": f"intent_{n % 77}"}, f"intent_{given % 77}"),
        "spans": ({"expected": {"city": "Oslo", "nights": n}}, json.dumps({"city": "Oslo", "nights": given})),
        "chrf": (
            {"expected": f"Das Haus mit der Nummer {n} steht leer."},
            f"Das Haus mit der Nummer {given} steht leer.",
        ),
        "fields": ({"expected": order}, json.dumps({**order, "total": given})),
        "tool_calls": ({"expected": [call], "tools": [{"function": TIMER}]}, f"<tool_call>{called}</tool_call>"),
    }


def measure(scorer, folder):
    rows, outputs = zip(*(cases(n)[scorer] for n in range(N)), strict=True)
    data = folder / f"{scorer}.jsonl"
    data.write_text("".join(json.dumps({"input": str(n), **row}) + "\n" for n, row in enumerate(rows)))
    generations = [[Generation(output)] for output in outputs]
    with Workspace({"data": data, "scorer": scorer}) as opened:
        [task] = opened.tasks
        seconds = []
        for _ in range(TRIES):
            started = time.process_time()
            outcomes = Scoring(task, opened.model).outcomes(task.examples, generations)
            seconds.append(time.process_time() - started)
    assert sum(outcome.scores["score"] == 1 for outcome in outcomes) == N * 4 / 5
    return sorted(seconds)[TRIES // 2]


def main():
    print(f"| scorer | CPU seconds for {N:,} outputs |\n|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for scorer in cases(0):
            print(f"| `{scorer}` | {measure(scorer, Path(folder)):.2f} |")


if __name__ == "__main__":
    main()
