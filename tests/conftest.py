import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from filelock import FileLock

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer through the Hub's client.
# A shell's background job ignores Ctrl-C, and every process that a test starts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

SHARED = Path(__file__).parents[2] / "shared"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_collection_modifyitems(items):
    """Starting the program or a browser takes most of a second each time."""
    for item in items:
        if {"cli", "browser"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty current folder with a store of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SLMGATE_HOME", raising=False)
    return tmp_path


@pytest.fixture
def cli(project):
    """Runs slmgate as a process in the project, and checks its exit status (None accepts any)."""

    def run(*arguments, status=0, env=None, wrapper=(), **options):
        command = [*wrapper, sys.executable, "-m", "slmgate", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **(env or {})}, **options)
        assert "Traceback" not in done.stderr, done.stderr
        assert status is None or done.returncode == status, done.stdout + done.stderr
        done.json = json.loads(done.stdout) if "--json" in arguments and done.stdout else None
        return done

    return run


@pytest.fixture
def jsonl(project):
    """Writes rows as JSON Lines in the project."""

    def write(name, rows):
        path = project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
        return path

    return write


@pytest.fixture
def configure(project):
    """Writes the project's config from its sections."""

    def write(**sections):
        plain = json.loads(json.dumps(sections, default=str))
        (project / "slmgate.yaml").write_text(yaml.safe_dump(plain), encoding="utf-8")

    return write


@pytest.fixture
def echoes(jsonl):
    """Writes so many examples, each of which expects its own input back."""
    return lambda n: jsonl("data.jsonl", [{"id": f"e{i}", "input": f"q {i}", "expected": f"q {i}"} for i in range(n)])


@pytest.fixture(scope="session")
def shared():
    """Public data that is not part of the repository."""
    if not (SHARED / "data").is_dir():
        pytest.skip("the public data in ../shared is absent")
    return SHARED


@pytest.fixture(scope="session")
def small_model():
    return SMALL_MODEL


@pytest.fixture(scope="session")
def gguf(pytestconfig):
    """The small model at a quantization, such as `gguf("Q8_0")`, built once and kept in pytest's cache."""

    def build(quantization):
        import slmgate

        path = pytestconfig.cache.mkdir("gguf") / f"small.{quantization}.gguf"
        with FileLock(f"{path}.lock"):  # Another test process may be building it.
            if not path.exists():
                source = SMALL_MODEL if quantization == "F16" else build("F16")
                slmgate.build(source, quantization=quantization, output=path)
        return path

    return build


@pytest.fixture
def team(project, jsonl):
    """A project of 240 examples, half German, with recorded models. `team.write` replaces sections of its config."""

    class Team:
        examples = [
            {
                "id": f"e{n}",
                "input": f"question {n}",
                "expected": "yes",
                "slices": ["lang:de" if n < 120 else "lang:en"],
            }
            for n in range(240)
        ]

        def record(self, name, wrong=(), **more):
            rows = [{"id": e["id"], "output": "yes"} for e in self.examples]
            jsonl(
                f"{name}.jsonl", [{**row, "output": "no", **more} if n in wrong else row for n, row in enumerate(rows)]
            )

        def write(self, **sections):
            jsonl("data.jsonl", self.examples)
            self.config = {**self.config, **sections}
            (project / "slmgate.yaml").write_text(yaml.safe_dump(self.config))

        config = {
            "models": {name: {"source": f"{name}.jsonl"} for name in ("prod", "good", "bad")},
            "tasks": {"t": {"data": "data.jsonl"}},
            "gate": {"baseline": "prod"},
        }

    team = Team()
    team.record("prod", [239])
    team.record("good")
    team.record("bad", range(60))
    team.write()
    return team
