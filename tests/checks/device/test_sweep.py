"""A sweep's remedies and its held-out confirmation, on real builds of a tiny model."""

import string
import subprocess

import numpy as np
import pytest
from support.asking import ask, texts
from support.programs import needs
from support.tiny_gguf import tiny_gguf

import slmgate
from slmgate.building.imatrix import make_imatrix
from slmgate.building.quantize import _read_importances
from slmgate.checks.device import ladder
from slmgate.report.html import render_html
from slmgate.report.terminal import show
from slmgate.runs.workspace import Workspace

pytestmark = pytest.mark.weights

QUESTIONS = [f"{number} {last}" for number, last in enumerate(string.ascii_letters + string.digits)]
WIDER = "Q4_0:output=Q8_0,embedding=Q8_0"
POLICY = {"max_drop": 0.1, "max_unproven_drop": 0.3}  # A split has as few as 17 examples.


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    return tiny_gguf(tmp_path_factory.mktemp("sweep") / "tiny.gguf")


@pytest.fixture(scope="module")
def answers(full):
    """Each question's answer from the F16 file, and whether Q4_0 gives it too."""
    coarse = slmgate.build(full, quantization="Q4_0", output=full.with_name("coarse.gguf")).path
    with Workspace({"config": {}}) as project:
        sides = [
            texts(project.model(path).backend, [ask(q, max_tokens=1) for q in QUESTIONS]) for path in (full, coarse)
        ]
    return {question: (old, old == new) for question, old, new in zip(QUESTIONS, *sides, strict=True)}


@pytest.fixture
def work(jsonl, configure, answers):
    """Releases the questions as a dataset, and returns those that are held out."""

    def write(questions, **sections):
        jsonl("data.jsonl", [{"input": q, "expected": answers[q][0]} for q in questions])
        task = {"data": "letters", "scorers": ["exact"], "decoding": {"max_tokens": 1}}
        configure(tasks={"t": task}, gate=POLICY, device={"timed_requests": 0}, **sections)
        slmgate.data_add("data.jsonl", name="letters", heldout=0.5)
        with Workspace({}) as opened:
            return {one.input for one in opened.tasks[0].dataset.examples if one.split == "heldout"}

    return write


def test_a_blocked_build_is_cured_and_confirmed_without_a_look_at_heldout_texts(work, full, monkeypatch, capsys):
    heldout = work(QUESTIONS)
    read = []
    monkeypatch.setattr(ladder, "make_imatrix", lambda *given: (read.extend(given[1]), make_imatrix(*given)))
    found = slmgate.sweep(full, quantizations=["Q4_0"])
    assert {rung.quantization: (rung.passes, rung.remedy_for) for rung in found.rungs} == {
        "Q4_0": (False, None),
        "Q4_0:imatrix": (False, "Q4_0"),
        WIDER: (True, "Q4_0"),
    }
    assert found.smallest == WIDER and found.rungs[0].heldout.rows[0].n == len(heldout)
    assert {text[:-1] for text in read} == set(QUESTIONS) - heldout
    show(found)
    assert "It also passes on the held-out split" in capsys.readouterr().out
    assert "on the held-out split" in render_html(found)


def test_a_choice_that_fails_on_the_heldout_split_gives_way_to_the_next(work, answers, full):
    heldout = work(QUESTIONS)
    work([q for q in QUESTIONS if answers[q][1] or q in heldout])
    found = slmgate.sweep(full, quantizations=["Q8_0", "Q4_0"])
    assert [(rung.quantization, rung.passes) for rung in found.rungs] == [("Q8_0", True), ("Q4_0", False)]
    assert (found.smallest, found.rungs[1].heldout.decision) == ("Q8_0", "block")


def test_a_prompt_with_more_tokens_than_bytes_is_kept_whole(full):
    with Workspace({"config": {}}) as project:
        assert len(project.model(full).backend.tokenize("a " * 20)) == 3 + 20 * 4


def test_training_data_is_preferred_for_the_importance_matrix(work, full, jsonl, monkeypatch, project):
    jsonl("train.jsonl", [{"prompt": "Where is my parcel?", "completion": "On its way."}])
    work(QUESTIONS, models={"m": {"source": full, "training_data": ["train.jsonl"]}})
    read = []
    monkeypatch.setattr(ladder, "make_imatrix", lambda *given: (read.extend(given[1]), make_imatrix(*given)))
    with Workspace({}) as opened:
        built = ladder.Ladder(opened, "m", project / "sweep", None, None).build("Q4_0:imatrix")
    assert read == ["Where is my parcel?\nOn its way."] and built.recipe.imatrix_sha256


@needs("llama-imatrix")
def test_the_importances_are_those_of_llama_imatrix(full, tmp_path):
    text = "".join(np.random.default_rng(0).choice(list(string.ascii_letters), 508))  # 512 tokens with BOS and space
    (tmp_path / "text.txt").write_text(text * 3)
    command = [
        "llama-imatrix",
        "--offline",
        "-m",
        full,
        "-f",
        "text.txt",
        "-o",
        "theirs.gguf",
        "--chunks",
        "1",
        "-t",
        "1",
    ]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    make_imatrix(full, [text], tmp_path / "ours.gguf")
    ours, theirs = (_read_importances(tmp_path / name) for name in ("ours.gguf", "theirs.gguf"))
    assert ours.keys() == theirs.keys() and len(ours) == 7
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0.02)
