"""What a runtime would run on here, found without importing it."""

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
    """One to a physical core that this process may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def find_gpu(probe: str, package: str) -> str:
    """What the Python code `probe` prints: a GPU's name or nothing. It is slow, so it runs once to a boot."""
    if sys.platform != "darwin" and not any(Path(driver).exists() for driver in _GPU_DRIVERS):
        return ""
    visible = {name: value for name, value in os.environ.items() if name.endswith("_VISIBLE_DEVICES")}
    machine = [platform.node(), psutil.boot_time(), visible]

    def ask() -> str:
        return subprocess.run([sys.executable, "-P", "-c", probe], capture_output=True, text=True).stdout.strip()

    spec = find_spec(package)
    install = Path(spec.origin if spec and spec.origin else sys.executable)
    return remembered([probe, str(install), install.stat().st_ctime_ns, machine], str, ask)
