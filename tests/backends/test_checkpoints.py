"""Adapters, broken checkpoints and builds, through the command line."""

import json
import shutil
import subprocess
import sys

import pytest
from support.checkpoints import variant
from support.programs import needs

from slmgate.backends.llamacpp import read_gguf
from slmgate.config.loading import load_config
from slmgate.files.digests import file_sha256
from slmgate.runs.sources import find_model

pytestmark = pytest.mark.weights


@pytest.fixture
def output_of(cli, jsonl):
    jsonl("one.jsonl", [{"id": "a", "input": "Write a story about a dragon.", "expected": "-"}])

    def run(model):
        (run,) = cli("run", model, "--data", "one.jsonl", "--max-tokens", 6, "--json").json["runs"]
        return json.loads(cli("export", run["id"]).stdout)["output"], run["manifest"]["model"]

    return run


@pytest.fixture(scope="module")
def adapter(small_model, tmp_path_factory):
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    folder = tmp_path_factory.mktemp("adapter")
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(small_model), config).save_pretrained(folder)
    return folder


def test_an_adapter_changes_the_output_and_its_gguf_gives_the_same(cli, output_of, adapter, small_model):
    base, base_identity = output_of(small_model)
    tuned, identity = output_of(adapter)
    assert tuned != base
    assert identity["weights_sha256"] == base_identity["weights_sha256"]

    built = cli("build", adapter, "-q", "f16", "-o", "tuned.gguf", "--json").json
    assert built["recipe"]["adapter_sha256"] == identity["adapter_sha256"]
    assert built["recipe"]["source_sha256"] == identity["weights_sha256"]
    assert output_of("tuned.gguf")[0] == tuned


def test_an_adapter_that_does_not_fit_is_refused(cli, jsonl, adapter, project):
    other = variant(adapter, project / "other", "adapter_config.json", {"target_modules": ["k_proj"]})
    data = jsonl("one.jsonl", [{"input": "a", "expected": "b"}])
    assert "does not fit" in cli("run", other, "--data", data, status=2).stderr


def test_missing_tensors_are_never_filled_at_random(cli, jsonl, small_model, project):
    deeper = variant(small_model, project / "deeper", changes={"num_hidden_layers": 31})
    data = jsonl("one.jsonl", [{"input": "a", "expected": "b"}])
    assert "tensors are missing" in cli("run", deeper, "--data", data, status=2).stderr


def test_a_checkpoints_own_code_does_not_run_unless_asked(cli, jsonl, small_model, project):
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    folder = variant(small_model, project / "custom", changes={"model_type": "own", "auto_map": classes})
    (folder / "own.py").write_text(f"open({str(project / 'ran')!r}, 'w')")
    data = jsonl("one.jsonl", [{"input": "a", "expected": "b"}])
    assert "trust_remote_code" in cli("run", folder, "--data", data, status=2, input="y\n").stderr
    assert not (project / "ran").exists()


@pytest.mark.parametrize("kept", [0, 3, 2000, 3_000_000, -1000])
def test_a_cut_off_gguf_is_refused_by_name(cli, jsonl, gguf, project, kept):
    (project / "cut.gguf").write_bytes(gguf("Q8_0").read_bytes()[:kept])
    data = jsonl("one.jsonl", [{"input": "a", "expected": "b"}])
    assert "cut.gguf: not a complete GGUF" in cli("run", "cut.gguf", "--data", data, status=2).stderr


def test_a_build_records_what_it_holds_and_is_not_repeated(cli, gguf, project):
    arguments = ("build", gguf("F16"), "-q", "Q4_0", "--embedding-type", "F16", "-o", "small.gguf", "--json")
    built = cli(*arguments).json
    assert built["tensor_types"] == {"F16": 1, "F32": 61, "Q4_0": 210}
    assert built["sha256"] == file_sha256(project / "small.gguf")
    assert built["recipe"]["source_sha256"] == file_sha256(gguf("F16"))
    assert read_gguf(project / "small.gguf").built_with.startswith("llama-cpp-python ")
    again = cli(*arguments)
    assert (again.json, again.stderr) == (built, "")


def test_what_cannot_be_built_is_refused(cli, gguf, project):
    assert "Did you mean 'Q4_K_M'" in cli("build", gguf("F16"), "-q", "Q4_KM", status=2).stderr
    assert "already quantized" in cli("build", gguf("Q8_0"), status=2).stderr
    assert "not a llama.cpp checkout" in cli("build", gguf("F16"), "--llama-cpp", project, status=2).stderr
    assert not list(project.glob("*.gguf"))


@needs("llama-imatrix")
def test_an_importance_matrix_gives_the_same_tensors_as_the_users_own_quantizer(cli, gguf, project):
    from gguf import GGUFReader

    (project / "text.txt").write_text("Order A-1234 arrived broken, and I would like my 12.50 EUR back. " * 5)
    measure = ["llama-imatrix", "-m", gguf("F16"), "-f", "text.txt", "-c", "32", "--chunks", "1", "-o", "im.gguf"]
    subprocess.run([*measure, "--offline", "--no-ppl"], check=True, capture_output=True)
    (project / "own").mkdir()
    (project / "own/convert_hf_to_gguf.py").touch()
    (project / "own/llama-quantize").symlink_to(shutil.which("llama-quantize"))

    def weights(name, *flags):
        built = cli("build", gguf("F16"), "-q", "Q4_0", "-o", name, *flags, "--json").json
        (tensor,) = [t for t in GGUFReader(name).tensors if t.name == "blk.9.attn_q.weight"]
        return built["recipe"], tensor.data

    _, plain = weights("plain.gguf")
    recipe, ours = weights("ours.gguf", "--imatrix", "im.gguf")
    their_recipe, theirs = weights("theirs.gguf", "--imatrix", "im.gguf", "--llama-cpp", "own")
    assert recipe["imatrix_sha256"] == file_sha256(project / "im.gguf")
    assert their_recipe["tools"]["quantizer"].startswith("llama-quantize sha256:")
    assert (ours == theirs).mean() > 0.99 > 0.9 > (ours == plain).mean()


@pytest.mark.parametrize(
    ("programs", "backend"), [((), "llamacpp"), (("ollama",), "ollama"), (("ollama", "llama-server"), "llama-server")]
)
def test_a_gguf_runs_on_a_server_from_the_path_without_llama_cpp_python(project, monkeypatch, programs, backend):
    for name in ("m.gguf", *programs):
        (project / name).touch(0o755)
    monkeypatch.setenv("PATH", str(project))
    assert find_model(load_config(None), "m.gguf")[1].backend == "llamacpp"
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    assert find_model(load_config(None), "m.gguf")[1].backend == backend
