"""A real Dask scheduler and worker processes, started as the docs show, on 127.0.0.1 or on hosts of our own."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

from slmgate.backends.child import start_child, stop_child


class Host(NamedTuple):
    """An address, and the words before a command that run it there."""

    address: str
    wrapper: tuple = ()


LOOPBACK = Host("127.0.0.1")


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return found


class DaskCluster:
    def __init__(self, folder, host=LOOPBACK):
        self.folder = folder
        self.file = folder / "scheduler.json"
        self._processes = []
        self.scheduler = self._start("scheduler", "--port", "0", "--scheduler-file", self.file, host=host)
        self._await(self.scheduler, "Scheduler at")
        self.address = json.loads(until(lambda: self.file.exists() and self.file.read_text()))["address"]

    def worker(self, *arguments, host=LOOPBACK, **env):
        """The process of `dask worker`. Its child is the worker proper, a daemon."""
        process = self._start("worker", self.address, *arguments, host=host, env=env)
        self._await(process, "Registered to")
        return process

    def kill(self, *processes):
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            stop_child(process)

    def close(self):
        self.kill(*reversed(self._processes))

    def _start(self, command, *arguments, host, env=None):
        bound = ("--host", host.address, "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
        log = self.folder / f"{len(self._processes)}.log"
        with log.open("w") as output:
            process = start_child(
                [*host.wrapper, sys.executable, "-m", "dask", command, *bound, *arguments],
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=self.folder,
                env=os.environ | (env or {}),
            )
        process.log = log
        self._processes.append(process)
        return process

    def _await(self, process, text):
        until(lambda: text in process.log.read_text() or process.poll() is not None)
        assert process.poll() is None, process.log.read_text()


def runtimes(worker):
    """The ids of the processes in which a worker holds a model."""
    found = set()
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(worker.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if "slmgate.backends.embedded.process" in child.cmdline():
                    found.add(child.pid)
    return found
