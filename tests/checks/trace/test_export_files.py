"""An export's files and prompts against its fine-tune and its training file, and their repair."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from support.exports import CHATML, FAMILIES, edit_json
from support.programs import needs

import slmgate
from slmgate.backends.child import ChildProcess, free_port
from slmgate.backends.openai import _wait_for_port
from slmgate.backends.templates import render_chat
from slmgate.backends.tensors import GgufFile
from slmgate.checks.trace.frames import Frame
from slmgate.errors import UsageError
from slmgate.files.digests import file_sha256
from slmgate.records import Request

pytestmark = pytest.mark.weights

TEMPLATE, TOKENS = "tokenizer.chat_template", "tokenizer.ggml"
SYSTEM = 'Reply with "yes", or {no}.'
ALPACA = "Below is a task.\n\n### Instruction:\n{}\n\n### Response:\n"


@pytest.fixture
def gguf_with(exports, project):
    """Links the tiny Llama's adapter as `lora`, and writes its export with other metadata."""
    (project / "lora").symlink_to(exports / "llama-lora")

    def write(changes=None, name="m.gguf"):
        GgufFile(exports / "llama.gguf").copy(project / name, changes or {})
        return name

    return write


def chat(number, system=SYSTEM):
    turns = {"system": system, "user": f"question {number}", "assistant": f"answer {number}"}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items() if text]}


def inspected(*models, **options):
    return slmgate.trace(*models, answers=False, **options)


def kinds(found):
    return [": ".join(filter(None, [cause.kind, cause.detail])) for cause in found.stages[-1].causes]


def prompt_of(path, *texts):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return render_chat(GgufFile(Path(path)).fields[TEMPLATE], Request(messages), {}, {"bos_token": "<s>"})


@pytest.mark.parametrize("family", FAMILIES)
def test_a_clean_export_has_no_fault_and_its_files_never_clear_it(exports, jsonl, family):
    jsonl("train.jsonl", [chat(number, None) for number in range(3)])
    found = inspected(*(exports / f"{family}{end}" for end in ("-lora", "", ".gguf")), data="train.jsonl")
    assert (found.outcome, found.warnings, found.passed) == ("inconclusive", [], False)
    assert [stage.kept for stage in found.stages] == [None, pytest.approx(1), pytest.approx(1, abs=0.001)]


@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        ({TEMPLATE: "{% for m in messages %}[{{ m.content }}]{% endfor %}"}, "template"),
        ({TEMPLATE: None}, "template"),
        ({TEMPLATE: "{% broken"}, "template"),
        ({TEMPLATE: CHATML.replace("in messages", "in messages if m.role != 'system'")}, "lost-system-prompt"),
        ({TEMPLATE: "{{ bos_token }}" + CHATML}, "double-bos"),
        ({TEMPLATE: CHATML.replace("{{ bos_token }}", ""), f"{TOKENS}.add_bos_token": False}, "missing-bos"),
        ({f"{TOKENS}.bos_token_id": 4}, "missing-bos"),
        ({f"{TOKENS}.eos_token_id": 4}, "stop-token"),
        ({f"{TOKENS}.token_type": [3] * 3 + [1] * 261}, "tokenizer: token-type"),
        ({"llama.context_length": 64}, "context: files"),
        ({"llama.rope.freq_base": 5e5}, "rope"),
    ],
)
def test_a_fault_of_the_metadata_is_named_and_rewritten_in_a_copy(gguf_with, changes, kind):
    before = file_sha256(Path(gguf_with(changes)))
    found = inspected("lora", "m.gguf", fix="fixed.gguf")
    assert (found.outcome, kinds(found)) == ("harm", [kind]) and found.fixed.changes
    again = inspected("lora", "fixed.gguf")
    assert (kinds(again), again.stages[1].kept) == ([], found.stages[1].kept)
    assert (found.fixed.outcome, found.passed, file_sha256(Path("m.gguf"))) == ("inconclusive", False, before)


def test_a_template_that_leaves_the_bos_to_the_runtime_is_no_fault(gguf_with):
    changes = {TEMPLATE: CHATML.replace("{{ bos_token }}", ""), f"{TOKENS}.add_bos_token": True}
    assert kinds(inspected("lora", gguf_with(changes))) == []


def test_a_fault_is_laid_to_the_first_stage_that_has_it(exports, gguf_with):
    found = inspected("lora", exports / "llama-base", exports / "llama-base.gguf")
    assert [len(stage.causes) for stage in found.stages] == [0, 1, 0]


