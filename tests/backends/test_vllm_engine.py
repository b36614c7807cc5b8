"""The real vLLM on real weights. It is no test dependency: docs/architecture.md tells how to run these."""

import json
from contextlib import closing
from importlib.util import find_spec

import psutil
import pytest
from msgspec.structs import replace
from support.asking import answers, ask
from support.checkpoints import variant

from slmgate.backends.transformers import Transformers, TransformersSettings
from slmgate.backends.vllm import Vllm, VllmSettings
from slmgate.errors import ConfigError
from slmgate.settings import Place

pytestmark = [pytest.mark.weights, pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")]

CONTEXT = 128
QUESTIONS = ["What is the capital of France?", "Count from 1 to 9.", "Say hello.", "Name a colour."]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}, "big": {"type": "boolean"}},
    "required": ["city", "big"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def vllm(small_model, tmp_path_factory):
    """Its generation config would spoil every answer, if it were heeded."""
    spoiling = {"do_sample": True, "temperature": 9.0, "max_new_tokens": 2}
    folder = variant(small_model, tmp_path_factory.mktemp("vllm"), "generation_config.json", spoiling)
    settings = VllmSettings(
        source=str(folder), dtype="float32", max_model_len=CONTEXT, concurrency=4, batch_tokens=128, enforce_eager=True
    )
    with closing(Vllm(settings, Place())) as backend:
        yield backend


def test_it_answers_as_transformers_does(vllm, small_model):
    requests = [
        *map(ask, QUESTIONS),
        ask(QUESTIONS[0], stop=(" is",)),
        ask("Describe Paris as JSON.", SCHEMA, max_tokens=30),
        ask("Is Paris in France?", grammar='root ::= "yes" | "no"'),
    ]
    with closing(Transformers(TransformersSettings(source=small_model, dtype="float32"), Place())) as reference:
        expected = answers(reference, requests)
        assert vllm.render(requests[0]) == reference.render(requests[0])
    found = answers(vllm, requests)
    assert [(g.text, g.finish_reason, g.prompt_tokens) for g in found] == [
        (g.text, g.finish_reason, g.prompt_tokens) for g in expected
    ]
    assert json.loads(found[5].text).keys() == {"city", "big"}
    assert found[6].text in ("yes", "no")


def test_a_short_answer_comes_before_a_long_one(vllm):
    requests = [ask("Tell a long story."), ask("Tell a long story.", max_tokens=1)]
    assert [index for index, _ in vllm.generate(requests)] == [1, 0]


def test_an_overflow_is_recorded_and_spares_the_rest(vllm):
    fixed = vllm.render(ask("a")).token_count - 1
    too_long, last_to_fit, short = answers(
        vllm, [ask("a" + " a" * (CONTEXT - fixed - 1)), ask("a" + " a" * (CONTEXT - fixed - 2)), ask("Hi")]
    )
    assert (too_long.finish_reason, too_long.prompt_tokens) == ("context_overflow", CONTEXT)
    assert (last_to_fit.prompt_tokens, last_to_fit.completion_tokens) == (CONTEXT - 1, 1)
    assert short.text


def test_sampling_follows_the_seed(vllm):
    request = ask("Tell a story.", temperature=1.5, top_k=50, top_p=0.95, min_p=0.01)
    first, again, other = answers(vllm, [request, request, replace(request, repeat=1)])
    assert first.text == again.text != other.text


def test_a_broken_grammar_is_an_error_that_leaves_nothing_queued(vllm):
    with pytest.raises(ConfigError, match="vLLM refuses"):
        answers(vllm, [ask("Tell a story."), ask("Hi", grammar="root ::= (")])
    assert "Paris" in answers(vllm, [ask(QUESTIONS[0])])[0].text


def test_it_times_a_request(vllm):
    timing = vllm.time(ask("Tell a long story.", max_tokens=4), cold=True)
    assert 0 < timing.first_token_seconds < timing.last_token_seconds
    assert (timing.completion_tokens, timing.cached_tokens) == (4, 0)


def test_its_sockets_are_on_loopback(vllm):
    worker = psutil.Process(vllm.process_id())
    sockets = [found for process in (worker, *worker.children(recursive=True)) for found in process.net_connections()]
    assert {address.ip for found in sockets for address in (found.laddr, found.raddr) if address} <= {"127.0.0.1"}
