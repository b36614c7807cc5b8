"""Detects the hardware that a runtime would use, without importing the runtime."""

import os
import platform
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

import psutil

from slmgate.errors import MissingExtraError
from slmgate.files.cache import remembered

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/dri")


def versions(extra: str, *packages: str) -> dict[str, str]:
    try:
        return {package: version(package) for package in packages}
    except PackageNotFoundError:
        raise MissingExtraError.naming("This model", extra) from None


def default_threads() -> int:
    """One for each physical core that this process may use, within its container's CPU quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed, cpu_quota() or allowed)


def thread_environment() -> dict[str, str]:
    """Makes idle OpenMP threads sleep sooner, unless the user has chosen how they wait.

    By default they spin for so long that, on a busy machine, they take the core from the thread that they wait for.
    """
    return {} if os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} else {"GOMP_SPINCOUNT": "3000"}


def cpu_quota(root: Path = Path("/")) -> int | None:
    """The whole CPUs that Linux's control groups allow this process, or None if there is no limit.

    A thread above the quota is paused, and all the others then wait for it. So a fraction is rounded down.
    """
    quotas = []
    for line in _words(root / "proc/self/cgroup"):
        _, controllers, group = [*line.split(":", 2), "", ""][:3]
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A parent's limit holds too. In a container, the container's own group is often mounted as the top one.
        for parent in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
            folder = root / "sys/fs/cgroup" / controllers / parent
            version_1 = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
            limit = _words(folder / "cpu.max") or version_1
            if len(limit) == 2 and limit[0].isdigit():
                quotas.append(max(int(limit[0]) // int(limit[1]), 1))
    return min(quotas, default=None)


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def find_gpu(probe: str, package: str) -> str:
    """Runs the Python code `probe`, which prints a GPU's name or nothing. It is slow, so it runs once per boot."""
    if sys.platform != "darwin" and not any(Path(driver).exists() for driver in _GPU_DRIVERS):
        return ""
    visible = {name: value for name, value in os.environ.items() if name.endswith("_VISIBLE_DEVICES")}
    machine = [platform.node(), psutil.boot_time(), visible]

    def ask() -> str:
        return subprocess.run([sys.executable, "-P", "-c", probe], capture_output=True, text=True).stdout.strip()

    spec = find_spec(package)
    install = Path(spec.origin if spec and spec.origin else sys.executable)
    return remembered([probe, str(install), install.stat().st_ctime_ns, machine], str, ask)