def test_a_system_prompt_of_training_is_named_where_it_is_not_served(gguf_with, jsonl):
    jsonl("train.jsonl", map(chat, range(5)))
    jsonl("served.jsonl", [{"input": "question"}])
    found = inspected("lora", gguf_with(), data="train.jsonl")
    assert (kinds(found), [one.kind for one in found.warnings]) == ([], ["training-prompt"])
    found = inspected("lora", "m.gguf", data="served.jsonl", training_data="train.jsonl", fix="fixed.gguf")
    assert kinds(found) == ["training-prompt: system"] and SYSTEM in found.summary
    assert prompt_of("fixed.gguf", "hi").startswith(f"<s><|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\nhi")
    assert kinds(inspected("lora", "fixed.gguf")) == []
    for data in ("train.jsonl", "served.jsonl"):
        again = inspected("lora", "fixed.gguf", data=data, training_data="train.jsonl")
        assert (kinds(again), again.warnings) == ([], [])


@pytest.mark.parametrize(
    "form",
    [
        ALPACA,
        "<s>[INST] {} [/INST]",
        "<start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>model\n",
        "User: {}\nAssistant:",
    ],
)
@pytest.mark.parametrize("columns", [("text",), ("prompt", "completion")])
def test_rendered_text_in_another_form_becomes_the_template(gguf_with, jsonl, form, columns):
    pairs = [(form.format(f"{word} question"), "yes<|im_end|>") for word in ("one", "other", "our")]
    jsonl("train.jsonl", [dict(zip(columns, pair if columns[1:] else ["".join(pair)], strict=True)) for pair in pairs])
    found = inspected("lora", gguf_with(), data="train.jsonl", fix="fixed.gguf")
    assert kinds(found) == ["training-prompt: form"]
    assert prompt_of("fixed.gguf", "hi") == "<s>" + form.format("hi").removeprefix("<s>")
    assert kinds(inspected("lora", "fixed.gguf", data="train.jsonl")) == []


def test_rendered_text_in_the_templates_form_is_read_as_chats(gguf_with, jsonl):
    def text(number, end):
        turns = [*chat(0)["messages"], *chat(number)["messages"][1:]]
        rendered = render_chat(CHATML, Request(turns), {"add_generation_prompt": False}, {"bos_token": "<s>"})
        return {"text": rendered.removesuffix("<|im_end|>\n") + end}

    found = inspected("lora", gguf_with(), data=jsonl("train.jsonl", [text(n, "<|im_end|>\n") for n in range(4)]))
    assert kinds(found) == [] and SYSTEM in found.warnings[0].message
    found = inspected("lora", "m.gguf", data=jsonl("train.jsonl", [text(n, "<|other|>") for n in range(4)]))
    assert kinds(found) == ["stop-token"] and "ended with <|other|> in training" in found.summary


def test_the_day_that_a_template_prints_is_no_difference():
    frame = Frame.of(
        lambda turns: "Today: 01 Jan 2025\n" + "".join(f"<{t['role']}>{t['content']}" for t in turns) + "<a>"
    )
    assert frame.split("Today: 26 Jul 2024\n<user>hi<a>yes") == ([{"role": "user", "content": "hi"}], "yes")


def test_a_column_of_plain_text_is_not_taken_for_rendered(gguf_with, jsonl):
    jsonl("inputs.jsonl", [{"text": f"What is {number}?"} for number in range(4)])
    found = inspected("lora", gguf_with(), data="inputs.jsonl")
    assert (kinds(found), found.inputs) == ([], "own")


def test_alpaca_rows_draw_no_fault_while_the_fine_tune_cannot_say_how_it_was_prompted(gguf_with, jsonl):
    jsonl("train.jsonl", [{"instruction": f"{word} task", "input": "", "output": "yes"} for word in ("one", "two")])
    found = inspected("lora", gguf_with(), data="train.jsonl")
    assert kinds(found) == [] and "Alpaca's prompt or the chat template" in found.notes[0]


@pytest.mark.parametrize("path", ["m.gguf", "link.gguf", "lora/fixed.gguf", "fixed.bin", "."])
def test_a_repair_never_touches_what_was_traced(gguf_with, project, path):
    (project / "link.gguf").symlink_to(gguf_with({TEMPLATE: None}))
    with pytest.raises(UsageError, match="--fix"):
        inspected("lora", "m.gguf", fix=path)


