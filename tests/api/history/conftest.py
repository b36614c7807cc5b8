import json
import random

import pytest

import slmgate

N = 200


@pytest.fixture
def checkpoints(configure, jsonl):
    """Ten recorded models that each err on a few orders by chance. From the seventh on they drop German currencies."""
    examples = [
        {
            "id": f"e{n}",
            "input": f"ticket {n}",
            "expected": {"order": n, "currency": "EUR"},
            "slices": [f"lang:{'de' if n % 2 else 'en'}"],
        }
        for n in range(N)
    ]
    jsonl("data.jsonl", examples)
    names = [f"v{number}" for number in range(1, 11)]
    for number, name in enumerate(names, 1):
        draw = random.Random(number)
        said = [
            {"order": -1 if draw.random() < 0.05 else n, "currency": None if number >= 7 and n % 4 == 1 else "EUR"}
            for n in range(N)
        ]
        jsonl(f"{name}.jsonl", [{"id": f"e{n}", "output": json.dumps(answer)} for n, answer in enumerate(said)])
    configure(models={name: {"source": f"{name}.jsonl"} for name in names}, tasks={"t": {"data": "data.jsonl"}})
    return names


@pytest.fixture
def runs(checkpoints):
    return [slmgate.run(name).runs[0].id for name in checkpoints]
