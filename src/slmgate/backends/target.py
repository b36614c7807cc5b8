"""A board over ssh or a phone over adb: its shell, and the programs that we start on it.

Both clients run one command line in the device's shell. Names and paths reach it only as quoted arguments.
"""

import random
import re
import secrets
import shlex
import shutil
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from typing import NamedTuple

from slmgate.backends.child import HOST, PIPES, ChildProcess, free_port, run_afterwards
from slmgate.backends.machine import Machine
from slmgate.errors import BackendError, ConfigError, OutOfMemoryError, UsageError
from slmgate.settings import Place

_SSH = re.compile(
    r"ssh://(?:(?P<user>\w[\w.@-]*)@)?(?:(?P<host>\w[\w.-]*)|\[(?P<ip>[\w:.%]+)])(?::(?P<port>\d{1,5}))?/?"
)
_ADB = re.compile(r"adb://(?P<serial>[\w\[][^\s/]*)?/?")
# Nobody can answer a prompt, and a link that has gone silent must be noticed.
_SSH_OPTIONS = (
    "BatchMode=yes",
    "ControlMaster=no",
    "RemoteCommand=none",
    "ConnectTimeout=15",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=6",
)

_TOOLS = ("sha256sum", "timeout", "stat", "df", "od", "grep")
_PORTS = range(20_000, 32_768)  # Linux gives higher ones to outgoing connections.
_LINK_FAILED = 255
_KILLED = 128 + 9
_CANNOT_RUN = (126, 127, 128 + 4)  # The last is an illegal instruction.
_NOT_LISTENING_YET = re.compile(r"open failed: connect failed")
_NO_MEMORY = re.compile(r"out of memory|(failed|unable) to allocate|cannot allocate|bad_alloc", re.IGNORECASE)

BEAT_SECONDS = 5.0
SILENCE_SECONDS = 60
_GRACE_SECONDS = 8
_WATCHDOG_SECONDS = 0.5  # It ends a moment after a program that it has killed.

# The program starts only once it is watched. The outer shell turns its death by a signal into an exit status.
_WHEN_WATCHED = """sh -c 'echo "slmgate-process $$ $PPID"; read -r _ && exec "$@"' sh "$@"; exit $?"""
_WITHOUT_STREAMS = 'exec "$@" </dev/null >&2'
# A link that dies in silence closes no stream, so the watchdog also needs a line now and then.
_WATCHDOG = """
trap '' HUP PIPE
echo slmgate-watching
while timeout "$3" sh -c 'read -r _'; do :; done
kill -TERM "$1" "-$2"
for pause in 0.05 0.1 0.2 0.5 1 2; do kill -0 "$1" && sleep $pause; done
kill -KILL "$1" "-$2"
"""


class Forward(NamedTuple):
    """A port of our loopback that leads to one of the target's."""

    here: int
    there: int


class _Ssh:
    program = "ssh"
    cache = "${XDG_CACHE_HOME:-$HOME/.cache}"

    def __init__(self, address: re.Match[str]) -> None:
        user, port = address["user"], address["port"]
        self._host = [
            *(["-p", port] if port else []),
            (f"{user}@" if user else "") + (address["host"] or address["ip"]),
        ]
        self.advice = (
            f"`ssh {' '.join(self._host)}` must log in with no question. Run it once to accept the host's key, "
            "and use `ssh-copy-id` or an agent in place of a password."
        )

    def shell(self, line: str, forward: Forward | None) -> list[str]:
        ports = self._ports(forward) if forward else ["-oClearAllForwardings=yes"]
        return ["ssh", "-T", *(f"-o{option}" for option in _SSH_OPTIONS), *ports, *self._host, line]

    def open(self, forward: Forward) -> list[str] | None:
        """The forward is a part of the shell's connection."""
        return None

    def cancel(self, forward: Forward) -> list[str]:
        """A connection that the user shares between commands would keep the port."""
        return ["ssh", "-O", "cancel", *self._ports(forward), *self._host]

    def _ports(self, forward: Forward) -> list[str]:
        return ["-L", f"{HOST}:{forward.here}:{HOST}:{forward.there}"]


