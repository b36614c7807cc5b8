"""What the benchmarks share: timing a whole process, the peers' environments, and the small model's builds."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import slmgate

ROOT = Path(__file__).parents[1]
WORK = ROOT / "benchmarks/.work"
RIVALS = ROOT / "benchmarks/rivals"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SLMGATE = Path(sys.executable).with_name("slmgate")
PEERS = {"lm_eval": ["lm-eval[api,hf]==0.4.13"], "inspect": ["inspect-ai==0.3.298", "openai"]}
# `datasets` would otherwise report each load to its makers, even that of a local file.
_QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_DATASETS_CACHE": str(WORK / "datasets"),
}


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float
    printed: str

    @property
    def json(self):
        return json.loads(self.printed)


def timed(command, folder, **variables):
    """One whole process, with those of its children that it waited for. A status above 1 ends the benchmark."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        environment = os.environ | _QUIET | {name: str(value) for name, value in variables.items()}
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), cwd=folder, stdout=out, stderr=err, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        out.seek(0)
        err.seek(0)
        if os.waitstatus_to_exitcode(status) not in ((0, 1) if command[0] == SLMGATE else (0,)):
            sys.exit(f"{command} failed:\n{out.read()[-2000:]}{err.read()[-2000:]}")
        return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, out.read())


def median(costs):
    *figures, printed = zip(*costs, strict=True)
    return Cost(*map(statistics.median, figures), printed[-1])


def peer(name):
    """A peer's program, installed from PyPI in an environment of its own."""
    program = WORK / name / "bin" / name
    if not program.exists():
        subprocess.run([sys.executable, "-m", "venv", WORK / name], check=True)
        install = [program.with_name("pip"), "install", "--quiet", "--constraint", ROOT / "constraints.txt"]
        subprocess.run([*install, *PEERS[name]], check=True, stdout=sys.stderr)
    return program


def gguf(quantization):
    source = SMALL_MODEL if quantization == "F16" else gguf("F16")
    return slmgate.build(source, quantization=quantization, output=WORK / f"small.{quantization}.gguf").path


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")


def write_harness_task(folder, name, data, **keys):
    """A task file for lm-eval over local JSON Lines. JSON is YAML too."""
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    (folder / "tasks").mkdir(exist_ok=True)
    (folder / f"tasks/{name}.yaml").write_text(json.dumps({"task": name, **source, **keys}))


def harness_samples(folder):
    rows = map(json.loads, max(folder.glob("*/samples_*.jsonl")).read_text(encoding="utf-8").splitlines())
    return sorted(rows, key=lambda row: row["doc_id"])


def table(*headers):
    print(f"\n| {' | '.join(headers)} |\n|{'---|' * len(headers)}")


def row(*cells):
    print(f"| {' | '.join(f'{cell:.2f}' if isinstance(cell, float) else str(cell) for cell in cells)} |", flush=True)
