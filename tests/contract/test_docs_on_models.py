"""The manual's commands and programs that need a model or another program run as they are written."""

import csv
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import urllib.request
from contextlib import ExitStack, closing
from http.cookiejar import CookieJar
from pathlib import Path

import pytest
import yaml
from support import exports, targets
from support.cluster import DaskCluster
from support.manual import blocks, shell_blocks
from support.tiny_models import tiny_tokenizer
from support.training import make_trainer

import slmgate

pytestmark = pytest.mark.weights

ROWS = [{"id": f"e{n}", "input": f"Where is order {n}?", "expected": str(n), "category": "orders"} for n in range(8)]
SHORT = {"decoding": {"max_tokens": 4}}
JUDGE = {"type": "judge", "name": "grader", "model": "prod", "mode": "pairwise", "constrain": True}
CONFIG = {
    "models": {
        "prod": {"source": "checkpoints/v6"},
        "candidate": {"source": "checkpoints/v7"},
        "phone": {"source": "v7.gguf", "backend": "llama-server"},
        "server": {"source": "merged.Q8_0.gguf", "backend": "llama-server"},
    },
    "tasks": {"tickets": {"data": "train.jsonl", **SHORT}},
    "suites": {"fast": {"tasks": ["tickets"]}, "full": {"tasks": ["tickets"], "split": "all"}},
    "gate": {"baseline": "prod"},
}
ARC = {"question": "What barks?", "choices": {"text": ["a dog", "a cat"], "label": ["A", "B"]}, "answerKey": "A"}
HELLASWAG = {"activity_label": "Pets", "ctx_a": "A dog runs.", "ctx_b": "it", "endings": list("abcd"), "label": "0"}


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_public_data(folder):
    """Small files where the libraries look first, so that nothing is fetched."""
    import pyarrow.parquet

    for name, config, row in (("allenai/ai2_arc", "ARC-Easy", ARC), ("Rowan/hellaswag", "default", HELLASWAG)):
        write_lines(folder / name / "rows.jsonl", [row] * 4)
        files = [{"split": split, "path": "rows.jsonl"} for split in ("train", "validation", "test")]
        card = yaml.safe_dump({"configs": [{"config_name": config, "data_files": files}]})
        (folder / name / "README.md").write_text(f"---\n{card}---\n")
    cached, commit = folder / "hub/datasets--openai--gsm8k", "0" * 40
    for part in ("refs", f"snapshots/{commit}/main"):
        (cached / part).mkdir(parents=True)
    (cached / "refs/main").write_text(commit)
    sums = pyarrow.Table.from_pylist([{"question": f"{n} + 1?", "answer": f"#### {n + 1}"} for n in range(500)])
    pyarrow.parquet.write_table(sums, cached / f"snapshots/{commit}/main/test-0.parquet")


@pytest.fixture(scope="module")
def readers_project(tmp_path_factory, small_model):
    """The files that the manual names. The weights are tiny and random, with a tokenizer that llama.cpp knows."""
    from transformers import AutoTokenizer

    folder, tokenizer = tmp_path_factory.mktemp("reader"), AutoTokenizer.from_pretrained(small_model)
    sizes = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "max_position_embeddings": 600}
    model = exports.base_model(**sizes, tie_word_embeddings=True)
    tuned = exports.with_lora(model, exports.save(model, folder / "checkpoints/v6", tokenizer))
    tuned.save_pretrained(folder / "my-lora")
    shutil.copytree(exports.save(tuned.merge_and_unload(), folder / "checkpoints/v7", tokenizer), folder / "merged")
    write_lines(folder / "train.jsonl", ROWS)
    write_public_data(folder)
    (config := folder / "slmgate.yaml").write_text(yaml.safe_dump(CONFIG))
    full = slmgate.build("candidate", quantization="F16", output=folder / "merged.F16.gguf", config=config)
    for name in ("merged.Q8_0.gguf", "model.gguf"):
        slmgate.build(full.path, quantization="Q8_0", output=folder / name, config=config)
    slmgate.build("candidate", quantization="Q8_0", output=folder / "v7.gguf", config=config)
    return folder


