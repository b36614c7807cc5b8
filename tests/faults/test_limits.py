"""Past a limit the refusal is quick and clear, under a cap on memory and processor time."""

import gzip
import resource

import pytest

from slmgate.limits import MAX_LINE_BYTES, MAX_UNPACKED_BYTES

BLOCK = 2**23


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))


def bomb(filling, start=b""):
    return gzip.compress(start) + gzip.compress(filling * (BLOCK // len(filling))) * (2 * MAX_UNPACKED_BYTES // BLOCK)


DEEP = b"[" * 100_000 + b"]" * 100_000
RUN = ("run", "m.jsonl", "--data")
CASES = {
    "long.jsonl": (RUN, lambda: b'{"input": "' + b"a" * MAX_LINE_BYTES + b'"}', "line 1: the line is longer than"),
    "deep.jsonl": (RUN, lambda: b'{"input": "a", "expected": ' + DEEP + b"}", "nested"),
    "endless.jsonl.gz": (RUN, lambda: bomb(b"a"), "longer than"),
    "blank.jsonl.gz": (
        RUN,
        lambda: bomb(b" " * 2**20 + b"\n", b'{"input": "a", "expected": "b"}\n'),
        "unpacks to more",
    ),
    "endless.slmpack": (("unpack",), lambda: bomb(b"a"), "longer than"),
    "deep.slmpack": (("unpack",), lambda: gzip.compress(b'{"x":' + DEEP + b"}"), "not a pack"),
    "deep.yaml": (("runs", "--config"), lambda: b"models: " + DEEP, "nested"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_file_beyond_a_limit_is_refused_by_name(cli, jsonl, project, name):
    command, content, said = CASES[name]
    jsonl("m.jsonl", [{"id": "a", "output": "b"}])
    (project / name).write_bytes(content())
    error = cli(*command, name, status=2, preexec_fn=capped, env={"OPENBLAS_NUM_THREADS": "1"}).stderr
    assert name in error
    assert said in error


def test_an_answer_nested_without_end_scores_zero(cli, jsonl):
    jsonl("data.jsonl", [{"id": "a", "input": "a", "expected": {"a": 1}}])
    jsonl("m.jsonl", [{"id": "a", "output": DEEP.decode()}])
    done = cli(*RUN, "data.jsonl", "--json", preexec_fn=capped, env={"OPENBLAS_NUM_THREADS": "1"})
    assert done.json["runs"][0]["metrics"]["score"] == 0
