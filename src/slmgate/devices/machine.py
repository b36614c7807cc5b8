"""What the OS reports about this machine and a runtime's processes. Anything that it does not report is None."""

import platform
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from slmgate.results.device import Hardware


def hardware() -> Hardware:
    return Hardware(
        system=f"{platform.system()} {platform.machine()}",
        cpu=_from_proc("/proc/cpuinfo", r"model name\s*: (.+)") or platform.processor() or platform.machine(),
        cores=psutil.cpu_count(),
        memory_bytes=psutil.virtual_memory().total,
        gpus=[name for name, *_ in _nvidia("--query-gpu=name")],
    )


def temperature_celsius() -> float | None:
    """The temperature of the hottest sensor."""
    with suppress(AttributeError, OSError):
        return max((s.current for group in psutil.sensors_temperatures().values() for s in group), default=None)
    return None


def clock_mhz() -> float | None:
    with suppress(AttributeError, OSError, NotImplementedError):
        return round(clock.current) or None if (clock := psutil.cpu_freq()) else None
    return None


def peak_memory_bytes(process_id: int) -> int | None:
    """Memory of the process and its children: their peaks on Linux, and their current size elsewhere."""
    total = 0
    for process in _family(process_id):
        with suppress(psutil.Error):
            peak = _from_proc(f"/proc/{process.pid}/status", r"VmHWM:\s*(\d+) kB")
            total += int(peak) * 1024 if peak else process.memory_info().rss
    return total or None


def gpu_memory_bytes(process_id: int) -> int | None:
    family = {str(process.pid) for process in _family(process_id)}
    rows = _nvidia("--query-compute-apps=pid,used_memory")
    return sum(int(row[-1]) for row in rows if row[0] in family and row[-1].isdigit()) * 2**20 or None


def _family(process_id: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        process = psutil.Process(process_id)
        return [process, *process.children(recursive=True)]
    return []


def _from_proc(path: str, pattern: str) -> str | None:
    with suppress(OSError):
        return found[1] if (found := re.search(pattern, Path(path).read_text())) else None
    return None


def _nvidia(query: str) -> list[list[str]]:
    with suppress(OSError, subprocess.SubprocessError):
        output = subprocess.check_output(["nvidia-smi", query, "--format=csv,noheader,nounits"], text=True, timeout=20)
        return [line.split(", ") for line in output.splitlines()]
    return []