class _Adb:
    program = "adb"
    cache = "${TMPDIR:-/data/local/tmp}"
    advice = "`adb devices` must list it as `device`. If it lists several, name one, as in adb://SERIAL."

    def __init__(self, address: re.Match[str]) -> None:
        self._adb = ["adb", "-s", address["serial"]] if address["serial"] else ["adb"]

    def shell(self, line: str, forward: Forward | None) -> list[str]:
        return [*self._adb, "shell", "-T", line]

    def open(self, forward: Forward) -> list[str] | None:
        return [*self._adb, "forward", "--no-rebind", f"tcp:{forward.here}", f"tcp:{forward.there}"]

    def cancel(self, forward: Forward) -> list[str]:
        return [*self._adb, "forward", "--remove", f"tcp:{forward.here}"]


def _client(address: str, place: Place) -> _Ssh | _Adb:
    if found := _SSH.fullmatch(address):
        return _Ssh(found)
    if found := _ADB.fullmatch(address):
        return _Adb(found)
    # The address is not repeated, since it may hold a password.
    raise ConfigError(f"{place}: a target is ssh://[USER@]HOST[:PORT] or adb://[SERIAL], with no password or path.")


class Target(Machine):
    """It connects on first use, and again after `close`."""

    def __init__(self, address: str, place: Place) -> None:
        self.address = address
        self._client = _client(address, place)
        self._shell: ChildProcess | None = None
        self._end = secrets.token_hex(8)

    def __str__(self) -> str:
        return self.address

    def ask(self, script: str, *arguments: str) -> str:
        """One shell answers every question, since a login for each would pause and load the device."""
        shell = self._shell or self._log_in()
        question = f"{shlex.join(['sh', '-c', script, 'sh', *arguments])} </dev/null 2>/dev/null"
        try:
            answer = self._exchange(shell, question)
            if answer is None:
                raise self.lost_error(shell)
        except BaseException:
            self.close()
            raise
        return answer

    @cached_property
    def home(self) -> str:
        return self.ask('printf %s "$HOME"')

    @cached_property
    def folder(self) -> str:
        """Where our copies are kept. It is safe to delete."""
        return self.ask(f'printf %s "{self._client.cache}/slmgate/copies"')

    def command(self, script: str, *arguments: str, forward: Forward | None = None) -> list[str]:
        """The command of ours that runs a script there."""
        return self._client.shell("exec " + shlex.join(["sh", "-c", script, "sh", *arguments]), forward)

    def connect(self, script: str, *arguments: str) -> ChildProcess:
        """Runs a script over a connection of its own, with pipes to its input and output."""
        return ChildProcess(self.address, self.command(script, *arguments), **PIPES)

    def forward(self, cleanup: ExitStack) -> Forward:
        """Chooses a free port at each end. The forward is removed on `cleanup`, or when we are killed."""
        taken = {int(port, 16) for port in re.findall(r":([0-9A-F]{4}) ", self.ask("cat /proc/net/tcp /proc/net/tcp6"))}
        forward = Forward(free_port(), random.SystemRandom().choice([port for port in _PORTS if port not in taken]))
        cleanup.enter_context(run_afterwards(self._client.cancel(forward)))
        if command := self._client.open(forward):
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
            if done.returncode:
                raise BackendError(f"{self} cannot forward a port: {done.stderr.strip()}")
        return forward

    def lost_error(self, connection: ChildProcess) -> BackendError:
        return BackendError(
            f"The connection to {self} was lost. Finished outputs are stored. Run the same command to continue."
            f"{connection.log_tail()}"
        )

    def close(self) -> None:
        if self._shell:
            self._shell.close()
            self._shell = None

    def _log_in(self) -> ChildProcess:
        if not shutil.which(self._client.program):
            raise UsageError(f"{self} needs {self._client.program}, which is not on the PATH.")
        with ExitStack() as on_failure:
            shell = on_failure.enter_context(closing(self.connect("exec sh")))
            if self._exchange(shell, ":") is None:  # This also skips what the login prints.
                raise BackendError(f"{self} cannot be reached. {self._client.advice}{shell.log_tail()}")
            check = f"for tool in {' '.join(_TOOLS)}; do command -v $tool >/dev/null || echo $tool; done"
            if missing := self._exchange(shell, f"[ -r /proc/meminfo ] || echo /proc; {check}"):
                raise UsageError(
                    f"{self} lacks {', '.join(missing.split())}. A target runs Linux, or Android 8 or later."
                )
            on_failure.pop_all()
        self._shell = shell
        return shell

    def _exchange(self, shell: ChildProcess, question: str) -> str | None:
        _send(shell, f"{question}; echo; echo {self._end}\n")
        answer = _read_until(shell, self._end)
        return answer and answer[0].removesuffix("\n")


