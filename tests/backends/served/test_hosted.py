"""Mocks that refuse requests in the words of the hosted APIs, llama-server and Ollama."""

import asyncio
import itertools
import re
import shutil
import ssl
import subprocess
from contextlib import closing

import pytest
from msgspec.structs import replace
from support.asking import answers, ask
from support.server import Raw, Server, prompt_of

from slmgate.backends.openai import OpenAI
from slmgate.backends.served.server import is_same_model
from slmgate.backends.served.settings import ServedSettings
from slmgate.errors import BackendError, DataError, UsageError
from slmgate.records import Request
from slmgate.settings import Place

TOOL = {"type": "function", "function": {"name": "math.sqrt", "parameters": {"type": "object"}}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
OLLAMA = {
    "/api/version": {"version": "0.34.1"},
    "/api/tags": {"models": [{"name": "m:latest", "digest": "d"}]},
    "/api/show": {"capabilities": ["tools", "vision"]},
}


def asked(server, *requests, **keys):
    with closing(OpenAI(ServedSettings(source=server.url, **{"name": "m", **keys}), Place())) as backend:
        return answers(backend, requests)


def error(message, status=400, **more):
    return Raw({"error": {"message": message, **more}}, status)


def completion(content="ok", finish_reason="stop", model="m", provider=None, **more):
    choice = {"message": {"role": "assistant", "content": content}, "finish_reason": finish_reason, **more}
    return Raw({"model": model, "provider": provider, "choices": [choice]})


def gpt_5(body):
    for key in body.keys() & {"top_k", "min_p", "repetition_penalty", "repeat_penalty"}:
        return error(f"Unknown parameter: '{key}'.")
    if "max_tokens" in body:
        return error("Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
    if body.get("temperature", 1) != 1:
        return error("Unsupported value: 'temperature' does not support 0 with this model. Only the default (1) is.")
    for key in body.keys() & {"top_p", "frequency_penalty", "presence_penalty", "stop"}:
        return error(f"Unsupported parameter: '{key}' is not supported with this model.")
    return "ok. More"


def gemini(body):
    unknown = sorted(body.keys() - {"model", "messages", "max_tokens", "temperature", "top_p", "stream", "stop"})
    lines = [f'Invalid JSON payload received. Unknown name "{key}": Cannot find field.' for key in unknown]
    return Raw([{"error": {"code": 400, "message": "\n".join(lines)}}], 400) if unknown else "ok"


def claude(body):
    both = {"temperature", "top_p"} <= body.keys()
    return error("`temperature` and `top_p` cannot both be specified for this model.") if both else "ok"


def echoes_the_request(body):
    return Raw({"detail": [{"msg": "Extra inputs are not permitted", "input": body}]}, 422) if "min_p" in body else "ok"


@pytest.mark.parametrize(
    ("api", "dropped", "kept"),
    [
        (gpt_5, ("temperature",), {"max_completion_tokens": 12}),
        (gemini, ("seed",), {"temperature": 0, "max_tokens": 12}),
        (claude, (), {"temperature": 0}),
        (echoes_the_request, (), {"temperature": 0}),
    ],
)
def test_a_hosted_model_answers_and_what_could_change_its_answer_is_recorded(api, dropped, kept):
    with Server(api) as server:
        replies = asked(server, *[ask(f"q{n}", stop=(".",)) for n in range(20)])
    assert {(reply.text, reply.dropped) for reply in replies} == {("ok", dropped)}
    assert server.requests[-1].items() >= kept.items()


@pytest.mark.parametrize(("api", "decoding"), [(gpt_5, {"top_k": 5}), (claude, {"temperature": 0.7, "top_p": 0.9})])
def test_a_setting_that_the_task_switched_on_is_never_dropped(api, decoding):
    with Server(api) as server:
        assert asked(server, ask("q"), ask("q", **decoding), concurrency=1)[1].failed


def test_extra_body_wins_and_null_deletes():
    extra = {"temperature": 1, "seed": None, "model": "other", "chat_template_kwargs": {"b": 2}}
    with Server() as server:
        (reply,) = asked(server, ask("q"), extra_body=extra, template_args={"a": 1})
    (body,) = server.requests
    assert (body["temperature"], body["chat_template_kwargs"], "seed" in body) == (1, {"a": 1, "b": 2}, False)
    assert (reply.dropped, body["model"]) == (("seed",), "m")


def test_a_schema_is_strict_unless_the_server_refuses_that():
    def api(body):
        written = body["response_format"]["json_schema"]
        is_open = written.get("strict") and "additionalProperties" not in written["schema"]
        return (
            error("Invalid schema for response_format 'answer': 'additionalProperties' is required")
            if is_open
            else "{}"
        )

    with Server(api) as server:
        closed, opened = asked(server, ask("q", {"additionalProperties": False}), ask("q", {}), concurrency=1)
    assert server.requests[0]["response_format"]["json_schema"]["strict"] is True
    assert (closed.dropped, opened.dropped, opened.text) == ((), ("strict",), "{}")


def test_calls_get_ids_and_forbidden_tool_names_are_mapped_both_ways():
    def api(body):
        if "tools" not in body:
            return {"content": "An image." if "image_url" in str(body) else "No image."}
        names = [tool["function"]["name"] for tool in body["tools"]]
        if not all(re.fullmatch(r"[\w-]{1,64}", name) for name in names):
            return error("Invalid 'tools[0].function.name': string does not match pattern.")
        return {"content": None, "tool_calls": [{"function": {"name": name, "arguments": "{}"}} for name in names]}

    earlier = {"role": "assistant", "tool_calls": [{"name": "math.sqrt", "arguments": {"x": 4}}]}
    messages = [{"role": "user", "content": [IMAGE]}, earlier, {"role": "tool", "content": 2}]
    with Server(api) as server:
        (reply,) = asked(server, Request(messages, tools=[TOOL, {"name": "math_sqrt"}]))
    assert [call["name"] for call in reply.tool_calls] == ["math.sqrt", "math_sqrt"]
    body = server.requests[-1]
    question, turn, result = body["messages"]
    (call,) = turn["tool_calls"]
    assert call["function"] == {"name": body["tools"][0]["function"]["name"], "arguments": '{"x": 4}'}
    assert (result["tool_call_id"], result["content"], question["content"]) == (call["id"], "2", [IMAGE])


@pytest.mark.parametrize(
    ("reply", "ending"),
    [
        (completion(None, "length"), "length"),
        (completion(None, "content_filter"), "content_filter"),
        (error("The response was filtered", code="content_filter"), "content_filter"),
        (error("Could not finish the message because max_tokens or model output limit was reached."), "length"),
        (error('Failed to parse input at pos 18: <tool_call>{"name": ', 500), "malformed_output"),
        (
            error("The model produced output that does not match the expected peg-native format", 500),
            "malformed_output",
        ),
        (Raw({"error": "error parsing tool call: raw='{', err=unexpected end of JSON input"}, 500), "malformed_output"),
        (Raw({"error": "XML syntax error on line 3: unexpected EOF"}, 500), "malformed_output"),
    ],
)
def test_a_reply_that_describes_the_models_output_is_an_answer_and_is_not_retried(reply, ending):
    with Server(lambda _: reply) as server:
        (answer,) = asked(server, replace(ask("q"), tools=[TOOL]))
    assert (answer.text, answer.finish_reason, len(server.requests)) == ("", ending, 1)


@pytest.mark.parametrize(
    ("reported", "ending"),
    [
        ("insufficient_system_resource", "error"),
        ("abort", "error"),
        ("model_length", "length"),
        ("MAX_TOKENS", "length"),
        ("SAFETY", "content_filter"),
        ("eos", "stop"),
        (None, "stop"),
    ],
)
def test_only_a_known_finish_reason_counts_as_an_answer(reported, ending):
    with Server(lambda _: completion("Half an ans", reported)) as server:
        assert asked(server, ask("q"), retries=0)[0].finish_reason == ending


@pytest.mark.parametrize(
    "wording",
    [
        "However, you requested {total} tokens ({prompt} in the messages, {asked} in the completion).",
        "However, you requested {asked} output tokens and your prompt contains at least {least} input tokens.",
    ],
)
def test_a_prompt_that_fits_without_all_of_max_tokens_gets_the_room_that_is_left(wording):
    def vllm(body):
        prompt, asked = len(prompt_of(body).split()), body["max_tokens"]
        if prompt + asked <= 100:
            return f"{asked} tokens"
        counts = {"prompt": prompt, "asked": asked, "total": prompt + asked, "least": 101 - asked}
        return error("This model's maximum context length is 100 tokens. " + wording.format(**counts))

    with Server(vllm) as server:
        replies = asked(server, *(ask("word " * words, max_tokens=50) for words in (50, 80, 99, 100)))
    assert [reply.text for reply in replies] == ["50 tokens", "20 tokens", "1 tokens", ""]
    assert replies[-1].finish_reason == "context_overflow"


@pytest.mark.parametrize(
    ("reply", "dropped"),
    [
        (completion('{"n": 1}'), ()),
        (completion('<think>Count.</think>{"n": 1}'), ()),
        (completion('{"n": ', "length"), ()),
        (completion('{"n": "one"}'), ("strict",)),
        (completion("There is one."), ("strict",)),
    ],
)
def test_an_answer_that_breaks_its_schema_shows_that_the_server_ignored_it(reply, dropped):
    with Server(lambda _: reply) as server:
        assert asked(server, ask("q", {"properties": {"n": {"type": "integer"}}}))[0].dropped == dropped


def test_openrouter_must_honour_every_setting_and_keep_to_one_provider():
    supported = ["max_tokens", "temperature", "top_p", "top_k"]
    providers = itertools.cycle(["Fireworks", "Together"])

    def api(body):
        routing = body.get("provider", {})
        unsupported = body.keys() - {"model", "messages", "stream", "provider", *supported}
        if unsupported and routing.get("require_parameters"):
            return error("No endpoints found that can handle the requested parameters.", 404)
        is_fixed = routing.get("order") and routing.get("allow_fallbacks") is False
        return completion(provider=routing["order"][0] if is_fixed else next(providers))

    with Server(
        api, routes={"/v1/models": {"data": [{"id": "m", "canonical_slug": "m", "supported_parameters": supported}]}}
    ) as server:
        *replies, refused = asked(server, *[ask(f"q{n}") for n in range(9)], ask("q", temperature=1, min_p=0.1))
    assert {(reply.model, reply.dropped) for reply in replies} == {("m via Fireworks", ("seed",))}
    assert refused.failed


def test_the_servers_own_repetition_penalty_applies_unless_the_task_sets_one():
    with Server() as server:
        asked(server, ask("q"), ask("q", repetition_penalty=1.2), concurrency=1)
    assert [body.get("repetition_penalty") for body in server.requests] == [None, 1.2]
    with Server(gpt_5) as server:
        off, on = asked(server, ask("q", repetition_penalty=1), ask("q", repetition_penalty=1.2), concurrency=1)
    assert (off.failed, on.failed) == (False, True)


def test_a_malformed_call_in_the_example_is_not_blamed_on_the_model():
    messages = [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}]
    with Server(lambda _: error("Failed to parse tool call arguments as JSON", 500)) as server:
        assert asked(server, Request(messages, tools=[TOOL]), retries=0)[0].failed


@pytest.mark.parametrize(("code", "waits_a_minute"), [("rate_limit_exceeded", True), ("insufficient_quota", False)])
def test_a_rate_limit_is_waited_out_for_a_minute(monkeypatch, code, waits_a_minute):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    with Server(lambda _: "ok" if sum(pauses) > 60 else error("Slow down", 429, code=code)) as server:
        assert asked(server, ask("q"))[0].failed != waits_a_minute


@pytest.mark.parametrize(
    ("wanted", "answered", "same"),
    [
        ("gpt-4o", "gpt-4o-2024-08-06", True),
        ("gpt-4", "gpt-4-0613", True),
        ("claude-3-5-haiku-latest", "claude-3-5-haiku-20241022", True),
        ("openai/GPT-5", "gpt-5-2025-08-07", True),
        ("support-v7", "/models/support-v7.gguf", True),
        ("support-v7", "support-v6", False),
        ("support-v7", "support-v70", False),
        ("support-v7", "support-v7-q2", False),
        ("gpt-4o", "gpt-4o-mini-2024-07-18", False),
        ("gpt-4o-2024-08-06", "gpt-4o-2024-05-13", False),
        ("v7/model", "runs/v6/model", False),
    ],
)
def test_which_names_are_one_model(wanted, answered, same):
    assert is_same_model(wanted, answered) == same


def test_another_models_answer_is_refused_unless_its_name_is_declared():
    with Server(lambda _: completion(model="support-v6")) as server:
        with pytest.raises(BackendError, match="asked for 'support-v7' and answered as 'support-v6'"):
            asked(server, ask("q"), name="support-v7")
        assert asked(server, ask("q"), name="deployment", answers_as="support-v6")[0].model == "support-v6"


def test_a_model_that_changes_in_a_run_stops_it():
    server = Server(lambda _: completion(model=f"m-2025010{len(server.requests)}"))
    with server, pytest.raises(BackendError, match="as 'm-20250101' and then as 'm-20250102'"):
        asked(server, ask("a"), ask("b"), concurrency=1)


def test_log_probabilities_are_kept_where_the_server_gives_them():
    given = completion(logprobs={"content": [{"token": "o", "logprob": -0.5}, {"token": "k", "logprob": -0.25}]})
    refused = error("You are not allowed to request logprobs from this model", 403)
    for reply, expected in ((given, [-0.5, -0.25]), (refused, None)):
        with Server(lambda body, reply=reply: reply if body.get("logprobs") else "ok") as server:
            (answer,) = asked(server, replace(ask("q"), logprobs=True))
        assert (answer.text, answer.logprobs) == ("ok", expected)


def test_ollama_is_asked_without_typical_p_and_takes_images_beside_the_text():
    bodies = []

    def chat(body):
        bodies.append(body)
        if "typical_p" in body["options"]:
            return Raw({"error": "typical_p is no longer supported"}, 400)
        return {"message": {"content": "ok"}, "done": True}

    def showing(image):
        return Request([{"role": "user", "content": [{"type": "text", "text": "What?"}, image]}])

    with Server(routes=OLLAMA | {"/api/chat": chat}) as server:
        assert asked(server, showing(IMAGE), extra_body={"options": {"num_predict": 7}})[0].text == "ok"
        with pytest.raises(DataError, match="'input_audio', which Ollama"):
            asked(server, showing({"type": "input_audio"}))
    assert bodies[-1]["messages"] == [{"role": "user", "content": "What?", "images": ["AAAA"]}]
    assert bodies[-1]["options"].items() >= {"num_predict": 7, "temperature": 0}.items()


def test_a_repetition_penalty_that_ollama_would_ignore_is_refused():
    server = Server(routes=OLLAMA | {"/api/chat": {"message": {"content": "one one"}, "done": True}})
    with server, pytest.raises(UsageError, match="ignores a repetition penalty"):
        asked(server, ask("q", repetition_penalty=1.2))


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_a_private_authority_is_trusted_through_requests_ca_bundle(project, monkeypatch):
    make = "openssl req -x509 -newkey ed25519 -nodes -keyout key.pem -out ca.pem -subj /CN=test"
    subprocess.run([*make.split(), "-addext", "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("ca.pem", "key.pem")
    monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
    with Server(tls=tls) as server:
        with pytest.raises(BackendError, match=r"not trusted.*REQUESTS_CA_BUNDLE"):
            asked(server, ask("q"))
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", "ca.pem")
        assert asked(server, ask("q"))[0].text == "q"
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", "absent.pem")
        with pytest.raises(UsageError, match=r"REQUESTS_CA_BUNDLE names absent\.pem"):
            asked(server, ask("q"))
