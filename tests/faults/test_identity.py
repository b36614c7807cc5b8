"""Whatever can change an output gives a new run, and nothing else does."""

import os
import shutil
import subprocess
import sys
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import slmgate
from slmgate.records import Decoding, Identity, Request, digest
from slmgate.runs.model import generation_keys

JSON = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)
REQUESTS = st.builds(
    Request,
    messages=st.lists(
        st.fixed_dictionaries({"role": st.sampled_from("ab"), "content": st.text("ab", max_size=2)}), max_size=2
    ),
    decoding=st.builds(
        Decoding, max_tokens=st.integers(1, 2), stop=st.lists(st.sampled_from("ab"), max_size=1).map(tuple)
    ),
    grammar=st.none() | st.text("ab", max_size=1),
    repeat=st.integers(0, 1),
)


@settings(derandomize=True, max_examples=30)
@given(st.lists(REQUESTS, min_size=20, max_size=40))
def test_keys_are_equal_only_for_equal_requests(requests):
    keys = generation_keys(Identity(backend="a", pinned="verified"), requests)
    assert len(set(keys)) == len(set(map(repr, requests)))
    assert set(keys).isdisjoint(generation_keys(Identity(backend="b", pinned="verified"), requests))


@settings(derandomize=True)
@given(st.dictionaries(st.text(), JSON))
def test_a_digest_ignores_the_order_of_keys(value):
    assert digest(value) == digest(dict(reversed(value.items())))


@pytest.fixture
def generated(configure, echoes, gguf, project):
    echoes(1)
    shutil.copy(gguf("Q8_0"), project / "m.gguf")

    def run(model=None, task=None):
        task = {"data": "data.jsonl", "decoding": {"max_tokens": 2}} | (task or {})
        configure(models={"m": {"source": "m.gguf"} | (model or {})}, tasks={"t": task})
        return slmgate.run("m").runs[0].generated

    return run


@pytest.mark.weights
def test_one_changed_byte_under_the_same_name_size_and_time(generated, project):
    time.sleep(2.1)  # Only a file that has settled has its hash cached.
    assert (generated(), generated()) == (1, 0)
    path = project / "m.gguf"
    stat = path.stat()
    with path.open("r+b") as file:
        file.seek(stat.st_size // 2)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    time.sleep(2.1)
    assert generated() == 1


@pytest.mark.weights
def test_a_changed_template_grammar_limit_or_setting_reuses_nothing_and_a_new_path_everything(generated, project):
    assert generated() == 1
    for word in ("yes", "no"):
        (project / "g.gbnf").write_text(f'root ::= "{word}"')
        (project / "t.jinja").write_text("{{ messages[0].content }} " + word)
        assert generated(task={"grammar": "g.gbnf"}) == generated({"chat_template": "t.jinja"}) == 1
    assert generated(task={"decoding": {"max_tokens": 3}}) == generated({"kv_cache_type": "q8_0"}) == 1
    (project / "m.gguf").rename(project / "moved.gguf")
    assert generated({"source": "moved.gguf"}, {"scorers": ["f1"]}) == 0


@pytest.mark.weights
def test_a_stored_gate_loads_no_model_and_imports_no_runtime(cli, echoes, gguf, small_model):
    echoes(2)
    gate = ["gate", str(gguf("Q8_0")), "--baseline", small_model, "--data", "data.jsonl", "--max-tokens", "2"]
    assert cli(*gate, status=None).stderr.count("Loading") == 2
    again = subprocess.run([sys.executable, "-X", "importtime", "-m", "slmgate", *gate], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in again.stderr.splitlines()}
    assert "Loading" not in again.stderr
    assert "slmgate.gating.decide" in imported
    assert imported.isdisjoint({"torch", "transformers", "llama_cpp"})
