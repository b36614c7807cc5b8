import json
import sys
from contextlib import closing
from pathlib import Path

import pytest
from support.asking import answers

import slmgate
from slmgate.backends.command import Command, CommandSettings
from slmgate.errors import DataError
from slmgate.records import Request
from slmgate.settings import Place

RUNNER = Path(__file__).parents[2] / "support/scripted_runner.py"
GREETING = {"slmgate": 1, "runtime": {"npu": "1.0"}, "weights_sha256": "ab" * 32}


@pytest.fixture
def run(cli, configure, jsonl, project):
    def ask(*prompts, status=0, greeting=GREETING, task=None):
        (project / "greeting.json").write_text(json.dumps(greeting))
        jsonl("data.jsonl", [{"id": prompt, "input": prompt, "expected": prompt} for prompt in prompts])
        model = {"backend": "command", "source": f"{sys.executable} {RUNNER} 0", "timeout": 3}
        configure(models={"phone": model}, tasks={"t": {"data": "data.jsonl", **(task or {})}})
        return cli("run", "phone", "--json", status=status)

    return ask


def test_banners_and_echoes_are_passed_over_and_outputs_are_reused(run):
    (first,) = run("a; touch b", "Grüße\n$(x)").json["runs"]
    assert (first["metrics"], first["manifest"]["model"]["pinned"]) == ({"score": 1}, "verified")
    assert run("a; touch b", "Grüße\n$(x)").json["runs"][0]["reused"] == 2


@pytest.mark.parametrize("change", [{"weights_sha256": "cd" * 32}, {"runtime": {"npu": "1.1"}}, {"chat_template": "x"}])
def test_nothing_is_reused_of_another_model_or_runtime(run, change):
    run("a")
    assert run("a", greeting=GREETING | change).json["runs"][0]["generated"] == 1


def test_a_runner_that_does_not_tell_its_weights_is_refused(run):
    assert "--allow-unpinned" in run("a", greeting={"slmgate": 1}, status=2).stderr


@pytest.mark.parametrize("prompt", ["error", "nothing"])
def test_a_failed_reply_has_no_score(run, prompt):
    assert run("a", prompt, status=3).json["runs"][0]["errors"] == 1


@pytest.mark.parametrize(
    ("prompt", "said"), [("crash", "out of NPU memory"), ("hang", "no reply in 3 s"), ("number", "unusable line")]
)
def test_a_broken_runner_stops_the_run_and_loses_nothing(run, prompt, said):
    assert said in run("a", prompt, status=3).stderr
    assert run("a").json["runs"][0]["reused"] == 1


def test_what_the_runner_does_not_support_is_refused(run):
    task = {"decoding": {"stop": ["x"]}}
    assert "needs 'stop'" in run("a", task=task, status=2).stderr
    run("a", task=task, greeting=GREETING | {"supports": ["stop"]})


def runner(project, configure, reply, **greeting):
    """A runner that gives the same reply to every request, with the request's messages as its text."""
    (project / "runner.py").write_text(
        f"import json, sys\nprint({json.dumps(GREETING | greeting)!r}, flush=True)\n"
        "for request in map(json.loads, sys.stdin):\n"
        "    line = {'id': request['id'], 'text': json.dumps(request['messages'])}\n"
        f"    print(json.dumps(line | {reply!r}), flush=True)"
    )
    source = f"{sys.executable} runner.py"
    configure(models={name: {"backend": "command", "source": f"{source} {name}"} for name in ("one", "two")})
    return closing(Command(CommandSettings(source=source), Place()))


@pytest.mark.parametrize(
    ("prompt", "greeting", "found"),
    [("<s>hi", {}, ["double-bos"]), ("## hi", {}, []), ("## hi", {"bos_token_id": 1}, ["double-bos"])],
)
def test_the_doctor_finds_a_doubled_bos_on_both_sides(project, configure, prompt, greeting, found):
    runner(project, configure, {"prompt": f"{prompt} Answer in one word.", "prompt_token_ids": [1, 1, 5]}, **greeting)
    assert [finding.kind for finding in slmgate.doctor("one", "two").findings] == found


def test_a_runner_gets_text_and_images_only_if_it_supports_them(project, configure):
    text, image = {"type": "text", "text": "hi"}, {"type": "image_url", "image_url": {"url": "data:,"}}
    plain, pictured = (Request([{"role": "user", "content": parts}]) for parts in ([text], [text, image]))
    with runner(project, configure, {"logprobs": [-0.5]}) as backend:
        (answer,) = answers(backend, [plain])
        assert (json.loads(answer.text)[0]["content"], answer.logprobs) == ("hi", [-0.5])
        with pytest.raises(DataError, match="'image_url', which this runner cannot read"):
            answers(backend, [pictured])
    with runner(project, configure, {}, supports=["images"]) as backend:
        assert json.loads(answers(backend, [pictured])[0].text) == pictured.messages
