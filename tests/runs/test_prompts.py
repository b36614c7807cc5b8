import numpy as np
import pytest
from support.asking import ask

from slmgate.backends.embedded.decoder import Loaded, sample
from slmgate.backends.templates import render_chat
from slmgate.errors import ConfigError
from slmgate.records import Decoding, Identity


class Letters:
    bos_token, stop_tokens, special_tokens = ord("^"), set(), {"bos_token": "^"}

    def __init__(self, adds_bos):
        self.adds_bos = self.adds_bos_to_chats = adds_bos

    def encode(self, text):
        return list(text.encode())


@pytest.mark.parametrize(
    ("start", "adds_bos", "seen"),
    [("{{ bos_token }}", True, b"^hi"), ("", True, b"^hi"), ("{{ bos_token }}", False, b"^hi"), ("", False, b"hi")],
)
def test_a_prompt_never_has_two_bos_tokens_nor_lacks_one(start, adds_bos, seen):
    template, settings = start + "{{ messages[0].content }}", {"context": 9, "batch_tokens": 9, "concurrency": 1}
    identity = Identity(backend="", pinned="verified", settings=settings, chat_template=template)
    assert bytes(Loaded(Letters(adds_bos), identity, 0).render(ask("hi")).tokens) == seen


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__mro__[1].__subclasses__() }}",
        "{{ raise_exception.__globals__['json'].dumps(1) }}",
        "{{ messages.append(1) }}",
        "{% include 'slmgate.yaml' %}",
    ],
)
def test_a_chat_template_cannot_reach_python_or_files(template):
    with pytest.raises(ConfigError, match="chat template fails"):
        render_chat(template, ask("hi"), {}, {})


def test_a_message_is_never_read_as_a_template():
    assert render_chat("{{ messages[0].content }}", ask("{{ 7 * 7 }} <b>"), {}, {}) == "{{ 7 * 7 }} <b>"


def test_a_template_that_prints_the_date_gives_the_same_prompt_every_day():
    template = "{{ strftime_now('%d %b %Y') }} {{ messages[0].content }}"
    assert render_chat(template, ask("hi"), {}, {}) == "01 Jan 2025 hi"


@pytest.mark.parametrize(
    ("decoding", "shares"),
    [
        ({}, [0, 1, 0, 0]),
        ({"temperature": 1.0}, [0.2, 0.5, 0.05, 0.25]),
        ({"temperature": 0.5}, [0.113, 0.704, 0.007, 0.176]),
        ({"temperature": 1.0, "top_k": 2}, [0, 2 / 3, 0, 1 / 3]),
        ({"temperature": 1.0, "top_p": 0.7}, [0, 2 / 3, 0, 1 / 3]),
        ({"temperature": 1.0, "min_p": 0.3}, [0.21, 0.526, 0, 0.263]),
    ],
)
def test_tokens_are_drawn_with_their_probabilities(decoding, shares):
    logits, random = np.log([0.2, 0.5, 0.05, 0.25]), np.random.default_rng(0)
    drawn = [sample(logits, Decoding(**decoding), random) for _ in range(4000)]
    assert np.bincount(drawn, minlength=4) / 4000 == pytest.approx(shares, abs=0.025)
