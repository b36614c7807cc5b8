"""The machine's own scripts, run on files laid out as a Raspberry Pi's kernel gives them."""

import re

from slmgate.backends.machine import Machine, MemoryUse

FILES = {
    "proc/device-tree/model": "Raspberry Pi 5 Model B Rev 1.0\0",
    "proc/device-tree/compatible": "raspberrypi,5-model-b\0brcm,bcm2712\0",
    "proc/cpuinfo": "processor\t: 0\nCPU part\t: 0xd0b\n",
    "proc/meminfo": "MemTotal:        8245648 kB\n",
    "proc/10/status": "Pid:\t10\nPPid:\t1\nVmHWM:\t 500 kB\nVmRSS:\t 400 kB\nVmSwap:\t 300 kB\n",
    "proc/11/status": "Pid:\t11\nPPid:\t10\nVmHWM:\t 50 kB\nVmRSS:\t 20 kB\nVmSwap:\t 0 kB\n",
    "proc/12/status": "Pid:\t12\nPPid:\t1\nVmHWM:\t 9000 kB\nVmRSS:\t 9000 kB\nVmSwap:\t 0 kB\n",
    "sys/devices/system/cpu/cpu0/cpufreq/scaling_cur_freq": "1500000\n",
    "sys/devices/system/cpu/cpu1/cpufreq/scaling_cur_freq": "2400000\n",
    "sys/class/thermal/thermal_zone0/temp": "81250\n",
    "sys/class/thermal/cooling_device0/type": "pwm-fan\n",
    "sys/class/thermal/cooling_device0/cur_state": "4\n",
    "sys/class/thermal/cooling_device1/type": "cpufreq-cpu0\n",
    "sys/class/thermal/cooling_device1/cur_state": "0\n",
    "sys/class/power_supply/ups/type": "Battery\n",
    "sys/class/power_supply/ups/capacity": "64\n",
}


def test_a_boards_hardware_condition_and_swap(tmp_path):
    class Board(Machine):
        def ask(self, script, *arguments):
            return super().ask(re.sub(r" /(proc|sys)/", rf" {tmp_path}/\1/", script), *arguments)

    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    board = Board()
    hardware, condition = board.hardware, board.condition()
    assert (hardware.product, hardware.cpu) == ("Raspberry Pi 5 Model B Rev 1.0", "brcm,bcm2712")
    assert (hardware.cores, hardware.memory_bytes) == (2, 8_400_000_000)
    assert (condition.temperature_celsius, condition.clock_mhz, condition.battery_percent) == (81.25, 2400, 64)
    assert board.memory(10) == MemoryUse(peak=750 * 1024, swap=300 * 1024)
    assert condition.throttling == []
    (tmp_path / "sys/class/thermal/cooling_device1/cur_state").write_text("2\n")
    assert board.condition().throttling == ["the kernel lowers the clock to cool the CPU"]
