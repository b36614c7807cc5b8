"""What the vLLM backend pins. None of this needs vLLM."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest
from support.checkpoints import seemingly_installed, unloadable

from slmgate.backends.base import GivesLogits, Renders, Times
from slmgate.backends.vllm import Vllm, VllmSettings
from slmgate.errors import ConfigError
from slmgate.records import digest
from slmgate.settings import Place

pytestmark = pytest.mark.slow

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}


@pytest.fixture
def pin(project, monkeypatch):
    monkeypatch.syspath_prepend(seemingly_installed(project / "site", {"vllm": "0.32.0"}))
    unloadable(project / "model", dtype="bfloat16")
    return lambda **settings: Vllm(VllmSettings(source="model", **settings), Place()).identity()


def test_it_is_pinned_with_no_runtime_imported(pin, project):
    code = """import sys
sys.path.insert(0, "site")
from slmgate.backends.vllm import Place, Vllm, VllmSettings
found = Vllm(VllmSettings(source="model"), Place()).identity()
print(found.pinned, found.runtime["vllm"], found.settings["dtype"], *{"torch", "vllm", "transformers"} & {*sys.modules})
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "verified 0.32.0 bfloat16\n"
    assert str(project) not in repr(pin())


def test_every_setting_is_pinned(pin):
    changes = {
        "context": 100, "max_model_len": 200, "chat_template": "plain", "template_args": {"a": 1}, "threads": 99,
        "concurrency": 3, "batch_tokens": 64, "dtype": "float16", "quantization": "fp8", "kv_cache_dtype": "fp8",
        "tensor_parallel_size": 2, "enable_prefix_caching": False, "enforce_eager": True,
        "gpu_memory_utilization": 0.5, "trust_remote_code": True,
    }  # fmt: skip
    assert set(VllmSettings.__struct_fields__) - changes.keys() == {"source", "revision"}
    identities = [pin(), *(pin(**{name: value}) for name, value in changes.items())]
    assert len(set(map(digest, identities))) == len(identities)


def test_kernel_switches_are_pinned_and_keys_are_not(pin, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert pin().settings["environment"] == {"VLLM_BATCH_INVARIANT": "1"}


def test_quantization_is_read_from_the_checkpoint(pin, project):
    assert pin().quantization is None
    unloadable(project / "model", quantization_config=AWQ)
    assert pin().quantization == AWQ

    unloadable(project / "model")
    gptq = {"bits": 4, "group_size": 32, "desc_act": True}
    (project / "model" / "quantize_config.json").write_text(json.dumps(gptq | {"model_name_or_path": "/home/me/v7"}))
    assert pin().quantization == gptq


def test_max_model_len_is_the_context(pin):
    assert pin(max_model_len=512) == pin(context=512) != pin()
    with pytest.raises(ConfigError, match="another name for `context`"):
        pin(max_model_len=512, context=256)


def test_an_adapter_is_refused(pin, project):
    unloadable(project / "base")
    (project / "model" / "adapter_config.json").write_text('{"base_model_name_or_path": "base"}')
    with pytest.raises(ConfigError, match="is an adapter"):
        pin()


def test_it_offers_prompts_and_timings_but_no_logits():
    backend = Vllm(VllmSettings(source="model"), Place())
    assert [isinstance(backend, kind) for kind in (Renders, Times, GivesLogits)] == [True, True, False]


@pytest.mark.skipif(bool(find_spec("vllm")), reason="vLLM is installed")
def test_without_vllm_the_extra_is_named(cli, project):
    unloadable(project / "model")
    (project / "slmgate.yaml").write_text("models: {m: {source: model, backend: vllm}}")
    assert 'pip install ".[vllm]"' in cli("run", "m", "--task", "smoke", status=2).stderr
