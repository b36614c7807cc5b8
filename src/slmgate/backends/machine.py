"""What a machine reports of itself and of a runtime's processes. Anything that it does not report is None.

Linux is asked through its shell, so this machine, a board and a phone answer the same questions.
"""

import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, cached_property
from typing import NamedTuple

from slmgate.records import Hardware
from slmgate.results.device import Condition

# Each prints `name: value` lines, and uses only tools that BusyBox and Android's Toybox have.
_HARDWARE = """
echo "system: $(uname -s)"
echo "architecture: $(uname -m)"
echo "android: $(getprop ro.build.version.release)"
echo "product: $(getprop ro.product.model)"
echo "product: $(cat /proc/device-tree/model)"
echo "chip: $(getprop ro.soc.manufacturer) $(getprop ro.soc.model)"
echo "chip: $(getprop ro.board.platform)"
echo "compatible: $(cat -v /proc/device-tree/compatible)"
grep -E '^(model name|Hardware|CPU part)' /proc/cpuinfo
grep MemTotal /proc/meminfo
for core in /sys/devices/system/cpu/cpu[0-9]*; do echo "core: $core"; done
nvidia-smi --query-gpu=name --format=csv,noheader >/dev/null && nvidia-smi --query-gpu=name --format=csv,noheader |
  while read -r name; do echo "gpu: $name"; done
"""
_CONDITION = """
show() { name=$1; shift; for file; do read -r value <"$file" && echo "$name: $value"; done; }
show millidegrees /sys/class/thermal/thermal_zone*/temp /sys/class/hwmon/hwmon*/temp*_input
show kilohertz /sys/devices/system/cpu/cpu[0-9]*/cpufreq/scaling_cur_freq
for cooler in /sys/class/thermal/cooling_device*; do
  read -r kind <"$cooler/type" && case $kind in *cpufreq* | Processor) show brake "$cooler/cur_state" ;; esac
done
for supply in /sys/class/power_supply/*; do
  read -r kind <"$supply/type" && [ "$kind" = Battery ] && show level "$supply/capacity"
done
echo "firmware: $(vcgencmd get_throttled)"
dumpsys battery
dumpsys thermalservice
"""
_PROCESSES = "grep -E '^(Pid|PPid|VmHWM|VmRSS|VmSwap):' /proc/[0-9]*/status"
_GPU_MEMORY = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]

# The lowest bits of a Raspberry Pi's `get_throttled`, which say what holds now.
_FIRMWARE_FLAGS = ("under-voltage", "a capped clock", "throttling", "the soft temperature limit")
_ANDROID_STATUSES = ("none", "light", "moderate", "severe", "critical", "emergency", "shutdown")
# Android also lists voltages and currents as temperatures. These types are the CPU, GPU, battery, skin and NPU.
_ANDROID_TEMPERATURE = re.compile(r"mValue=(\d+\.?\d*), mType=[01239],")
_HOTTEST_PLAUSIBLE_CELSIUS = 150
# The memory that the kernel leaves free differs a little from one boot to the next.
_MEMORY_DIGITS = -8


class MemoryUse(NamedTuple):
    """The bytes that a process and its children take. `peak` includes what is in swap."""

    peak: int
    swap: int


