"""What a result offers, and a project over several calls."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import slmgate
from slmgate.errors import UsageError
from slmgate.results import Decision


def old(messages):
    return messages[-1]["content"].upper()


def new(messages):
    return "" if int(messages[-1]["content"].split()[1]) % 4 == 1 else old(messages)


@pytest.fixture
def blocked(rows):
    return slmgate.gate(new, old, data=rows, critical="lang:de")


def test_the_truth_value_is_the_verdict(rows, blocked):
    passed = slmgate.gate(lambda messages: old(messages), old, data=rows)
    inconclusive = slmgate.gate(lambda messages: None, old, data=rows)
    assert [(bool(one), one.passed) for one in (passed, blocked, inconclusive)] == [(True, True), *[(False, False)] * 2]
    passed.require()
    assert isinstance(blocked, Decision)
    assert repr(blocked).startswith("<Decision decision='block', candidate='new', baseline='old', because='")
    assert len(repr(blocked)) < 200


def test_require_says_what_the_terminal_says(blocked, capsys):
    with pytest.raises(AssertionError) as raised:
        blocked.require()
    assert str(raised.value).startswith("BLOCK")
    assert "lang:de" in str(raised.value)
    assert "\x1b" not in str(raised.value)
    assert capsys.readouterr().out == ""


def test_other_checks_fail_as_their_commands_do(rows, jsonl):
    assert slmgate.run(new, data=rows)
    with pytest.raises(AssertionError, match=r"200 of 200 examples have no score.*ZeroDivisionError"):
        slmgate.run(lambda messages: 1 / 0, data=rows).require()
    data = jsonl("data.jsonl", rows)
    assert slmgate.overlap(jsonl("clean.jsonl", [{"text": "something else"}]), against=[data])
    with pytest.raises(AssertionError, match="e3 is in"):
        slmgate.overlap(jsonl("leaked.jsonl", rows[3:4]), against=[data]).require()


def test_save_goes_by_suffix(blocked, project):
    for suffix in ("html", "md", "xml", "json"):
        blocked.save(f"reports/gate.{suffix}")
    texts = {path.suffix: path.read_text() for path in (project / "reports").iterdir()}
    assert all("lang:de" in text for text in texts.values())
    assert texts[".html"].lower().startswith("<!doctype html")
    assert ElementTree.fromstring(texts[".xml"]).find(".//failure") is not None
    assert json.loads(texts[".json"])["decision"] == "block"
    with pytest.raises(UsageError, match="suffix"):
        blocked.save("gate.pdf")


def test_tables(rows, blocked):
    assert blocked.to_pandas().set_index("slice").delta.to_dict() == {"overall": -0.25, "lang:de": -0.5, "lang:en": 0}
    assert list(blocked.to_pandas("changed")["candidate.output"]) == [""] * 50
    assert list(slmgate.run(old, new, data=rows).to_pandas()["metrics.score"]) == [1, 0.75]
    with pytest.raises(UsageError, match="Did you mean 'reasons'"):
        blocked.to_pandas("reason")


def test_text_stays_text_in_a_notebook(rows):
    markup = "<img src=x onerror=alert(1)>"
    rows = [row | {"slices": [markup]} for row in rows]
    model = slmgate.FunctionModel(new, name=markup)
    for result in (slmgate.gate(model, old, data=rows), slmgate.run(model, data=rows), slmgate.plan(data=rows)):
        assert "&lt;img" in result._repr_html_()
        assert "<img" not in result._repr_html_()


def test_a_project_serves_several_calls(rows):
    project = slmgate.Project(data=iter(rows), policy={"critical": ["lang:de"]}, limit=120)
    rows[0]["expected"] = "changed later"
    assert [run.n for run in project.run(old, new).runs] == [120, 120]
    assert project.run(old, limit=None).runs[0].metrics["score"] == 1
    assert project.run(old, data=rows[:1]).runs[0].metrics["score"] == 0
    assert project.run(old).runs[0].generated == 120
    assert not project.gate(new, old)
    lenient = project.gate(new, old, policy={"max_drop": 0.9})
    assert lenient
    assert list(lenient.policy["critical"]) == ["lang:de"]
    assert {one.slice for one in project.plan().slices if one.critical} == {"overall", "lang:de"}


@pytest.mark.parametrize("better", [slmgate.FunctionModel(old, version="2"), [f"WORD {i}" for i in range(200)]])
def test_a_pinned_value_is_promoted_and_then_is_the_baseline(rows, better):
    project = slmgate.Project(task={"name": "words", "data": rows})
    project.gate(better, new).require()
    lock = slmgate.promote(better, config=project.config)
    decision = project.gate(new)
    assert (decision.decision, decision.baseline.model) == ("block", lock.model)


def test_the_public_names_need_no_heavy_library():
    program = "import sys, slmgate; from slmgate import *; print('gate' in dir(slmgate), 'torch' in sys.modules)"
    program += "; slmgate.errors.UsageError, slmgate.results.Decision"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout.split() == [
        b"True",
        b"False",
    ]
