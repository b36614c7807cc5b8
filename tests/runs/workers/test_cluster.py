"""A real scheduler and workers, with no weights loaded."""

import os
import socket
import time
from contextlib import closing
from functools import partial
from importlib.metadata import version

import psutil
import pytest
from support.checkpoints import seemingly_installed, unloadable
from support.cluster import runtimes

from slmgate.errors import BackendError, UsageError
from slmgate.runs.workers.client import Job, Workers
from slmgate.runs.workers.worker import perform
from slmgate.runs.workspace import Workspace

pytestmark = pytest.mark.slow

IMPATIENT = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "2s"}
QUESTION = "Which of the nine lighthouses on the northern coast was the first to be lit by electric lamps?"


@pytest.fixture
def work(project, jsonl, monkeypatch):
    """A model in the home folder, so that a worker with another home has other files."""
    monkeypatch.setenv("HOME", str(project))
    unloadable(project / "model")
    jsonl("data.jsonl", [{"id": "q", "input": QUESTION, "expected": "ok"}])
    (project / "slmgate.yaml").write_text("models: {m: {source: ~/model}}\ntasks: {t: {data: data.jsonl}}")
    return "run", "m", "--task", "t", "--cluster"


def identity(cluster=None):
    with Workspace({"task": "t", "cluster": cluster}) as opened:
        return opened.model("m").identity


def test_a_worker_with_other_weights_is_named(cli, work, dask, project):
    unloadable(project / "elsewhere" / "model", b"last week's weights")
    workers = [dask.worker(), dask.worker(HOME=str(project / "elsewhere"))]
    message = cli(*work, dask.address, status=2).stderr
    assert "On tcp://127.0.0.1:" in message
    assert "differs from this machine's: weights_sha256 is" in message
    assert not any(map(runtimes, workers))


def test_a_worker_with_another_runtime_or_no_files_is_named(cli, work, dask, project):
    stale = dask.worker(PYTHONPATH=seemingly_installed(project / "site", {"transformers": "5.0.1"}))
    assert f"transformers is '5.0.1', not '{version('transformers')}'" in cli(*work, dask.address, status=2).stderr
    dask.kill(stale)
    dask.worker(HOME=str(project / "empty"))
    assert "empty/model: no such file or folder" in cli(*work, dask.file, status=2).stderr


def test_the_hardware_is_the_workers(work, dask, project):
    """The caller's build of torch may be another, and the worker with the fewest cores sets the threads."""
    build = version("torch").partition("+")[0] + "+cu999"
    site = seemingly_installed(project / "site", {"torch": build})
    _, narrow = dask.worker(PYTHONPATH=site), dask.worker(PYTHONPATH=site)
    for process in psutil.Process(narrow.pid).children(recursive=True):
        for thread in process.threads():
            os.sched_setaffinity(thread.id, [min(os.sched_getaffinity(0))])
    pinned = identity(dask.address)
    assert (pinned.runtime["torch"], pinned.settings["threads"]) == (build, 1)

    dask.worker()
    with pytest.raises(UsageError, match=r"differs from that on tcp://.*: torch is"):
        identity(dask.address)


def test_a_worker_that_joins_late_proves_itself(work, dask, project):
    dask.worker()
    with Workspace({"task": "t", "cluster": dask.address}) as opened:
        backend = opened.model("m").backend
        assert backend.identity() == identity()
        unloadable(project / "model", b"newer weights")
        with pytest.raises(UsageError, match=r"differs from the other workers': weights_sha256"):
            perform(backend._order, "generate", [])


def test_no_scheduler_and_no_workers_are_errors(cli, work, dask):
    assert "has no workers" in cli(*work, dask.address, status=3, env=IMPATIENT).stderr
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        assert "no Dask scheduler answers" in cli(*work, address, status=3, env=IMPATIENT).stderr
    assert "no such scheduler file" in cli(*work, "absent.json", status=2).stderr
    assert "not an address" in cli(*work, "http://127.0.0.1:x", status=2).stderr


def test_jobs_go_to_the_workers_with_gpus(dask):
    dask.worker(ROLE="plain")
    dask.worker("--resources", "GPU=1", ROLE="gpu")
    with closing(Workers(dask.address)) as cluster:
        jobs = [Job(partial(os.getenv, "ROLE")) for _ in range(6)]
        assert [role for _, role in cluster.spread({"line": jobs})] == ["gpu"] * 6
        with pytest.raises(UsageError, match=r"needs 2 GPUs"):
            list(cluster.spread({"line": [Job(os.getpid, gpus=2)]}))


@pytest.mark.parametrize(("lost", "message"), [("worker", "has no workers"), ("scheduler", "scheduler is gone")])
def test_losing_everything_is_an_error_after_what_had_finished(dask, lost, message):
    import dask as library

    processes = {"worker": dask.worker(), "scheduler": dask.scheduler}
    with library.config.set({"distributed.comm.timeouts.connect": "2s"}), closing(Workers(dask.address)) as cluster:
        finished = cluster.spread({"line": [Job(os.getpid), Job(partial(time.sleep, 60))]})
        assert next(finished)[1] != os.getpid()
        dask.kill(processes[lost])
        with pytest.raises(BackendError, match=message):
            next(finished)


def test_a_job_that_always_fails_is_given_up(dask):
    dask.worker()
    with closing(Workers(dask.address)) as cluster, pytest.raises(BackendError, match=r"On tcp.*ZeroDivisionError"):
        list(cluster.spread({"line": [Job(partial(divmod, 1, 0))]}))


def test_an_overlap_scan_finds_the_same_on_workers(cli, work, dask, jsonl, project):
    jsonl("train/a.jsonl", [{"text": "nothing here"}, {"text": f"Question: {QUESTION}"}])
    (project / "train" / "b.txt").write_text(f"one\ntwo\n{QUESTION}\n")
    scan = ("overlap", "train", "--json")
    assert "has no workers" in cli(*scan, "--cluster", dask.address, status=3, env=IMPATIENT).stderr
    dask.worker(), dask.worker()
    found = cli(*scan, "--cluster", dask.address, status=1).json
    assert found == cli(*scan, status=1).json
    assert [(match["id"], match["line"], match["count"]) for match in found["flagged"]] == [("q", 2, 2)]

    (project / "train" / "a.jsonl").write_text('{"text": "fine"}\n{"text": \n{"text": "fine"}\n')
    assert "a.jsonl, line 2" in cli(*scan, "--cluster", dask.address, status=2).stderr


def test_recorded_outputs_stay_with_the_caller(cli, work, dask, jsonl):
    jsonl("outputs.jsonl", [{"id": "q", "output": "ok"}])
    done = cli("run", "outputs.jsonl", "--task", "t", "--cluster", dask.address, "--json")
    assert done.json["runs"][0]["metrics"]["score"] == 1
    assert "does not apply to the recorded backend" in done.stderr