class Machine:
    """A Linux or Android machine. This class is the one that slmgate runs on, and a target is another."""

    def ask(self, script: str, *arguments: str) -> str:
        """What a shell script prints, whether or not it succeeds."""
        command = ["/bin/sh", "-c", script, "sh", *arguments]
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).stdout.decode(errors="replace")

    @cached_property
    def hardware(self) -> Hardware:
        report = _Report(self.ask(_HARDWARE))
        system = f"Android {release}" if (release := report.first("android")) else report.first("system")
        return Hardware(
            system=f"{system} {report.first('architecture')}",
            cpu=_cpu(report),
            cores=len(report.all("core")),
            memory_bytes=round(sum(report.numbers("MemTotal")) * 1024, _MEMORY_DIGITS),
            gpus=report.all("gpu"),
            product=report.first("product"),
        )

    def condition(self) -> Condition:
        """The hottest sensor, the fastest core, the battery, and whatever holds the clock down now."""
        report = _Report(self.ask(_CONDITION))
        current = report.text.partition("Current temperatures from HAL")[2]
        android = [float(value) for value in _ANDROID_TEMPERATURE.findall(current)]
        degrees = android or [value / 1000 for value in report.numbers("millidegrees")]
        return Condition(
            temperature_celsius=max((d for d in degrees if 0 < d < _HOTTEST_PLAUSIBLE_CELSIUS), default=None),
            clock_mhz=max((round(value / 1000) for value in report.numbers("kilohertz")), default=None),
            battery_percent=next(reversed(report.numbers("level")), None),
            throttling=list(_throttling(report)),
        )

    def memory(self, process_id: int) -> MemoryUse | None:
        family = self._family(process_id).values()
        swap = sum(process.get("VmSwap", 0) for process in family)
        peak = sum(max(one.get("VmHWM", 0), one.get("VmRSS", 0) + one.get("VmSwap", 0)) for one in family)
        return MemoryUse(peak * 1024, swap * 1024) if peak else None

    def gpu_memory_bytes(self, process_id: int) -> int | None:
        if not self.hardware.gpus:
            return None
        family, rows = self._family(process_id), re.findall(r"(\d+), (\d+)", self.ask('"$@"', *_GPU_MEMORY))
        return sum(int(mebibytes) for process, mebibytes in rows if int(process) in family) * 2**20 or None

    def _family(self, process_id: int) -> dict[int, dict[str, int]]:
        """The status of a process and of its descendants."""
        processes: dict[int, dict[str, int]] = {}
        for process, name, value in re.findall(r"/proc/(\d+)/status:(\w+):\s*(\d+)", self.ask(_PROCESSES)):
            processes.setdefault(int(process), {})[name] = int(value)
        family = [process_id] if process_id in processes else []
        for parent in family:
            family += [process for process, status in processes.items() if status.get("PPid") == parent]
        return {process: processes[process] for process in family}


class _WithoutProc(Machine):
    """This machine under macOS or Windows, which report less."""

    @cached_property
    def hardware(self) -> Hardware:
        import psutil

        brand = self.ask("sysctl -n machdep.cpu.brand_string").strip() if sys.platform == "darwin" else None
        return Hardware(
            system=f"{platform.system()} {platform.machine()}",
            cpu=brand or platform.processor(),
            cores=os.cpu_count(),
            memory_bytes=round(psutil.virtual_memory().total, _MEMORY_DIGITS),
        )

    def condition(self) -> Condition:
        import psutil

        battery = psutil.sensors_battery()
        return Condition(battery_percent=round(battery.percent) if battery else None)

    def memory(self, process_id: int) -> MemoryUse | None:
        """The present size, since no peak is kept."""
        import psutil

        with suppress(psutil.Error):
            process = psutil.Process(process_id)
            return MemoryUse(sum(one.memory_info().rss for one in [process, *process.children(recursive=True)]), 0)
        return None


@cache
def this_machine() -> Machine:
    return Machine() if platform.system() == "Linux" else _WithoutProc()


class _Report:
    """Lines of the form `name: value`."""

    def __init__(self, text: str) -> None:
        self.text = text.replace("\0", "")

    def all(self, name: str) -> list[str]:
        return re.findall(rf"^\s*{name}\s*:[ \t]*(\S.*?)\s*$", self.text, re.MULTILINE)

    def first(self, name: str) -> str | None:
        return next(iter(self.all(name)), None)

    def numbers(self, name: str) -> list[int]:
        return [int(found[0]) for value in self.all(name) if (found := re.match(r"\d+", value))]


def _cpu(report: _Report) -> str:
    """A 64-bit Arm kernel gives no name. The device tree lists the board and then its chip."""
    chips = (report.first("compatible") or "").removesuffix("^@").split("^@")
    parts = " ".join(dict.fromkeys(report.all("CPU part")))
    return report.first("chip") or chips[-1] or report.first("model name") or report.first("Hardware") or parts


def _throttling(report: _Report) -> Iterable[str]:
    if found := re.search(r"throttled=0x([0-9a-f]+)", report.text):
        flags = int(found[1], 16)
        yield from (f"the firmware reports {name}" for bit, name in enumerate(_FIRMWARE_FLAGS) if flags >> bit & 1)
    for status in report.numbers("Thermal Status"):
        if 0 < status < len(_ANDROID_STATUSES):
            yield f"Android's thermal status is {_ANDROID_STATUSES[status]}"
    if any(report.numbers("brake")):
        yield "the kernel lowers the clock to cool the CPU"
