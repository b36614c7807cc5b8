from types import SimpleNamespace

import pytest

from slmgate.backends.base import RenderedPrompt
from slmgate.backends.llamacpp import read_gguf
from slmgate.runs.doctor import diagnose

TEXT = "Answer in one word. Hello"
SOUND = {"text": TEXT, "tokens": [1, 5, 6, 2, 7], "token_count": 5, "bos_token": 1, "stop_tokens": [2]}
UNTOLD = {"text": None, "tokens": None, "stop_tokens": None}


def telling(name, **changes):
    prompt = RenderedPrompt(**SOUND | changes)
    backend = SimpleNamespace(render=lambda _: prompt, context_size=lambda: None)
    return SimpleNamespace(name=name, backend=backend, close=lambda: None)


@pytest.mark.parametrize(
    ("changes", "kinds"),
    [
        ({}, []),
        ({"text": f"<s>{TEXT}"}, []),
        ({"stop_tokens": [0, 2]}, []),
        (UNTOLD, []),
        ({"bos_token": None}, []),
        ({"tokens": [1, 1, 5, 6, 2, 7], "token_count": 6}, ["double-bos"]),
        ({"tokens": [5, 6, 2, 7], "token_count": 4}, ["missing-bos"]),
        ({"tokens": [1, 5, 9, 2, 7]}, ["tokenizer"]),
        ({"stop_tokens": [0]}, ["stop-token"]),
        ({"text": f"{TEXT}\n", "tokens": [1, 5, 6, 2, 7, 8]}, ["template"]),
        ({"text": "Hello", "tokens": [1, 2, 7]}, ["template", "lost-system-prompt"]),
        (UNTOLD | {"token_count": 9}, ["length"]),
    ],
)
def test_each_fault_is_named_on_either_side(changes, kinds):
    for sides in ((telling("a"), telling("b", **changes)), (telling("b", **changes), telling("a"))):
        assert [finding.kind for finding in diagnose(*sides, []).findings] == kinds


def test_nothing_to_compare_is_no_clean_bill(cli, jsonl):
    jsonl("a.jsonl", [{"id": "a", "output": "b"}])
    assert "Not compared" in cli("doctor", "a.jsonl", "a.jsonl", status=3).stdout


@pytest.mark.weights
def test_a_planted_double_bos_is_found_in_a_real_gguf(cli, configure, gguf, small_model):
    template = "{{ bos_token }}" + read_gguf(gguf("Q8_0")).chat_templates["default"]
    configure(models={"doubled": {"source": gguf("Q8_0"), "chat_template": template}})
    assert "No difference in 2 prompts: text, tokens" in cli("doctor", small_model, gguf("Q8_0")).stdout
    (finding,) = cli("doctor", gguf("Q8_0"), "doubled", "--json", status=1).json["findings"]
    assert (finding["kind"], finding["candidate"][:6]) == ("double-bos", "[1, 1,")
