"""A real GGUF through llama-server, Ollama and the example runner."""

import json
import shutil
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace
from support.asking import answers, ask
from support.programs import needs

from slmgate.backends.llama_server import LlamaServer, LlamaServerSettings
from slmgate.backends.ollama import Ollama, OllamaSettings
from slmgate.errors import UsageError
from slmgate.files.digests import file_sha256
from slmgate.settings import Place

pytestmark = pytest.mark.weights

RUNNER = Path(__file__).parents[3] / "examples/runner.py"
SERVERS = [pytest.param(name, marks=needs(name)) for name in ("llama-server", "ollama")]
CAPITAL = "What is the capital of France?"
CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo"}
CONTEXT = 256
BRIEFLY = {"timed_requests": 2, "noise_examples": 2, "context_examples": 1, "sustained_seconds": 1, "context": CONTEXT}


@pytest.fixture(scope="module")
def started(gguf):
    kinds = {"llama-server": (LlamaServer, LlamaServerSettings), "ollama": (Ollama, OllamaSettings)}
    running = {}
    with ExitStack() as cleanup:

        def start(name):
            if name not in running:
                kind, settings = kinds[name]
                backend = kind(settings(source=str(gguf("Q8_0")), context=CONTEXT), Place())
                running[name] = cleanup.enter_context(closing(backend))
                backend.identity()
            return running[name]

        yield start


@pytest.fixture
def capitals(configure, jsonl, gguf):
    check = {"type": "substr"}
    rows = [{"input": f"What is the capital of {k}?", "check": check | {"value": v}} for k, v in CAPITALS.items()]
    jsonl("capitals.jsonl", rows)

    def write(**models):
        task = {"data": "capitals.jsonl", "decoding": {"max_tokens": 10}}
        models, gate = {"f16": {"source": gguf("F16")}, **models}, {"max_unproven_drop": None}  # 3 examples prove none.
        configure(models=models, tasks={"capitals": task}, device=BRIEFLY, gate=gate)

    return write


@pytest.mark.parametrize("runtime", ["llamacpp", *SERVERS, "command"])
def test_a_gguf_goes_through_the_lane(cli, capitals, gguf, project, runtime):
    path = Path(shutil.copy(gguf("Q8_0"), project))  # No other test's process has this path in its command line.
    keys = {"source": f"{sys.executable} {RUNNER} {path}"} if runtime == "command" else {"context": CONTEXT}
    capitals(ships={"backend": runtime, "source": path, **keys})
    decision = cli("device", "ships", "--reference", "f16", "--json", "--html", "r.html", "--markdown", "r.md").json
    assert decision["candidate"].items() >= {"pinned": "verified", "weights_sha256": file_sha256(path)}.items()
    assert decision["rows"][0]["candidate"] > 0.5
    assert (decision["agreement"][0]["n"], decision["noise_floor"]["n"]) == (3, 2)
    assert decision["context"]["cuts_silently"] is False
    assert CONTEXT - 30 < decision["context"]["prompt_tokens"] <= CONTEXT - 10
    assert [f["kind"] for f in decision["doctor"]["findings"]] == ["template"] * (runtime == "ollama")
    resources = decision["resources"]
    assert set(resources["unmeasured"]) <= {"peak_gpu_memory_bytes", *["bits_per_weight"] * (runtime == "command")}
    assert resources["file_bytes"] == pytest.approx(path.stat().st_size, rel=0.01)
    assert resources["peak_memory_bytes"] > resources["file_bytes"] / 2
    assert bool(decision["divergence"]) == (runtime == "llamacpp")
    left = [p for p in psutil.process_iter(["cmdline"]) if str(path) in str(p.info["cmdline"])]
    assert not left


@pytest.mark.parametrize("runtime", SERVERS)
def test_answers_schemas_stops_and_overflows(started, runtime):
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    requests = [
        ask(CAPITAL),
        ask(CAPITAL, stop=(" is",)),
        ask(CAPITAL, schema | {"additionalProperties": False}, max_tokens=30),
    ]
    whole, stopped, as_json, too_long = answers(started(runtime), [*requests, ask("word " * CONTEXT)])
    assert "Paris" in whole.text
    assert stopped.text == whole.text.partition(" is")[0]
    assert json.loads(as_json.text) == {"city": "Paris"}
    assert too_long.finish_reason == "context_overflow"


