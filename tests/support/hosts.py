"""Hosts made of network namespaces. They reach only each other, and have no route to anywhere else."""

import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from uuid import uuid4

import pytest
from support.cluster import Host

# In a mount namespace: shows the folder $1 at $2, and hides the folder $3, which holds the files of all hosts.
_WITH_OWN_FILES = 'mount --bind "$1" "$2" && mount -t tmpfs none "$3" && cd "$2" && shift 3 && exec "$@"'


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True)


@contextmanager
def hosts(disks, seen_at):
    """One host for each folder in `disks`, which are siblings. Each sees only its own, at the path `seen_at`."""
    if not (shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("iproute2 or unshare is not installed")
    names = [f"slmgate-{uuid4().hex[:8]}" for _ in disks]
    found = []
    with ExitStack() as made:
        try:
            for number, (name, disk) in enumerate(zip(names, disks, strict=True), 1):
                _ip("netns", "add", name)
                made.callback(_ip, "netns", "delete", name)
                inside = ("ip", "netns", "exec", name, "unshare", "--mount", "sh", "-c", _WITH_OWN_FILES, "sh")
                found.append(Host(f"10.99.0.{number}", (*inside, str(disk), str(seen_at), str(disk.parent))))
                _connect(name, names[0], found[-1].address)
                subprocess.run([*found[-1].wrapper, "true"], check=True, capture_output=True, text=True)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"namespaces cannot be made here: {error.stderr.strip()}")
        yield found


def _connect(name, first, address):
    """The first host has a bridge, and each other one has a cable to it."""
    if name == first:
        _ip("-n", name, "link", "add", "lan", "type", "bridge")
    else:
        port = f"to-{name[-8:]}"
        _ip("-n", first, "link", "add", port, "type", "veth", "peer", "name", "lan", "netns", name)
        _ip("-n", first, "link", "set", port, "master", "lan", "up")
    _ip("-n", name, "address", "add", f"{address}/24", "dev", "lan")
    for link in ("lo", "lan"):
        _ip("-n", name, "link", "set", link, "up")
