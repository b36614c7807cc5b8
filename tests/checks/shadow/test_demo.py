import json

import slmgate
from slmgate.data.tickets import make_tickets


def test_the_demo_labels_until_it_has_a_verdict(jsonl, configure, project):
    """The demo keeps an edited config, so recorded outputs can stand in for its models."""
    tickets = make_tickets(3_000, seed=2)
    for name, every in {"prod": 10**6, "small": 4}.items():
        answers = (
            one["expected"] | {"amount": 0} if n % every == 1 else one["expected"] for n, one in enumerate(tickets)
        )
        jsonl(
            f"{name}.jsonl",
            [{"id": one["id"], "output": json.dumps(a)} for one, a in zip(tickets, answers, strict=True)],
        )
    models = {name: {"source": f"{name}.jsonl"} for name in ("prod", "small")}
    configure(models=models, tasks={"tickets": {"data": "tickets.jsonl"}})
    decision = slmgate.demo(project, shadow=True)
    assert decision.decision == "block" and 0 < decision.shadow.labelled <= 40
    assert "expected" not in (project / "traffic.jsonl").read_text()


def test_the_plan_tells_the_labels_of_a_shadow(project):
    (row,) = slmgate.plan(sizes=[300]).slices
    assert 50 < row.shadow_labels < 120 and row.shadow_labels == round(0.06 * row.shadow_inputs)
