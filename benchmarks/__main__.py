"""python -m benchmarks [NAME...] prints each benchmark's table as Markdown. Run nothing else meanwhile."""

import subprocess
import sys

from slmgate.backends.machine import this_machine

NAMES = [
    "served",
    "scale",
    "embedded",
    "kernels",
    "timing",
    "canary",
    "compare",
    "overlap",
    "scorers",
    "corpus",
    "report",
    "in_memory",
    "viewer",
    "likelihood",
    "trace",
    "shadow",
    "early_pass",
    "verdicts",
]

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"No benchmark is called {min(unknown)}. Known: {', '.join(NAMES)}.")
machine = this_machine().hardware
print(f"{machine.cpu}, {machine.cores} cores, {machine.memory_bytes / 1e9:.0f} GB")
for name in sys.argv[1:] or NAMES:
    print(f"\n## {name}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
