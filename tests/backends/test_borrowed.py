"""A model that the caller has loaded runs in this process, and comes back as it was."""

import pytest
from support.asking import ask, texts
from support.tiny_models import plain_texts, tiny_identity, tiny_model, tiny_tokenizer

from slmgate.backends.embedded.torch_engine import borrowed

pytestmark = pytest.mark.weights

REQUESTS = [ask(f"A beginning that all prompts share, and number {n}.") for n in range(4)]


def state_of(model):
    import torch

    return {
        "weights": {name: (value.data_ptr(), value.tolist()) for name, value in model.state_dict().items()},
        "gradients": [(p.requires_grad, None if p.grad is None else p.grad.tolist()) for p in model.parameters()],
        "modules": [(module.training, "forward" in vars(module)) for module in model.modules()],
        "attention": (model.config._attn_implementation, model.config.get_text_config()._attn_implementation),
        "torch": (torch.get_rng_state().tolist(), torch.get_num_threads(), torch.is_grad_enabled()),
    }


@pytest.mark.parametrize(("name", "path"), [("llama", "in packed"), ("gemma3", "in packed"), ("lfm2", "in padded")])
def test_a_peft_model_in_training_is_batched_and_comes_back_unchanged(name, path):
    import peft
    import torch

    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False, lora_dropout=0.5)
    model = peft.get_peft_model(tiny_model(name), config).eval()
    expected = plain_texts(model, REQUESTS)
    model.train().get_input_embeddings().eval()
    tokens = torch.tensor([[5, 6, 7]])
    model(input_ids=tokens, labels=tokens).loss.backward()
    before = state_of(model)
    with borrowed(model, tiny_tokenizer(), tiny_identity(context=256)) as loaded:
        assert loaded.method().startswith(path)
        assert texts(loaded, REQUESTS) == expected
    assert state_of(model) == before
    assert plain_texts(model.eval(), REQUESTS) == expected


def test_it_comes_back_after_an_error_too():
    model = tiny_model("llama").train()
    before = state_of(model)
    with pytest.raises(KeyboardInterrupt), borrowed(model, tiny_tokenizer(), tiny_identity(context=256)) as loaded:
        next(loaded.generate(REQUESTS))
        raise KeyboardInterrupt
    assert state_of(model) == before


def test_a_learned_prompt_is_applied():
    import peft

    model = peft.get_peft_model(
        tiny_model("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    )
    expected = plain_texts(model.eval(), REQUESTS)
    with borrowed(model, tiny_tokenizer(), tiny_identity(context=256)) as loaded:
        assert texts(loaded, REQUESTS) == expected != plain_texts(tiny_model("llama"), REQUESTS)
