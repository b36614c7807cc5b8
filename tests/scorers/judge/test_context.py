"""What a judge is shown of the example."""

import pytest
import yaml
from support.server import Server, prompt_of

import slmgate
from slmgate.errors import ConfigError, DataError
from slmgate.files.rows import read_rows
from slmgate.files.tables import write_table
from slmgate.scorers.base import Context
from slmgate.scorers.judge.archive import key_of
from slmgate.scorers.loading import load_scorer


@pytest.fixture
def asked():
    return []


@pytest.fixture
def configure(project, jsonl, asked):
    def reply(body):
        asked.append((body["messages"][0]["content"], prompt_of(body)))
        return "Verdict: pass"

    jsonl("qa.jsonl", [{"id": "q", "input": "Who?", "context": "Ann {{ wrote }} it.", "Tone": "dry"}])
    jsonl("new.jsonl", [{"id": "q", "output": "Ann"}])
    with Server(reply) as server:

        def write(rubric, **task):
            scorers = [{"type": "judge", "model": "referee", "rubric": rubric}]
            models = {"referee": {"source": server.url, "name": "referee", "unpinned": True}}
            tasks = {"qa": {"data": "qa.jsonl", "scorers": scorers, **task}}
            (project / "slmgate.yaml").write_text(yaml.safe_dump({"models": models, "tasks": tasks}))

        yield write


def test_the_judge_and_the_sheet_show_what_the_model_was_asked(configure, project, asked):
    configure("It sounds {{ Tone }}.", system="Be brief.", prompt="Read: {{ context }}\nNow: {{ input }}")
    slmgate.run("new.jsonl")
    [(system, material)] = asked
    assert "Rubric: It sounds dry." in system
    assert "system: Be brief.\n\nuser: Read: Ann {{ wrote }} it.\nNow: Who?" in material

    slmgate.judge_sheet("new.jsonl", output="sheet.csv")
    write_table("labels.csv", [row.values | {"human": "pass"} for row in read_rows(project / "sheet.csv")])
    slmgate.judge_calibrate("labels.csv", "qa")
    assert asked == [(system, material)] * 2


def test_a_passage_reaches_the_judge_without_a_prompt(configure, asked):
    configure('Reply as in {{"a": 1}}.')
    slmgate.run("new.jsonl")
    [(system, material)] = asked
    assert '{{"a": 1}}' in system
    assert "Ann {{ wrote }} it." in material


@pytest.mark.parametrize(
    ("rubric", "error", "told"),
    [("{{ contxt }}", DataError, "example 'q'.*`contxt`.*context"), ("{{ context }", ConfigError, "not a valid")],
)
def test_a_bad_rubric_is_refused_before_any_request(configure, asked, rubric, error, told):
    configure(rubric)
    with pytest.raises(error, match=told):
        slmgate.run("new.jsonl")
    assert not asked


def test_a_released_calibration_still_fits_its_judge():
    assert key_of(load_scorer({"type": "judge", "model": "any"}, Context()).instrument()) == "ce53a84cd0327592"
