"""The package as users get it: with no extra, outside the checkout."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.server import Server, prompt_of

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def call(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository of today's files, committed or not."""
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "src", folder / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for step in ("init -q", "add .", "-c user.name=test -c user.email=test@example.invalid commit -qm Copy"):
        call("git", *step.split(), cwd=folder)
    return folder


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_main_job_runs(checkout, project, way):
    call(sys.executable, "-m", "venv", "env")
    source = f"git+{checkout.as_uri()}"
    if way == "wheel":
        call(sys.executable, "-m", "build", "--outdir", "dist", checkout, stdout=subprocess.DEVNULL)
        source = next(project.glob("dist/*.whl"))
    call("env/bin/pip", "install", "--quiet", "--no-compile", source)
    assert not list(project.glob("env/lib/*/site-packages/torch"))

    def slmgate(*arguments):
        return subprocess.run([project / "env/bin/slmgate", *arguments], capture_output=True, text=True)

    assert slmgate("init").returncode == 0
    gold = {row["input"]: row["expected"] for row in map(json.loads, Path("tickets.jsonl").read_text().splitlines())}
    with Server(lambda body: json.dumps(gold.get(prompt_of(body)))) as good, Server(lambda _: "{}") as bad:
        done = slmgate("gate", bad.url, "--baseline", good.url, "--allow-unpinned", "--html", "report.html")
        assert (done.returncode, done.stdout[:5]) == (1, "BLOCK")
        assert "lang:de" in (project / "report.html").read_text(encoding="utf-8")
        assert (
            json.loads(slmgate("run", good.url, "--task", "smoke", "--allow-unpinned", "--json").stdout)["runs"][0]["n"]
            > 15
        )
    assert 'pip install ".[transformers]"' in slmgate("run", "prod").stderr
