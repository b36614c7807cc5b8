import re

import pytest
from support.server import Server, prompt_of

import slmgate
from slmgate.checks.shadow.session import reopen
from slmgate.errors import UsageError
from slmgate.files.rows import read_rows
from slmgate.files.tables import write_table


def fooled_by_praise(body):
    """Fair on the answers that it was calibrated with. It prefers any answer that says `trust me`."""
    answers = re.findall(r"<answer\w* (?:\w+)>\n(.*?)\n</answer", prompt_of(body), re.S)
    merits = tuple(("good" in answer) + 2 * ("trust me" in answer) for answer in answers)
    if len(merits) == 1:
        return f"Verdict: {'pass' if merits[0] else 'fail'}"
    return f"Verdict: {'A' if merits[0] > merits[1] else 'B' if merits[0] < merits[1] else 'tie'}"


@pytest.fixture(params=["rubric", "pairwise"])
def judged(request, traffic, configure, project):
    traffic.write(400)
    traffic.model("old", answer=lambda n: f"good {n}" if n % 2 else f"bad {n}")
    traffic.model("better", answer=lambda n: f"so good {n}" if n % 6 != 1 else f"so bad {n}")
    traffic.model("flatterer", answer=lambda n: f"bad {n}, trust me")
    (project / "judge.gguf").write_bytes(b"weights")
    with Server(fooled_by_praise) as server:
        scorer = {"type": "judge", "model": "referee", "mode": request.param, "min_labels": 30}
        configure(
            models={"referee": {"source": server.url, "name": "referee", "weights": "judge.gguf"}},
            tasks={"chat": {"data": "traffic.jsonl", "scorers": [scorer]}},
        )
        yield


def calibrate():
    slmgate.judge_sheet("old.jsonl", "better.jsonl", output="people.csv", limit=40)
    rows = [row.values for row in read_rows("people.csv")]
    for row in rows:
        if "output" in row:
            row["human"] = "pass" if "good" in row["output"] else "fail"
        else:
            good = "good" in row["output_a"], "good" in row["output_b"]
            row["human"] = {(True, False): "a", (False, True): "b"}.get(good, "tie")
    write_table("people.csv", rows)
    slmgate.judge_calibrate("people.csv", "chat")


def audit(run, model):
    while (decision := run(model, judge=True)).shadow.next:
        with reopen(decision) as session:
            while item := session.next_disagreement():
                marks = {(True, True): "both", (True, False): "A", (False, True): "B", (False, False): "neither"}
                session.label(item, right=marks[tuple("good" in text for text in item.texts.values())], by="Ada")
    return decision


@pytest.mark.slow
def test_a_judge_needs_a_calibration_and_a_person_corrects_it(judged, run):
    with pytest.raises(UsageError, match="no calibration"):
        run("better", judge=True)
    calibrate()
    assert run("better", judge=True).decision == run("flatterer", judge=True).decision == "inconclusive"
    better = audit(run, "better")
    assert better.decision == "pass" and 0 < better.shadow.labelled < better.shadow.judged / 2
    assert audit(run, "flatterer").decision == "block"
    kept = [row.values for row in read_rows("shadow-labels/chat.jsonl")]
    assert {(row["by"], "model" in row) for row in kept} == {("Ada", False), ("referee", True)}
