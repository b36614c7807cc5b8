"""Small random models of each architecture, against their own `generate`."""

import numpy as np
import pytest
from support.asking import ask, texts
from support.tiny_models import WRAPPERS, plain_texts, saved, tiny_identity, tiny_model, tiny_tokenizer

from slmgate.backends.checkpoint import Checkpoint
from slmgate.backends.embedded import padded, torch_engine
from slmgate.backends.embedded.packed import MODEL_TYPES

pytestmark = [pytest.mark.weights, pytest.mark.usefixtures("torch_settings")]

# Each is longer than the sliding window, and together they are longer than one step.
SYSTEM, PASSAGES = (
    "A beginning that all prompts share. ",
    ["The first passage of two. ", "Another passage, with more. "],
)
REQUESTS = [
    *(ask(SYSTEM + PASSAGES[n % 2] + f"Then {'more ' * 2 * n}words {n}.", max_tokens=4 + n) for n in range(7)),
    ask("Shares nothing.", max_tokens=6),
    ask(SYSTEM, max_tokens=6),
]
PATHS = {
    **dict.fromkeys([*MODEL_TYPES, "phi3:longrope", "gemma3", "gemma4", "mistral3"], "in packed"),
    **dict.fromkeys(["gemma4_text:experts", "granitemoehybrid:experts"], "in packed"),
    **dict.fromkeys(["gemma2", "gpt2", "granitemoehybrid:mamba", "lfm2", "qwen3_5"], "in padded batches with copied"),
    "mamba": "in padded batches",
    "llama:dynamic": "through its own",
}


def load(model, folder, adapter=None, **settings):
    return torch_engine.load(Checkpoint(saved(model, folder), adapter), tiny_identity(**settings))


@pytest.mark.parametrize(("name", "path"), PATHS.items())
def test_outputs_equal_the_models_own(name, path, tmp_path):
    plain = tiny_model(name)
    loaded = load(plain, tmp_path)
    assert loaded.method().startswith(path)
    expected = plain_texts(plain, REQUESTS)
    assert len(set(expected)) >= len(expected) - 1
    assert texts(loaded, REQUESTS) == expected
    assert texts(loaded, REQUESTS[1:4]) == expected[1:4], "a second call starts from what the first one left"


def test_a_model_whose_cache_cannot_be_joined_runs_through_its_own_generate(tmp_path, monkeypatch):
    stack = padded._stack
    monkeypatch.setattr(padded, "_stack", lambda caches, length: stack(caches[::-1], length))
    plain = tiny_model("lfm2")
    loaded = load(plain, tmp_path)
    assert loaded.method() == "through its own `generate`, one sequence at a time"
    assert texts(loaded, REQUESTS[:3]) == plain_texts(plain, REQUESTS[:3])


def test_an_encoder_decoder_model_gives_its_own_outputs_and_probabilities(tmp_path):
    import torch
    from transformers import T5Config, T5ForConditionalGeneration

    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "initializer_factor": 5.0}
    plain = T5ForConditionalGeneration(T5Config(vocab_size=264, decoder_start_token_id=0, **sizes)).eval()
    loaded = load(plain, tmp_path)
    expected = plain_texts(plain, REQUESTS)
    assert texts(loaded, REQUESTS) == expected
    assert len(set(expected)) > 4

    question, answer = tiny_tokenizer().encode("A question"), tiny_tokenizer().encode("Yes")
    rows = loaded.log_probabilities(question + answer, len(question))
    loss = plain(torch.tensor([question]), labels=torch.tensor([answer])).loss
    assert -rows[range(3), answer].mean() == pytest.approx(float(loss), rel=1e-4)


@pytest.mark.parametrize("name", WRAPPERS)
def test_an_adapter_that_was_trained_on_the_wrapper_class_is_applied(name, tmp_path):
    import peft

    config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(tiny_model(name), config).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    loaded = load(base := tiny_model(name), tmp_path / "base", tmp_path / "adapter")
    assert not loaded.method().startswith("through its own")
    assert texts(loaded, REQUESTS[:4]) == plain_texts(tuned, REQUESTS[:4]) != plain_texts(base, REQUESTS[:4])


@pytest.mark.parametrize("has_sinks", [False, True])
def test_attention_scores_keep_their_precision_in_bfloat16(has_sinks):
    """Qwen2's keys have large offsets. Scores that are rounded to 16 bits lose the differences between keys."""
    import torch

    from slmgate.backends.embedded.engine import Feed
    from slmgate.backends.embedded.packed import SharedCache

    torch.manual_seed(0)
    query, key, value = (torch.randn(41, heads, 64) for heads in (4, 2, 2))
    query, key, value = (states.bfloat16() for states in (query * 2, key + 200 * torch.randn(2, 64), value))
    sinks = torch.full([4], -1e4) if has_sinks else None
    cache, mixed = SharedCache("cpu"), []
    for start, end in ((0, 40), (40, 41)):
        cache.plan([Feed(0, [0] * (end - start), start, 1)])
        states = (query[start:end], key[start:end], value[start:end])
        mixed.append(cache.attend(0, *states, scale=0.125, window=None, sinks=sinks))
    exact = torch.nn.functional.scaled_dot_product_attention(
        *(states.double().transpose(0, 1) for states in (query, key, value)), is_causal=True, enable_gqa=True
    ).transpose(0, 1)
    for ours, theirs in zip(mixed, exact.split([40, 1]), strict=True):
        assert (ours - theirs).norm() / theirs.norm() < 0.01


def test_linear_layers_stay_plain_when_torch_lacks_the_private_kernel(tmp_path, monkeypatch):
    import torch

    def missing(*_):
        raise RuntimeError("no such operator")

    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", missing, raising=False)
    plain = tiny_model("llama")
    assert texts(load(plain, tmp_path), REQUESTS[:2]) == plain_texts(plain, REQUESTS[:2])


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_log_probabilities_equal_a_plain_forward_pass(name, tmp_path):
    import torch

    plain, tokens = tiny_model(name), tiny_tokenizer().encode(SYSTEM + PASSAGES[0] + PASSAGES[1])
    expected = plain(torch.tensor([tokens])).logits[0, 19:-1].log_softmax(-1).detach().numpy()
    assert np.abs(load(plain, tmp_path).log_probabilities(tokens, 20) - expected).max() < 1e-3
