"""A killed run loses only what was in flight, and leaves no process behind."""

import asyncio
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from support.cluster import until
from support.server import Server
from support.stores import is_sound, stored_generations

import slmgate
from slmgate.backends.served.client import Client

RUNNER = Path(__file__).parents[1] / "support/scripted_runner.py"
KILLS = 20


def interrupt(project, arguments, draw, moment):
    """Starts the command, and ends it shortly after `moment()` holds, as a kill or a terminal's Ctrl-C would."""
    command = [sys.executable, "-m", "slmgate", *map(str, arguments)]
    process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True)
    until(moment)
    time.sleep(draw.uniform(0, 0.03))
    children, ending = process.children(recursive=True), draw.choice([signal.SIGKILL, signal.SIGINT])
    os.killpg(process.pid, ending)
    said = process.communicate(timeout=60)[1]
    assert process.returncode in (-ending, 130), said
    assert "Traceback" not in said
    until(lambda: not any(map(is_alive, children)), seconds=20)
    assert is_sound(project / ".slmgate")


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def interrupt_often(project, arguments, times, stride):
    draw = random.Random(0)
    for _ in range(times):
        enough = len(stored_generations(project / ".slmgate")) + draw.randint(1, stride)
        interrupt(
            project, arguments, draw, lambda enough=enough: len(stored_generations(project / ".slmgate")) >= enough
        )


def test_against_a_server(cli, echoes, project):
    total, in_flight = 1500, 4
    echoes(total)
    with Server(delay=0.01) as server:
        arguments = (
            "run",
            server.url,
            "--data",
            "data.jsonl",
            "--allow-unpinned",
            "--resume",
            "--concurrency",
            in_flight,
        )
        interrupt_often(project, arguments, KILLS, stride=20)
        stored, asked = len(stored_generations(project / ".slmgate")), len(server.requests)
        (run,) = cli(*arguments, "--json").json["runs"]
    assert asked - stored <= KILLS * in_flight
    assert (run["reused"], len(server.requests) - asked, run["metrics"]) == (stored, total - stored, {"score": 1})


def test_against_a_child_process(cli, configure, echoes, project):
    total = 500
    echoes(total)
    (project / "greeting.json").write_text(
        json.dumps({"slmgate": 1, "runtime": {"a": "1"}, "weights_sha256": "ab" * 32})
    )
    configure(models={"m": {"backend": "command", "source": f"{sys.executable} {RUNNER} 0.01"}})
    interrupt_often(project, ("run", "m", "--data", "data.jsonl"), KILLS, stride=5)
    assert cli("run", "m", "--data", "data.jsonl", "--json").json["runs"][0]["metrics"] == {"score": 1}
    assert len((project / "asked.log").read_text().splitlines()) <= total + KILLS


@pytest.mark.weights
def test_on_real_weights(cli, echoes, gguf, project):
    echoes(40)
    arguments = ("run", gguf("Q8_0"), "--data", "data.jsonl", "--max-tokens", 8, "--concurrency", 2)
    interrupt_often(project, arguments, 4, stride=4)
    stored = len(stored_generations(project / ".slmgate"))
    (run,) = cli(*arguments, "--json").json["runs"]
    assert (run["reused"], run["generated"], run["errors"]) == (stored, 40 - stored, 0)


def test_ctrl_c_while_a_runners_time_limit_is_being_set_leaves_no_timer(configure, echoes, monkeypatch, project):
    echoes(1)
    (project / "greeting.json").write_text(json.dumps({"slmgate": 1}))
    configure(models={"m": {"backend": "command", "source": f"{sys.executable} {RUNNER} 0", "timeout": 20}})
    timers = []

    def start_and_interrupt(timer):
        timers.append(timer)
        threading.Thread.start(timer)
        raise KeyboardInterrupt

    monkeypatch.setattr(threading.Timer, "start", start_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        slmgate.run("m", data="data.jsonl")
    assert [(timer.finished.is_set(), timer.daemon) for timer in timers] == [(True, True)]


@pytest.mark.parametrize("seconds_of_work_left", [None, 3600])
def test_ctrl_c_leaves_a_servers_client_able_to_clean_up(seconds_of_work_left):
    async def work():
        asyncio.get_running_loop().call_soon(signal.raise_signal, signal.SIGINT)
        if seconds_of_work_left:
            await asyncio.sleep(seconds_of_work_left)

    with closing(Client(timeout=5)) as client:
        with pytest.raises(KeyboardInterrupt):
            client.run(work())
        assert client.run(asyncio.sleep(0.01, "cleaned up")) == "cleaned up"
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_while_the_command_line_is_imported_prints_no_traceback(cli, project):
    (project / "typer.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)\n")
    cli("--help", status=130)
