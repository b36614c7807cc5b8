"""`slmgate init FILE` starts a project from the user's own examples."""

import logging

import pytest

import slmgate
from slmgate.config.loading import load_config
from slmgate.errors import UsageError


def tickets(n=120):
    return [
        {"id": f"t{i}", "input": f"Ticket {i}", "expected": ("refund", "late")[i % 2], "lang": ("de", "en")[i < 60]}
        | {"meta": {"tier": "abc"[i % 3]}, "customer": f"c{i}", "prediction": "xy"[i % 2]}
        for i in range(n)
    ]


def test_the_project_gates_as_it_is_written(project, jsonl, caplog):
    caplog.set_level(logging.INFO, "slmgate")
    jsonl("tickets.jsonl", rows := tickets())
    jsonl("old.jsonl", [{"id": row["id"], "output": row["expected"].title()} for row in rows])
    jsonl("new.jsonl", [{"id": row["id"], "output": row["expected"] if row["lang"] == "en" else "?"} for row in rows])
    slmgate.init("gate", data="tickets.jsonl", baseline="old.jsonl")
    assert "Ticket 0" in caplog.text
    config = load_config("gate/slmgate.yaml")
    task = config.tasks["tickets"]
    assert (task.scorers, task.columns.slices, config.gate.critical) == (("label",), ("lang", "meta.tier"), ("lang:*",))
    decision = slmgate.gate(project / "new.jsonl", suite="full", config="gate/slmgate.yaml")
    assert {reason.slice for reason in decision.reasons if reason.level == "block"} >= {"overall", "lang:de"}


@pytest.mark.parametrize("name", ["a: b", "#x", "007", "no", "$task", "größe, [1]"])
def test_any_name_of_a_file_or_column_stays_as_it_is(project, jsonl, name):
    jsonl(f"{name}.jsonl", [{"input": f"{i} + 0?", name: str(i % 3)} for i in range(30)])
    slmgate.init(data=f"{name}.jsonl", columns={"expected": name})
    config = load_config()
    task = config.tasks[name]
    assert (task.data, task.columns.expected, task.scorers) == (f"{name}.jsonl", name, ())
    assert config.suites["full"].tasks == (name,)


def test_nothing_is_written_until_the_golds_are_known(cli, project):
    (project / "q.csv").write_text("text;topic\nWhere is it?;late\nMoney back!;refund\n")
    assert "--expected topic" in cli("init", "q.csv", status=2).stderr
    assert "does not exist" in cli("init", "misspelt.csv", status=2).stderr
    assert [path.name for path in project.iterdir()] == ["q.csv"]
    assert "Where is it?" in cli("init", "q.csv", "--expected", "topic").stderr
    with pytest.raises(UsageError, match="exists already"):
        slmgate.init(data="q.csv", columns={"expected": "topic"})