@pytest.mark.parametrize("runtime", SERVERS)
def test_what_it_would_ignore_is_refused(started, runtime):
    tool = {"type": "function", "function": {"name": "weather", "parameters": {}}}
    for request, said in (
        (ask(CAPITAL, grammar="root ::= ("), "grammar"),
        (replace(ask(CAPITAL), tools=[tool]), "tools"),
    ):
        with pytest.raises(UsageError, match=said):
            answers(started(runtime), [request])


@needs("llama-server")
def test_llama_server_obeys_a_good_grammar(started):
    assert answers(started("llama-server"), [ask(CAPITAL, grammar='root ::= "yes" | "no"')])[0].text in ("yes", "no")


@pytest.mark.parametrize("runtime", SERVERS)
def test_a_running_server_is_recognised_and_verified_from_its_url(cli, capitals, started, gguf, runtime):
    capitals()
    url = f"{started(runtime).server.endpoint}/v1"
    first, again = (cli("run", url, "--json").json["runs"][0] for _ in range(2))
    pinned = {"backend": runtime, "pinned": "verified", "weights_sha256": file_sha256(gguf("Q8_0"))}
    assert first["manifest"]["model"].items() >= pinned.items()
    assert (again["id"], again["reused"]) == (first["id"], 3)
    assert "does not serve 'other'" in cli("run", f"{url}#other", status=2).stderr


@needs("llama-server")
def test_a_file_replaced_under_a_running_server_is_no_longer_verified(cli, capitals, gguf, project):
    capitals()
    shutil.copy(gguf("Q8_0"), project / "m.gguf")
    with closing(LlamaServer(LlamaServerSettings(source="m.gguf", context=CONTEXT), Place())) as backend:
        url = f"{backend.server.endpoint}/v1"
        Path(shutil.copy(gguf("F16"), project / "new.gguf")).replace(project / "m.gguf")
        assert "changed after the server started" in cli("run", url, status=2).stderr


@needs("llama-server")
def test_flags_are_pinned_and_a_bad_one_is_told(cli, capitals, gguf):
    def run(flags, status=0):
        capitals(m={"backend": "llama-server", "source": gguf("Q8_0"), "context": CONTEXT, "flags": flags})
        return cli("run", "m", "--limit", 1, "--json", status=status)

    assert [run(flags).json["runs"][0]["generated"] for flags in ("-ctk q8_0", "-ctk q8_0", "")] == [1, 0, 1]
    assert "invalid argument: --nonsense" in run("--nonsense", status=2).stderr
    assert "leave out --host" in run("--host 127.0.0.1", status=2).stderr


@needs("ollama")
def test_doctor_reports_ollamas_template_swap(cli, configure, gguf):
    configure(models={"ollama": {"backend": "ollama", "source": gguf("Q8_0"), "context": CONTEXT}})
    (finding,) = cli("doctor", gguf("Q8_0"), "ollama", "--json", status=1).json["findings"]
    assert finding["kind"] == "template"
    assert "system\nYou are a helpful AI assistant" in finding["baseline"]
    assert "system" not in finding["candidate"]


@pytest.mark.parametrize("runtime", SERVERS)
def test_a_server_gives_a_log_probability_for_each_token_of_the_answer(started, runtime):
    (answer,) = answers(started(runtime), [replace(ask(CAPITAL, max_tokens=5), logprobs=True)])
    assert len(answer.logprobs) == answer.completion_tokens == 5
    assert all(-2 < value < 0 for value in answer.logprobs)


@pytest.mark.parametrize("runtime", SERVERS)
def test_a_server_has_the_repetition_penalty_that_its_identity_states_unless_the_task_sets_one(started, runtime):
    own = started(runtime).identity().settings.get("repetition_penalty", 1)
    asked = [ask(CAPITAL, max_tokens=8, repetition_penalty=p) for p in (None, own, 1, 5)]
    unset, stated, off, strong = (answers(started(runtime), [request])[0].text for request in asked)
    assert unset == stated
    assert off != strong