def label_the_sheet():
    if not Path("sheet.csv").exists():
        slmgate.judge_sheet("prod", "candidate", task="replies", output="sheet.csv")
    with Path("sheet.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [row | {"human": "AB"[place % 2]} for place, row in enumerate(csv.DictReader(file))]
    with Path("sheet.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])


def open_the_viewer(line, env):
    with subprocess.Popen(
        shlex.split(line), stdout=subprocess.PIPE, text=True, env=env | {"BROWSER": "true"}
    ) as viewer:
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor(CookieJar())
        try:
            assert urllib.request.build_opener(*handlers).open(viewer.stdout.readline().strip()).status == 200
        finally:
            viewer.send_signal(signal.SIGINT)
    assert viewer.returncode == 0


def our_addresses(block, folder, monkeypatch, stack):
    """Starts what the block's addresses stand for, on this machine."""
    if "adb://" in block:
        targets.phone(folder, monkeypatch)
    if "ssh://" in block:
        return {"ssh://pi@raspberrypi.local": stack.enter_context(targets.board(folder, monkeypatch)).address}
    if "--cluster" in block:
        cluster = stack.enter_context(closing(DaskCluster(folder)))
        cluster.worker("--nthreads", "1", "--resources", "GPU=1")
        return {"tcp://10.0.0.1:8786": cluster.address}
    return {}


@pytest.mark.parametrize("block", **shell_blocks(on_models=True))
def test_the_commands_run(block, readers_project, project, tmp_path_factory, monkeypatch):
    """Any verdict will do, but no error."""
    if any(word in block for word in ("--target", "phone", " server ")):
        targets.require("llama-server")
    shutil.copytree(readers_project, project, dirs_exist_ok=True)
    if "judge" in block:
        replies = {"data": "train.jsonl", "scorers": [JUDGE | {"decoding": {"max_tokens": 24}}], **SHORT}
        (project / "slmgate.yaml").write_text(
            yaml.safe_dump(CONFIG | {"tasks": CONFIG["tasks"] | {"replies": replies}})
        )
    if "demo" in block:
        slmgate.init("slmgate-demo")
        demo = yaml.safe_load((file := project / "slmgate-demo/slmgate.yaml").read_text())
        demo["models"] = {"prod": {"source": "../checkpoints/v6"}, "small": {"source": "../checkpoints/v7"}}
        demo["suites"]["full"]["limit"] = 4
        file.write_text(yaml.safe_dump(demo))
    with ExitStack() as stack:
        names = our_addresses(block, tmp_path_factory.mktemp("elsewhere"), monkeypatch, stack)
        env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        env |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": f"{project}/hub", "HF_DATASETS_CACHE": f"{project}/cache"}
        for line in (line for line in block.splitlines() if line.startswith("slmgate ")):
            if " RUN " in line:
                names["RUN"] = slmgate.list_runs().runs[0].id
            if "calibrate" in line:
                label_the_sheet()
            for theirs, ours in names.items():
                line = line.replace(theirs, ours)
            if line.startswith("slmgate view"):
                open_the_viewer(line, env)
                continue
            done = subprocess.run(["bash", "-c", line], capture_output=True, text=True, env=env)
            assert done.returncode in (0, 1, 3), line + done.stderr
            assert "error:" not in done.stderr.lower() and "Traceback" not in done.stderr, line + done.stderr


def test_the_demo_of_an_export_breaks_one_and_mends_it(cli, project):
    said = cli("demo", "--export").stdout
    assert "HARM" in said and "(template)" in said and "SOUND" in said
    assert next(project.glob("*/export/models/fixed.gguf"))


def test_the_programs_on_a_loaded_model_run(project, jsonl, configure, capsys):
    jsonl("train.jsonl", ROWS)
    configure(tasks=CONFIG["tasks"])
    loaded, _, callback = blocks("docs/python.md", "py")
    trainer = make_trainer(max_steps=2)
    exec(loaded, {"slmgate": slmgate, "model": trainer.model, "tokenizer": tiny_tokenizer()})
    assert len(slmgate.list_runs().runs) == 2
    exec(callback, variables := {"slmgate": slmgate, "trainer": trainer, "examples": ROWS})
    assert [one.step for one in variables["gate"].history] == [2]