class Remote(ChildProcess):
    """A program on a target. It ends when it is closed, when we are killed, and when the link is lost.

    Args:
        name: What messages call it.
        command: The program and its arguments, as they are on the target.
        forward: The port of a server. Any other program talks through the input and output of `process`.
    """

    def __init__(self, target: Target, name: str, command: Sequence[str], forward: Forward | None = None) -> None:
        command = ["sh", "-c", _WITHOUT_STREAMS, "sh", *command] if forward else command
        super().__init__(f"{name} on {target}", target.command(_WHEN_WATCHED, *command, forward=forward), **PIPES)
        self.target = target
        with ExitStack() as cleanup:
            cleanup.callback(super().close)
            process, group = self._expect(self, "slmgate-process").split()
            self._watchdog = target.connect(_WATCHDOG, process, group, str(SILENCE_SECONDS))
            cleanup.callback(self._watchdog.close)
            self._expect(self._watchdog, "slmgate-watching")
            self._cleanup = cleanup.pop_all()
        self.process_id = int(process)
        self._closed = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()
        _send(self, "\n")
        self.started = time.perf_counter()

    def log_lines(self) -> list[str]:
        return [line for line in super().log_lines() if not _NOT_LISTENING_YET.search(line)]

    def crash_error(self) -> BackendError:
        for connection, seconds in ((self, _GRACE_SECONDS), (self._watchdog, _WATCHDOG_SECONDS)):
            with suppress(subprocess.TimeoutExpired):
                connection.process.wait(seconds)
        status = self.process.returncode
        if status in (None, _LINK_FAILED) or status < 0 or self._watchdog.process.returncode is not None:
            return self.target.lost_error(self)
        hardware = self.target.hardware
        if status == _KILLED or any(map(_NO_MEMORY.search, self.log_lines())):
            cause = "was killed, as happens when memory runs out" if status == _KILLED else "ran out of memory"
            return OutOfMemoryError(
                f"{self.name} {cause}. The target has {hardware.memory_bytes / 1e9:.1f} GB. Use a smaller build or a "
                f"shorter `context`. Finished outputs are stored.{self.log_tail()}"
            )
        if status in _CANNOT_RUN:
            return BackendError(
                f"{self.name} cannot run there. It must be built for {hardware.system} on {hardware.cpu}, "
                f"and find its libraries.{self.log_tail()}"
            )
        return super().crash_error()

    def close(self) -> None:
        """Returns once the program has ended, so that the next one finds the memory free."""
        if not self._closed.is_set():
            self._closed.set()
            self._heart.join()
            with self._cleanup, suppress(subprocess.TimeoutExpired):
                self._watchdog.process.communicate(timeout=_GRACE_SECONDS)

    def _beat(self) -> None:
        while not self._closed.wait(BEAT_SECONDS):
            _send(self._watchdog, "\n")

    def _expect(self, connection: ChildProcess, marker: str) -> str:
        if found := _read_until(connection, marker):
            return found[1]
        raise self.target.lost_error(connection)


def _send(connection: ChildProcess, text: str) -> None:
    """A lost connection shows when its answer is read."""
    assert connection.process.stdin
    with suppress(OSError):
        connection.process.stdin.write(text.encode(errors="surrogateescape"))
        connection.process.stdin.flush()


def _read_until(connection: ChildProcess, marker: str) -> tuple[str, str] | None:
    """The output before the marker, and the rest of its line. None if the connection ends first."""
    assert connection.process.stdout
    lines: list[str] = []
    for line in connection.process.stdout:
        before, found, rest = line.decode(errors="surrogateescape").partition(marker)
        lines.append(before)
        if found:
            return "".join(lines), rest
    return None
