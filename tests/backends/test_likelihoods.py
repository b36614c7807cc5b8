"""Batched likelihoods and log-probabilities of answers, against plain forward passes."""

import pytest
from msgspec.structs import replace
from support.asking import answers, ask
from support.tiny_models import tiny_identity, tiny_model, tiny_tokenizer

from slmgate.backends.embedded.torch_engine import borrowed
from slmgate.records import Continuation, Request

pytestmark = pytest.mark.weights

CONTEXT = 64
QUESTION = "Which of these is the right one? Answer:"
ITEMS = [
    (QUESTION, [" A", " B", " C", " A"]),
    (QUESTION, [" the first of them", " the second", ""]),
    ("A context that is too long. " * 3 + "So", [" it loses its start"]),
    ("Short", [" but the text is longer than the whole context of the model." * 2]),
    ("Nothing to score", [""]),
]
PATHS = [("llama", {}), ("lfm2", {}), ("mamba", {}), ("llama", {"engine": "generate"})]


def plain_logprobs(model, tokens):
    import torch

    with torch.no_grad():
        rows = model(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)
    return rows[range(len(rows)), tokens[1:]].tolist()


def plain_likelihood(model, context, text):
    tokens, total = tiny_tokenizer().encode(context + text), 0.0
    for first in range(len(context), len(tokens), CONTEXT):
        window = tokens[: first + CONTEXT]
        total += sum(plain_logprobs(model, window[-CONTEXT - 1 :])[first - len(window) :])
    return total


@pytest.mark.parametrize(("name", "settings"), PATHS)
def test_likelihoods_equal_those_of_plain_forward_passes(name, settings):
    model = tiny_model(name)
    requests = [Request([], continuations=tuple(Continuation([], c, text) for text in texts)) for c, texts in ITEMS]
    with borrowed(model, tiny_tokenizer(), tiny_identity(context=CONTEXT, **settings)) as loaded:
        found = list(loaded.likelihoods(requests))
    assert sorted(index for index, _ in found) == list(range(len(ITEMS)))
    for index, answer in found:
        context, texts = ITEMS[index]
        expected = [plain_likelihood(model, context, text) for text in texts]
        assert answer.likelihoods.log_likelihoods == pytest.approx(expected, rel=1e-4)
        assert answer.likelihoods.greedy == [text == "" for text in texts]


@pytest.mark.parametrize("settings", [{}, {"engine": "generate"}])
def test_an_answer_has_the_models_own_logprob_for_each_token_even_a_forced_one(settings):
    model, request = tiny_model("llama"), ask(QUESTION, grammar='root ::= ("a" | "b") "forced"', temperature=0.5)
    with borrowed(model, tiny_tokenizer(), tiny_identity(**settings)) as loaded:
        plain, scored = answers(loaded, [request, replace(request, logprobs=True)])
    assert (plain.logprobs, plain.text) == (None, scored.text)
    expected = plain_logprobs(model, tiny_tokenizer().encode(QUESTION + scored.text))[-scored.completion_tokens :]
    assert scored.logprobs == pytest.approx(expected, abs=1e-3)
