"""The guide's code and the notebook run as they are written."""

import ast
import asyncio
import json
import re
import subprocess
import sys

import pytest
from support.manual import ROOT, blocks

GUIDE = "docs/python.md"


def test_the_guide(project, capsys):
    exec("\n".join(blocks(GUIDE, "python")), {"__name__": "guide"})
    assert f"```\n{capsys.readouterr().out}```" in (ROOT / GUIDE).read_text(encoding="utf-8")


def test_a_gate_as_a_pytest_test_fails_with_the_summary(project, rows, jsonl, configure):
    jsonl("data.jsonl", rows)
    jsonl("old.jsonl", [{"id": row["id"], "output": row["expected"]} for row in rows])
    jsonl("new.jsonl", [{"id": row["id"], "output": row["expected"] * (i % 4 != 1)} for i, row in enumerate(rows)])
    configure(
        models={"candidate": {"source": "new.jsonl"}},
        tasks={"words": {"data": "data.jsonl"}},
        suites={"fast": {"tasks": ["words"]}},
        gate={"baseline": "old.jsonl"},
    )
    (project / "test_release.py").write_text(next(text for text in blocks(GUIDE, "py") if "def test_" in text))
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "--tb=auto"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert re.search(r">\s+decision.require\(\)\nE\s+AssertionError: BLOCK", done.stdout)
    assert "lang:de" in done.stdout
    assert (project / "reports/gate.html").exists()


@pytest.mark.weights
def test_the_notebook(project):
    """As in a kernel, the cells run inside an event loop, and a cell's last expression is shown."""
    cells = json.loads((ROOT / "examples/gate.ipynb").read_text(encoding="utf-8"))["cells"]
    variables, shown = {"__name__": "__main__"}, []

    async def kernel():
        for cell in (cell for cell in cells if cell["cell_type"] == "code"):
            for statement in ast.parse("".join(cell["source"])).body:
                value = (eval if isinstance(statement, ast.Expr) else exec)(ast.unparse(statement), variables)
            if value is not None:
                shown.append(value._repr_html_())

    asyncio.run(kernel())
    assert [("BLOCK" in html, "PASS" in html) for html in shown] == [(1, 0), (0, 0), (0, 1), (0, 0)]
    assert variables["report"].passed