def test_a_bad_merge_is_merged_again_with_the_fine_tunes_settings(exports, gguf_with, project):
    shutil.copytree(exports / "llama-base", project / "merged")
    (project / "merged/chat_template.jinja").write_text("{{ messages[-1].content }}")
    edit_json(project / "merged/config.json", max_position_embeddings=16)
    found = inspected("lora", "merged", fix="fixed")
    assert kinds(found)[:3] == ["lost-adapter", "context: files", "template"]
    again = inspected("lora", "fixed")
    assert (kinds(again), again.stages[1].kept) == ([], pytest.approx(1))


def test_the_core_install_names_a_fault_and_prints_the_command_that_it_cannot_run(exports, gguf_with, project):
    core = """
import importlib.metadata, sys
from slmgate.__main__ import main
def version(name): raise importlib.metadata.PackageNotFoundError(name)
importlib.metadata.version = version
sys.modules.update(dict.fromkeys(["torch", "transformers", "peft", "safetensors", "tokenizers", "llama_cpp"]))
main()
"""

    def run(*arguments):
        done = subprocess.run([sys.executable, "-c", core, "trace", "lora", *arguments, "--json"], capture_output=True)
        return done.returncode, json.loads(done.stdout or done.stderr)

    status, found = run(exports / "llama-base.gguf", "--fix", "fixed.gguf")
    assert (status, found["stages"][1]["causes"][0]["kind"], found["fixed"]) == (1, "lost-adapter", None)
    assert found["next"][-1].endswith("slmgate build lora -q F16 -o fixed.gguf")
    status, found = run(gguf_with())
    assert status == 3 and 'pip install ".[transformers]"' in found["next"][-1]


@pytest.fixture
def inputs(jsonl):
    """No golds, and answers of one token, so that the runtimes' own noise changes few."""
    rows = [{"messages": chat(number)["messages"][:2]} for number in range(120)]
    return {"data": jsonl("inputs.jsonl", rows), "max_tokens": 1}


def test_a_mended_export_is_traced_by_its_answers(cli, gguf_with, inputs):
    broken = gguf_with({TEMPLATE: "{% for m in messages %}{{ m.content }}{% endfor %}"}, "broken.gguf")
    arguments = ["--data", inputs["data"], "--max-tokens", 1]
    found = cli("trace", gguf_with(), broken, *arguments, "--fix", "fixed.gguf", "--json", "--html", "t.html").json
    assert (found["outcome"], len(found["changed"]), found["fixed"]["outcome"]) == ("harm", 2, "sound")
    assert found["fixed"]["path"] == "fixed.gguf" and "rewrote the chat template" in found["fixed"]["changes"][0]
    assert "fixed.gguf is sound" in Path("t.html").read_text()


def test_built_in_prompts_never_pass(gguf_with):
    found = slmgate.trace(gguf_with(), gguf_with(name="same.gguf"), max_tokens=2)
    assert (found.outcome, found.inputs, found.agreement.rate) == ("inconclusive", "built-in", 1)
    assert "--data" in found.next[0]


@pytest.fixture
def ollama(project):
    """Creates models from Modelfiles in an Ollama of its own, and gives their addresses."""
    port = free_port()
    own = {"HOME": str(project), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    environment = os.environ | own | {"OLLAMA_MODELS": str(project / "models")}

    def create(name, modelfile):
        subprocess.run(["ollama", "create", name, "-f", modelfile], env=environment, check=True, capture_output=True)
        return f"http://127.0.0.1:{port}#{name}"

    with closing(ChildProcess("ollama", ["ollama", "serve"], env=environment)) as server:
        _wait_for_port(server, port, 60)
        yield create


@needs("ollama")
def test_an_ollama_model_is_mended_by_a_modelfile_that_ollama_accepts(gguf_with, inputs, ollama, project):
    (project / "Modelfile").write_text(f'FROM ./{gguf_with()}\nTEMPLATE """{{{{ .Prompt }}}}"""\n')
    # Ollama drops bytes that are no whole character, so only the tokens of ASCII may be answers.
    output = GgufFile(project / "m.gguf").tensors["output.weight"]
    np.memmap(output.path, np.float16, "r+", output.offset, output.shape)[100:] = 0
    found = slmgate.trace("m.gguf", ollama("mine", "Modelfile"), fix="fixed.Modelfile", **inputs)
    assert kinds(found) == ["lost-system-prompt", "training-prompt: system"]
    assert (found.stages[1].weights.noise, found.fixed.outcome) == (0, "sound")
    assert not (project / "fixed.gguf").exists()
    again = inspected("m.gguf", ollama("mended", "fixed.Modelfile"), **inputs)
    assert (kinds(again), again.warnings) == ([], [])
