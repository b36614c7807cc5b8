"""The decisions of a real `device` and a real `sweep`, in the viewer."""

from contextlib import chdir

import pytest
import yaml
from playwright.sync_api import expect
from support.viewing import press, write_lines

import slmgate

pytestmark = pytest.mark.weights


@pytest.fixture(scope="module")
def builds(tmp_path_factory, gguf):
    """A project in which a 4-bit build of the small model is over its budget for size."""
    folder = tmp_path_factory.mktemp("builds")
    device = {"timed_requests": 1, "noise_examples": 0, "context_examples": 0, "sustained_seconds": 0}
    config = {
        "tasks": {"numbers": {"data": "numbers.jsonl", "decoding": {"max_tokens": 8}}},
        "device": device | {"budgets": {"max_file_mb": 1}},
        "defaults": {"llamacpp": {"threads": 1}},
    }
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.delenv("SLMGATE_HOME", raising=False)
        write_lines("numbers.jsonl", [{"input": f"Repeat this number: {n}", "expected": str(n)} for n in (17, 42)])
        (folder / "slmgate.yaml").write_text(yaml.safe_dump(config))
        [rung] = slmgate.sweep(gguf("F16"), quantizations=["Q4_0"]).rungs
        slmgate.device(rung.path, gguf("F16"))
    return folder


def test_their_decisions_and_runs_open(builds, serve, browse):
    url = serve(config=builds / "slmgate.yaml")
    expect(browse(url).locator("#recent .tag")).to_have_text(["device", "sweep"])
    for place in range(2):
        page = browse(url)
        press(page, "Enter", page.locator("#recent .ruling").nth(place))
        expect(page.locator(".reason.block").first).to_contain_text("max_file_mb")
        expect(page.get_by_role("heading", name="Agreement")).to_be_visible()
    press(page, "Enter", page.get_by_role("link", name="numbers").last)
    expect(page.locator(".example .input")).to_have_text(["Repeat this number: 17", "Repeat this number: 42"])
    expect(page.locator(".example .output").first).not_to_be_empty()
