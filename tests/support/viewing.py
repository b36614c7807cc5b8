"""A small project for the viewer to show: recorded outputs, put through real runs and gates."""

import json
from pathlib import Path

import yaml
from support.decisions import HOSTILE

import slmgate

N = 240
SECRET = "kept-from-reviewers"


def write_lines(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def make_project():
    """In the current folder. `bad` is wrong on every third German ticket, and example e3 is hostile text."""
    examples = [
        {"id": f"e{n}", "input": HOSTILE if n == 3 else f"Ticket {n}: Straße", "expected": "refund"}
        | {"slices": ["lang:de" if n % 2 else "lang:en"]}
        for n in range(N)
    ]
    hidden = [{"id": f"h{n}", "input": f"{SECRET} {n}", "expected": "refund", "heldout": True} for n in range(4)]
    write_lines("tickets.jsonl", examples + hidden)
    slmgate.data_add("tickets.jsonl", name="tickets", heldout=0)
    for model, wrong in {"prod": {0}, "good": set(), "bad": {*range(3, N, 6), N}}.items():
        rows = enumerate(examples + hidden)
        write_lines(
            f"{model}.jsonl", [{"id": e["id"], "output": "return" if n in wrong else "refund"} for n, e in rows]
        )
    config = {
        "models": {name: {"source": f"{name}.jsonl"} for name in ("prod", "good", "bad")},
        "tasks": {"intent": {"data": "tickets", "system": "Name the intent.", "prompt": "Customer: {{ input }}"}},
        "gate": {"baseline": "prod", "critical": ["lang:*"]},
    }
    Path("slmgate.yaml").write_text(yaml.safe_dump(config))
    decisions = {model: slmgate.gate(model, split="all") for model in ("good", "bad")}
    return {"prod": decisions["bad"].baseline.runs[0]} | {name: d.candidate.runs[0] for name, d in decisions.items()}


def tab_to(page, target):
    """Moves the focus with the keyboard alone."""
    element = target.element_handle()
    for _ in range(60):
        if element.evaluate("element => element === document.activeElement"):
            return
        page.keyboard.press("Tab")
    raise AssertionError(f"Tab does not reach {target}")


def press(page, key, target=None):
    """Presses a key that leads to another page, after tabbing to `target`."""
    page.locator("body:not([aria-busy])").wait_for()
    if target:
        tab_to(page, target)
    with page.expect_navigation():
        page.keyboard.press(key)
