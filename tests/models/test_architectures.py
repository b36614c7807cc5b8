"""Small random models of each architecture, against their own `generate`."""

import pytest
from support.asking import ask, texts

from slmgate.backends.checkpoint import Checkpoint
from slmgate.backends.embedded import torch_engine
from slmgate.backends.embedded.shared_attention import MODEL_TYPES
from slmgate.backends.hub import locate
from slmgate.records import Identity
from slmgate.settings import Place

PREFIX = "A shared beginning that is longer than the sliding window and than one step. " * 3
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.5,
    "tie_word_embeddings": False,
}
OWN = {
    "gemma3_text": {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "granite": {"attention_multiplier": 0.2, "residual_multiplier": 0.5},
    "mistral": {"sliding_window": 8},
    "phi3": {"sliding_window": 8},
    "qwen2": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
}
UNPACKED = ("gemma2", "gpt2", "lfm2", "mamba")


@pytest.fixture(scope="module")
def tokenizer(small_model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(locate(small_model, Place()))


@pytest.mark.weights
@pytest.mark.parametrize("model_type", [*MODEL_TYPES, *UNPACKED])
def test_outputs_equal_the_models_own(model_type, tokenizer, tmp_path):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    config = AutoConfig.for_model(model_type, **SIZES, **tokens, **OWN.get(model_type, {}))
    plain = AutoModelForCausalLM.from_config(config).eval()
    plain.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    settings = {"threads": 1, "dtype": "float32", "trust_remote_code": False, "device": "cpu"}
    settings |= {"batch_tokens": 32, "context": 256, "concurrency": 3}
    identity = Identity(backend="", pinned="verified", settings=settings, chat_template="{{ messages[0].content }}")
    loaded = torch_engine.load(Checkpoint(tmp_path), identity)
    assert isinstance(loaded.engine, torch_engine.PackedEngine) == (model_type in MODEL_TYPES)

    requests = [ask(PREFIX + f"Then {'more ' * 7 * n}words {n}.", max_tokens=4 + 2 * n) for n in range(7)]
    expected = []
    for request in requests:
        prompt = torch.tensor([loaded.render(request).tokens])
        output = plain.generate(prompt, max_new_tokens=request.decoding.max_tokens, do_sample=False)
        expected.append(loaded.engine.decode(output[0, prompt.shape[1] :].tolist()))
    assert len(set(expected)) == len(expected)
    assert texts(loaded, requests) == expected
