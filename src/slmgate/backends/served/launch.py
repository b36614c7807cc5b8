"""A server that we start on loopback, and stop."""

import shutil
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from slmgate.backends.child import Logged
from slmgate.errors import BackendError, UsageError
from slmgate.settings import Place

HOST = "127.0.0.1"

_SECONDS_BETWEEN_LOOKS = 0.01


def find_program(named: str, place: Place) -> Path:
    if found := shutil.which(place.path(named) if "/" in named else named):
        return Path(found).absolute()
    raise UsageError(f"{place}: {named} is not on the PATH. Install it, or name the program with `binary`.")


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def output_of(command: Sequence[str | Path], environment: Mapping[str, str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment, timeout=60)
    return done.stdout + done.stderr


def wait_for_port(child: Logged, port: int, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while child.process.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex((HOST, port)) == 0:
                return
        if time.monotonic() > deadline:
            raise BackendError(f"{child.name} did not start to listen in {timeout:g} s.{child.last_words()}")
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    raise child.ended()
