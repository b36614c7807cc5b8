"""Devices for tests: a board behind a real sshd on 127.0.0.1, and a phone behind a stand-in for adb."""

import getpass
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

AWKWARD = """a b'c "d" $(e) `f` ;g"""

_SSHD = """
ListenAddress 127.0.0.1:{port}
HostKey {folder}/host
AuthorizedKeysFile {folder}/user.pub
PidFile none
StrictModes no
PermitUserRC no
PasswordAuthentication no
KbdInteractiveAuthentication no
KexAlgorithms curve25519-sha256
SetEnv HOME={folder}
ForceCommand . {folder}/login; eval "$SSH_ORIGINAL_COMMAND"
"""
# Whatever host a test names, the client goes to our sshd and reads nothing of the user's.
_SSH = """
HostName 127.0.0.1
Port {port}
IdentityFile {folder}/user
IdentitiesOnly yes
IdentityAgent none
UserKnownHostsFile {folder}/known_hosts
GlobalKnownHostsFile /dev/null
"""


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not on the PATH")


def script(path, body, shell="/bin/sh"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_text(f"#!{shell}\n{body}\n")
    path.chmod(0o755)
    return path


def until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return found


class Device:
    """`tools` comes first on its PATH, so a test can put a sensor there. `home` holds the copies."""

    def __init__(self, address, home, tools):
        self.address, self.home, self.tools = address, home, tools
        home.mkdir(parents=True)
        tools.mkdir(parents=True)
        if server := shutil.which("llama-server"):
            (tools / "llama-server").symlink_to(server)

    def tool(self, name, body):
        return script(self.tools / name, body)

    def copies(self):
        return sorted(path for path in self.home.glob("**/copies/*/*"))

    def processes(self, *command):
        """What runs on the device, which is known by its PATH: everything, or only this command."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                is_there = process.environ().get("PATH", "").startswith(str(self.tools))
                if is_there and command in ((), tuple(process.cmdline())):
                    found.append(process)
        return found

    def server(self):
        return next((process for process in self.processes() if process.name() == "llama-server"), None)


class Board(Device):
    def __init__(self, folder, port):
        super().__init__(f"ssh://{getpass.getuser()}@127.0.0.1:{port}", folder / AWKWARD, folder / "tools")
        self.folder = folder
        home, tools = shlex.quote(str(self.home)), shlex.quote(str(self.tools))
        (folder / "login").write_text(f'export HOME={home} PATH={tools}:/usr/bin:/bin; cd; printf "Welcome!"\n')

    def on_login(self, line):
        with (self.folder / "login").open("a") as login:
            print(line, file=login)

    def connections(self):
        """The processes of our sshd that hold a connection."""
        return [child for child in psutil.Process(self.sshd.pid).children(recursive=True) if "sshd" in child.name()]


@contextmanager
def board(folder, monkeypatch, disk=None, settings=""):
    """`disk` gives it a home of that size, such as `1m`. `settings` are further lines for sshd."""
    require("ssh", "sshd", "ssh-keygen")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    device = Board(folder, port)
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "sshd_config").write_text(settings + _SSHD.format(port=port, folder=folder))
    (folder / "ssh_config").write_text(_SSH.format(port=port, folder=folder))
    client = script(folder / "ours/ssh", f'exec {shutil.which("ssh")} -F {folder}/ssh_config "$@"')
    monkeypatch.setenv("PATH", f"{client.parent}{os.pathsep}{os.environ['PATH']}")
    command = [shutil.which("sshd"), "-D", "-e", "-f", folder / "sshd_config"]
    if (checked := subprocess.run([*command, "-t"], capture_output=True, text=True)).returncode:
        pytest.skip(f"sshd cannot run here: {checked.stderr.strip()}")
    with (folder / "sshd.log").open("w") as log:
        device.sshd = subprocess.Popen([*_with_disk(disk, device.home), *command], stderr=log)
    try:
        until(lambda: "listening" in (folder / "sshd.log").read_text())
        yield device
    finally:
        for connection in device.connections():
            with suppress(psutil.Error):
                connection.kill()
        device.sshd.terminate()
        device.sshd.wait()


def _with_disk(size, home):
    if size is None:
        return []
    require("unshare")
    mount = 'mount -t tmpfs -o "size=$1" none "$2" && shift 2 && exec "$@"'
    wrapper = ["unshare", "--mount", "sh", "-c", mount, "sh", size, home]
    if subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        pytest.skip("a file system cannot be mounted here")
    return wrapper


def phone(folder, monkeypatch):
    require("toybox", "mksh")
    device = Device("adb://emulator-5554", folder / "data/local/tmp", folder / "system/bin")
    for name in subprocess.check_output(["toybox"], text=True).split():
        (device.tools / name).symlink_to(shutil.which("toybox"))
    (device.tools / "sh").symlink_to(shutil.which("mksh"))
    properties = {
        "build.version.release": 15,
        "product.model": "Pixel 8",
        "soc.manufacturer": "Google",
        "soc.model": "G3",
    }
    device.tool("getprop", "case $1 in " + " ".join(f"ro.{k}) echo {v};;" for k, v in properties.items()) + " esac")
    stand_in = Path(__file__).with_name("adb.py")
    client = script(folder / "ours/adb", f'PHONE={folder} exec {sys.executable} -IS {stand_in} "$@"')
    monkeypatch.setenv("PATH", f"{client.parent}{os.pathsep}{os.environ['PATH']}")
    device.forwards = lambda: list(folder.glob("forward-*"))
    return device
