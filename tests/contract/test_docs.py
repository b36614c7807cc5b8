"""The docs' commands and code run as they are written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from slmgate.config.loading import load_config

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.weights
def test_the_tutorial(project, shared):
    """A step that ends in `# exits N` must do so, and any other must succeed."""
    for name in ("test.csv", "train.csv"):
        (project / name).symlink_to(shared / "data/banking77" / name)
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for step in blocks(ROOT / "docs/tutorial.md", "sh"):
        done = subprocess.run(["bash", "-ec", step], capture_output=True, text=True, env=os.environ | path)
        status = re.search(r"# exits (\d)\n\Z", step)
        assert done.returncode == int(status[1] if status else 0), step + done.stdout + done.stderr
    assert (project / "report.html").exists()


def test_the_example_backend_and_scorer_work_as_a_plugin(cli, configure, jsonl, project):
    (project / "my_package.py").write_text("\n".join(blocks(ROOT / "docs/architecture.md", "python")))
    (info := project / "my_package-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-package\nVersion: 1\n")
    points = "[slmgate.backends]\nshouting = my_package:Shouting\n[slmgate.scorers]\nbrief = my_package:Brief\n"
    (info / "entry_points.txt").write_text(points)
    jsonl("data.jsonl", [{"input": "hi"}, {"input": "long " * 20}])
    configure(
        models={"m": {"backend": "shouting", "source": "!"}}, tasks={"t": {"data": "data.jsonl", "scorers": ["brief"]}}
    )
    assert cli("run", "m", "--json", env={"PYTHONPATH": str(project)}).json["runs"][0]["metrics"] == {"score": 0.5}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_configs_load_and_links_lead_somewhere(page, project):
    for block in blocks(page, "yaml"):
        if isinstance(yaml.safe_load(block), dict):
            (project / "slmgate.yaml").write_text(block)
            load_config()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], file
