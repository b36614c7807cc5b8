"""The real `vllm serve` on real weights. It is no test dependency: docs/architecture.md tells how to run these."""

import json
import os
import socket
import sys
from contextlib import closing, suppress
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.asking import answers, ask
from support.checkpoints import seemingly_installed, variant
from support.cluster import until

from slmgate.backends.child import ChildProcess
from slmgate.backends.openai import OpenAI
from slmgate.backends.served.settings import ServedSettings
from slmgate.files.digests import weights_sha256
from slmgate.settings import Place

pytestmark = [pytest.mark.weights, pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")]

CONTEXT = 128
CAPITAL = "What is the capital of France?"
LOCAL = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


@pytest.fixture(scope="module")
def folder(small_model, tmp_path_factory):
    return variant(small_model, tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def served(folder, tmp_path_factory):
    variables = os.environ | LOCAL
    with suppress(PackageNotFoundError):
        # This build's command line looks for its version under the official package's name.
        alias = {"vllm": f"{version('vllm-cpu')}+cpu"}
        variables["PYTHONPATH"] = seemingly_installed(tmp_path_factory.mktemp("site"), alias)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --max-model-len {CONTEXT} --dtype float32 --enforce-eager --max-num-seqs 4"
    command = [Path(sys.executable).with_name("vllm"), "serve", folder, *flags.split()]
    backend = OpenAI(ServedSettings(source=f"http://127.0.0.1:{port}/v1"), Place())
    with closing(ChildProcess("vllm", command, env=variables)) as child, closing(backend):

        def answering():
            assert child.process.poll() is None, child.log_tail()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        until(answering, seconds=900)
        yield backend


def test_it_is_verified_from_the_folder_that_it_names(served, folder):
    identity = served.identity()
    assert (identity.pinned, identity.weights_sha256) == ("verified", weights_sha256(folder))
    assert (identity.settings["context"], identity.runtime["vllm"][0].isdigit()) == (CONTEXT, True)
    assert str(folder) not in repr(identity)


def test_answers_constraints_and_overflows(served):
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    requests = [ask(CAPITAL), ask(CAPITAL, schema | {"additionalProperties": False}, max_tokens=30)]
    requests += [ask(CAPITAL, grammar='root ::= "yes" | "no"'), ask("word " * CONTEXT)]
    whole, as_json, as_word, too_long = answers(served, requests)
    assert whole.text == "The capital of France is Paris."
    assert json.loads(as_json.text) == {"city": "Paris"}
    assert as_word.text in ("yes", "no")
    assert too_long.finish_reason == "context_overflow"
    assert CAPITAL in served.render(requests[0]).text
