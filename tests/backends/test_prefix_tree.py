"""The scheduler, on an engine that counts what it is fed and checks what it is asked."""

import random
import zlib

import numpy as np
import pytest
from support.asking import answers, ask, texts
from support.tiny_models import tiny_identity, tiny_tokenizer

from slmgate.backends.embedded.decoder import Completion, Loaded
from slmgate.backends.embedded.engine import Capacity, SerialEngine
from slmgate.backends.embedded.prompter import CheckpointVocabulary
from slmgate.errors import ConfigError


def logits_after(tokens):
    """They depend on every token so far, so a wrong prefix changes the answer."""
    return np.random.default_rng(zlib.crc32(str(tokens).encode())).normal(size=264).astype(np.float32)


class Counting(CheckpointVocabulary):
    def __init__(self, reuse, tokens=4000, shares_memory=True, mixes_lengths=True):
        super().__init__(tiny_tokenizer(), None)
        self.reuse, self.room, self.shares_memory, self.mixes_lengths = reuse, tokens, shares_memory, mixes_lengths
        self.fed = self.steps = self.decoding_steps = 0

    def reset(self, concurrency, context):
        self.cells = {}
        self.capacity = Capacity(concurrency, concurrency + 4, self.room, self.shares_memory, self.mixes_lengths)
        return self.capacity

    def fork(self, source, target, length):
        assert target not in self.cells
        assert length <= len(self.cells[source]) if self.reuse == "any" else length == len(self.cells[source])
        self.cells[target] = [cell if self.shares_memory else [*cell] for cell in self.cells[source][:length]]

    def drop(self, sequence):
        del self.cells[sequence]

    def step(self, feeds):
        rows = []
        for sequence, tokens, past, outputs in feeds:
            cells = self.cells.setdefault(sequence, [])
            assert past == len(cells) and sequence < self.capacity.sequences
            cells += [[token] for token in tokens]
            held = [token for (token,) in cells]
            rows += [logits_after(held[: end + 1]) for end in range(len(held) - outputs, len(held))]
        assert len({id(cell) for cells in self.cells.values() for cell in cells}) <= self.room
        self.fed += sum(len(feed.tokens) for feed in feeds)
        self.steps += 1
        self.decoding_steps += any(len(feed.tokens) == 1 for feed in feeds)
        return np.array(rows)


class Serial(CheckpointVocabulary, SerialEngine):
    def forward(self, tokens, cache, past, outputs):
        cache = [*(cache or []), *tokens]
        return np.array([logits_after(cache[: end + 1]) for end in range(len(cache) - outputs, len(cache))]), cache


def loaded(engine, **settings):
    return Loaded(engine, tiny_identity(**{"concurrency": 8, "batch_tokens": 64} | settings), 0)


def alone(requests):
    return answers(loaded(Serial(tiny_tokenizer(), None)), requests)


@pytest.mark.parametrize("reuse", ["any", "whole"])
def test_each_passage_is_computed_once_in_any_order(reuse):
    prompts = ["S" * 50 + passage * 100 + question * 10 for question in "12345" for passage in "abcdef"]
    engine, requests = Counting(reuse, tokens=500), [ask(prompt, max_tokens=1) for prompt in prompts]
    assert texts(loaded(engine), requests) == [answer.text for answer in alone(requests)]
    assert engine.fed == 50 + 6 * 100 + 30 * 10


@pytest.mark.parametrize("reuse", ["any", "whole"])
def test_the_next_turn_starts_from_the_last_one(reuse):
    engine = Counting(reuse)
    model, turns = loaded(engine), ["T" * 80 + letter * 20 for letter in "abcd"]
    texts(model, [ask(turn, max_tokens=1) for turn in turns])
    engine.fed = 0
    texts(model, [ask(turn + "next", max_tokens=1) for turn in turns])
    assert engine.fed == 4 * len("next")


def test_repeats_share_their_prompt():
    engine = Counting("any")
    texts(loaded(engine), [ask("p" * 100, temperature=1.0, max_tokens=1, repeat=n) for n in range(10)])
    assert engine.fed == 100 + 9


def test_answers_wait_for_the_prompts_where_they_cannot_share_a_pass():
    requests = [ask(letter * 40, max_tokens=5) for letter in "abcdefgh"]
    waiting, mixing = Counting("whole", mixes_lengths=False), Counting("whole")
    assert texts(loaded(waiting), requests) == texts(loaded(mixing), requests)
    assert waiting.decoding_steps == 4 < mixing.decoding_steps


@pytest.mark.parametrize(("shares_memory", "mixes_lengths"), [(True, True), (False, True), (False, False)])
@pytest.mark.parametrize("reuse", ["any", "whole", "none"])
def test_random_trees_of_prompts_get_their_own_answers_within_the_memory_bound(reuse, shares_memory, mixes_lengths):
    draw = random.Random(0)
    for concurrency in (1, 3, 8):
        model = loaded(Counting(reuse, 150, shares_memory, mixes_lengths), context=150, concurrency=concurrency)
        for _ in range(4):
            prompts = [
                "".join(draw.choices(["a" * 30, "a" * 9, "b" * 20, "c"], k=draw.randint(1, 4))) for _ in range(20)
            ]
            requests = [ask(prompt, max_tokens=draw.randint(1, 9)) for prompt in prompts]
            assert texts(model, requests) == [answer.text for answer in alone(requests)]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_forced_tokens_take_no_step_and_change_no_output(temperature, monkeypatch):
    fields = {"a_long_field_name": {"enum": ["first", "second"]}, "another_field": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    requests = [ask(f"q{n}", schema, temperature=temperature, max_tokens=80 if n else 9) for n in range(6)]

    def run():
        found = answers(loaded(engine := Counting("any")), requests)
        return [(answer.text, answer.finish_reason, answer.completion_tokens) for answer in found], engine.steps

    quick, quick_steps = run()
    monkeypatch.setattr(Completion, "extend_forced", lambda self: None)
    slow, slow_steps = run()
    assert quick == slow
    assert quick[0][1:] == ("length", 9)
    assert quick_steps < 10 < 50 < slow_steps


def test_a_timed_request_takes_a_step_for_every_token_and_reuses_a_prefix_unless_it_is_cold():
    model, request = loaded(engine := Counting("any")), ask("p" * 20, grammar='root ::= "all forced"')
    first = model.time(request, cold=True)
    assert engine.steps == first.completion_tokens == len("all forced")
    assert [model.time(request, cold).cached_tokens for cold in (False, True)] == [19, 0]


def test_a_failed_run_leaves_nothing_behind():
    model, requests = loaded(Counting("any")), [ask("one"), ask("two")]
    with pytest.raises(ConfigError, match="grammar cannot constrain"):
        texts(model, [*requests, ask("three", grammar="root ::= (")])
    assert texts(model, requests) == [answer.text for answer in alone(requests)]
