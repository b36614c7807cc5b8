"""Converts between the harness's requests and slmgate's. It is imported only in the harness process."""

import json
from collections.abc import Iterator
from typing import Any

from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs

from slmgate.backends.likelihoods import likelihoods_of
from slmgate.errors import UsageError
from slmgate.records import Continuation, Decoding, Generation, Likelihoods, Message, Request

_CHAT = "\0chat\0"
_DECODING = ("temperature", "top_p", "top_k", "min_p")
_UNDERSTOOD = {*_DECODING, "until", "max_gen_toks", "do_sample"}


def chat_as_text(messages: list[Message], add_generation_prompt: bool = True) -> str:
    """The harness wants a template's text. It gets the messages, and each model applies its own template later."""
    turns, begun = (messages, "") if add_generation_prompt else (messages[:-1], messages[-1]["content"])
    return f"{_CHAT}{json.dumps(turns)}{_CHAT}{begun}"


def requests_for(instances: list[Any], task: str, example: str) -> list[Request]:
    """One item's requests: one for all its likelihoods, then one for each text to generate."""
    scored = [_continuation(instance) for instance in instances if not _generates(instance)]
    requests = [Request([], task=task, example=example, continuations=tuple(scored))] if scored else []
    for instance in filter(_generates, instances):
        messages, text = _split(instance.args[0])
        if messages and text:
            raise UsageError(f"{task} prefills the model's answer, which needs `chat_template: plain`.")
        turns, decoding = messages or [{"role": "user", "content": text}], _decoding(instance.args[1], task)
        requests += [Request(turns, decoding, repeat=n, task=task, example=example) for n in range(instance.repeats)]
    return requests


class HarnessModel(LM):  # type: ignore[misc]
    """The model as the harness sees it. It replays the answers that slmgate has collected."""

    tokenizer_name = "slmgate"

    def __init__(self) -> None:
        super().__init__()
        self._replies: dict[tuple[Any, ...], Iterator[Any]] = {}

    def learn(self, instances: list[Any], generations: list[Generation]) -> None:
        """`generations` are the answers to `requests_for` of these instances."""
        answers = iter(generations)
        if scored := [instance for instance in instances if not _generates(instance)]:
            found = _likelihoods(next(answers), len(scored))
            for instance, total, greedy in zip(scored, found.log_likelihoods, found.greedy, strict=True):
                reply = (total, greedy) if instance.request_type == "loglikelihood" else total
                self._replies[_key(instance)] = iter([reply] * instance.repeats)
        for instance in filter(_generates, instances):
            self._replies[_key(instance)] = iter([next(answers).text for _ in range(instance.repeats)])

    def apply_chat_template(self, chat_history: list[Message], add_generation_prompt: bool = True) -> str:
        return chat_as_text(chat_history, add_generation_prompt)

    def loglikelihood(self, requests: list[Any]) -> list[Any]:
        if stray := next((instance for instance in requests if _key(instance) not in self._replies), None):
            raise UsageError(f"{stray.task_name} rewords its questions on every run, so it cannot be paired.")
        return [next(self._replies[_key(instance)]) for instance in requests]

    loglikelihood_rolling = generate_until = loglikelihood


def _generates(instance: Any) -> bool:
    return bool(instance.request_type == "generate_until")


def _key(instance: Any) -> tuple[Any, ...]:
    return instance.task_name, instance.doc_id, instance.request_type, instance.idx, repr(instance.args)


def _split(context: str) -> tuple[list[Message], str]:
    if not context.startswith(_CHAT):
        return [], context
    _, messages, text = context.split(_CHAT, 2)
    return json.loads(messages), text


def _continuation(instance: Any) -> Continuation:
    context, text = instance.args if instance.request_type == "loglikelihood" else ("", *instance.args)
    return Continuation(*_split(context), str(text))


def _decoding(written: dict[str, Any], task: str) -> Decoding:
    keys = normalize_gen_kwargs(written)
    if ignored := sorted(keys.keys() - _UNDERSTOOD):
        raise UsageError(f"{task} generates with {', '.join(ignored)}, which slmgate's backends do not support.")
    sampling = {key: keys[key] for key in _DECODING if keys["do_sample"] and keys.get(key)}
    return Decoding(max_tokens=keys["max_gen_toks"], stop=tuple(filter(None, keys["until"])), **sampling)


def _likelihoods(generation: Generation, count: int) -> Likelihoods:
    """The harness needs a value for every request. Its score for a placeholder is discarded."""
    if generation.failed:
        return Likelihoods([0.0] * count, [False] * count)
    return likelihoods_of(generation)
