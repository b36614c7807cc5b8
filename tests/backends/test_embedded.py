"""The real 135M model through transformers and through llama.cpp."""

import json
import os
import signal

import numpy as np
import pytest
from support.asking import answers, ask, fewshot_requests, texts

from slmgate.errors import BackendError, ConfigError
from slmgate.records import Decoding, Request

pytestmark = pytest.mark.weights

CAPITAL = "What is the capital of France?"
STORY = "Write a story about a dragon."
CONTEXT = 512


@pytest.fixture(scope="module")
def torch_model(backend, small_model):
    return backend("transformers", small_model, context=CONTEXT, concurrency=4)


@pytest.fixture(scope="module")
def llama_model(backend, gguf):
    return backend("llamacpp", gguf("F16"), context=CONTEXT, concurrency=4)


@pytest.fixture(params=["torch_model", "llama_model"])
def model(request):
    return request.getfixturevalue(request.param)


def test_an_answer_keeps_its_text_ending_counts_and_time(model):
    whole, cut = answers(model, [ask(CAPITAL, max_tokens=30), ask(STORY, max_tokens=5)])
    assert (whole.text, whole.finish_reason) == ("The capital of France is Paris.", "stop")
    assert (cut.finish_reason, cut.completion_tokens) == ("length", 5)
    assert whole.prompt_tokens == model.render(ask(CAPITAL)).token_count
    assert whole.seconds > 0


def test_float32_outputs_equal_plain_generate(torch_model, small_model):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    requests = fewshot_requests(10, max_tokens=24)
    tokenizer = AutoTokenizer.from_pretrained(small_model, padding_side="left")
    prompts = tokenizer.apply_chat_template(
        [request.messages for request in requests], add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    plain = AutoModelForCausalLM.from_pretrained(small_model, dtype="float32")
    tokens = plain.generate(**prompts, max_new_tokens=24, do_sample=False)[:, prompts["input_ids"].shape[1] :]
    assert texts(torch_model, requests) == tokenizer.batch_decode(tokens, skip_special_tokens=True)


def test_batched_llama_cpp_equals_its_own_completion(llama_model, gguf):
    from llama_cpp import Llama

    requests = fewshot_requests(6, max_tokens=16)
    plain = Llama(str(gguf("F16")), n_ctx=CONTEXT, verbose=False)
    replies = [plain.create_chat_completion(r.messages, temperature=0, max_tokens=16) for r in requests]
    assert texts(llama_model, requests) == [reply["choices"][0]["message"]["content"] for reply in replies]


def test_both_runtimes_see_the_same_tokens_and_give_the_same_probabilities(torch_model, llama_model):
    request = ask("Grüße aus Köln, 你好!")
    tokens = torch_model.render(request).tokens
    assert llama_model.render(request).tokens == tokens
    ours, theirs = (np.exp(m.log_probabilities(tokens, len(tokens) - 4)) for m in (torch_model, llama_model))
    assert ours.sum(axis=1) == pytest.approx([1] * 4, abs=1e-3)
    assert np.abs(ours - theirs).max() < 0.02


def test_a_stop_sequence_ends_the_answer_before_it(model):
    (answer,) = answers(model, [ask(CAPITAL, stop=("nce is",))])
    assert (answer.text, answer.finish_reason) == ("The capital of Fra", "stop")


def test_sampling_follows_the_seed_and_the_repeat_and_not_the_neighbours(model):
    first, other_seed, other_repeat = texts(
        model, [ask(STORY, temperature=1.0), ask(STORY, temperature=1.0, seed=1), ask(STORY, temperature=1.0, repeat=1)]
    )
    assert len({first, other_seed, other_repeat}) == 3
    assert texts(model, [ask(CAPITAL), ask(STORY, temperature=1.0)])[1] == first


def test_decoding_under_a_schema_or_a_grammar(model):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Köln"]}, "capital": {"type": "boolean"}},
        "required": ["city", "capital"],
        "additionalProperties": False,
    }
    requests = [ask(CAPITAL, schema, max_tokens=40), ask(CAPITAL, grammar='root ::= "yes" | "no"')]
    as_json, as_word = answers(model, requests)
    assert list(json.loads(as_json.text)) == ["city", "capital"]
    assert as_word.text in ("yes", "no")
    assert as_json.finish_reason == as_word.finish_reason == "stop"


def test_a_broken_grammar_is_refused(model):
    with pytest.raises(ConfigError, match="grammar cannot constrain"):
        answers(model, [ask(CAPITAL, grammar="root ::= (")])


def test_a_prompt_that_does_not_fit_is_recorded_and_never_cut(model):
    long, short = answers(model, [ask("word " * CONTEXT), ask(CAPITAL)])
    assert (long.text, long.finish_reason) == ("", "context_overflow")
    assert long.prompt_tokens > CONTEXT
    assert "Paris" in short.text


def test_tools_that_the_template_would_drop_are_refused(model):
    tool = {"type": "function", "function": {"name": "weather", "parameters": {}}}
    with pytest.raises(ConfigError, match="leaves them out"):
        answers(model, [Request(ask(CAPITAL).messages, Decoding(max_tokens=1), tools=[tool])])


def test_a_native_crash_is_an_error_and_the_next_call_starts_afresh(llama_model):
    finished = llama_model.generate([ask(CAPITAL, max_tokens=1), ask(STORY, max_tokens=400)])
    assert next(finished)[0] == 0
    os.kill(llama_model.process_id(), signal.SIGSEGV)
    with pytest.raises(BackendError, match=r"crashed \(SIGSEGV\)"):
        next(finished)
    assert "Paris" in texts(llama_model, [ask(CAPITAL)])[0]
