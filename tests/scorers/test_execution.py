import json
import shutil

import pytest
from support.scoring import example, outcome, scoring, tool
from support.server import Server

from slmgate.errors import ConfigError
from slmgate.scorers import execution

pytestmark = pytest.mark.slow

IMPLEMENTATIONS = """
import os
import socket


def math_add(a, b):
    print("adding")
    return {"sum": a + b}


def probe(what, where=""):
    if what == "spin":
        while True:
            pass
    actions = {
        "fine": lambda: "fine",
        "nothing": lambda: None,
        "grow": lambda: len(bytearray(600 * 2**20)),
        "quit": lambda: os._exit(0),
        "secret": lambda: os.environ.get("TOOL_TEST_KEY", "fine"),
        "write": lambda: open("left-behind", "x").close() or "fine",
        "data": lambda: open("data/word.txt").read(),
        "read": lambda: open(where).read(),
        "connect": lambda: socket.create_connection(("127.0.0.1", int(where)), 2).close() or "fine",
    }
    return actions[what]()
"""
TOOLS = [tool("math.add", ["a", "b"], a="number", b="number"), tool("probe", what="string", where="string")]
SCORER = {
    "type": "tool_calls",
    "execute": {"file": "tools.py", "files": ["data/word.txt"], "seconds": 2, "memory_mb": 256, "sandbox": "auto"},
}


@pytest.fixture(autouse=True)
def implementations(project):
    (project / "tools.py").write_text(IMPLEMENTATIONS)
    (project / "data").mkdir()
    (project / "data" / "word.txt").write_text("fine")


@pytest.fixture
def without_bubblewrap(monkeypatch):
    monkeypatch.setattr(execution, "_bubblewrap", list)


@pytest.fixture(params=["with bubblewrap", "without"])
def either_way(request):
    if request.param == "without":
        request.getfixturevalue("without_bubblewrap")


def probed(what, where="", gold="fine"):
    case = example([{"name": "probe", "arguments": {"what": gold}}], tools=TOOLS)
    return outcome(SCORER, case, json.dumps({"name": "probe", "arguments": {"what": what, "where": str(where)}}))


def test_the_result_decides(either_way):
    case = example([{"name": "math.add", "arguments": {"a": {"$any": [0.1]}, "b": 0.2}}], tools=TOOLS)
    same, other = (outcome(SCORER, case, text) for text in ("math.add(a=0.3, b=0.0)", "math.add(a=1, b=2)"))
    assert same.scores == {"score": 1, "tool.name": 1, "tool.valid": 1, "tool.values": 0, "tool.result": 1}
    assert (other.scores["score"], other.failure) == (0, "wrong result")


@pytest.mark.parametrize(
    ("what", "reason"), [("spin", "more than 2 s"), ("grow", "MemoryError"), ("quit", "no result")]
)
def test_limits(either_way, what, reason):
    scored = probed(what)
    assert (scored.scores["score"], scored.failure) == (0, "call failed")
    assert reason in scored.reason


def test_a_call_has_a_scratch_folder_its_files_and_no_secrets(either_way, project, monkeypatch):
    monkeypatch.setenv("TOOL_TEST_KEY", "made up")
    assert [probed(what).scores["score"] for what in ("secret", "write", "write", "data")] == [1, 1, 1, 1]
    assert not (project / "left-behind").exists()


def test_bubblewrap_hides_the_network_and_other_files(project, monkeypatch):
    if not shutil.which("bwrap") or not execution._bubblewrap():
        pytest.skip("bubblewrap is absent, or cannot run here")
    (project / "private.txt").write_text("fine")
    with Server() as server:
        probes = [("connect", server.port), ("read", project / "private.txt")]
        assert [probed(*one).failure for one in probes] == ["call failed"] * 2
        monkeypatch.setattr(execution, "_bubblewrap", list)
        assert [probed(*one).scores["score"] for one in probes] == [1, 1]


@pytest.mark.parametrize("gold", ["quit", "nothing"])
def test_a_gold_call_without_a_result_gives_no_score(gold):
    assert "the expected call" in probed(gold, gold=gold).error


@pytest.mark.parametrize("keys", [{}, {"sandbox": "required"}])
def test_no_call_runs_unconfined_unless_that_is_asked_for(without_bubblewrap, keys):
    with pytest.raises(ConfigError, match=r"bubblewrap.*sandbox: auto"):
        scoring([{"type": "tool_calls", "execute": {"file": "tools.py", **keys}}], [])


def test_a_file_that_does_not_load_is_refused(project):
    (project / "tools.py").write_text("import absent_module")
    with pytest.raises(ConfigError, match="does not load: ModuleNotFoundError"):
        scoring([SCORER], [])
