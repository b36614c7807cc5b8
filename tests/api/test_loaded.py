"""Models that are already in memory."""

import pytest
from support.tiny_models import saved, tiny_model, tiny_tokenizer

import slmgate
from slmgate.errors import UsageError
from slmgate.runs.workspace import Workspace

pytestmark = pytest.mark.weights


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, lora_dropout=0.5)
    return get_peft_model(model, config)


def outputs(model, rows):
    (run,) = slmgate.run(model, data=rows[:12], max_tokens=12).runs
    return [example.output for example in slmgate.show(run.id).examples]


def identity(model):
    with Workspace() as project:
        return project.model((model, tiny_tokenizer())).identity.sha256


def test_outputs_equal_those_of_the_saved_checkpoint(rows, project):
    import transformers

    folder = saved(tiny_model("llama"), project / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    from_disk = outputs(folder, rows)
    assert len(set(from_disk)) > 6
    assert outputs(model, rows) == from_disk
    tuned = with_lora(model).train()
    assert outputs((tuned, tiny_tokenizer()), rows) == outputs(saved(tuned, project / "tuned"), rows) != from_disk


def test_the_model_comes_back_as_it_was(rows):
    import torch

    model = with_lora(tiny_model("llama")).train()
    tokens = torch.tensor([[5, 6, 7]])
    model(input_ids=tokens, labels=tokens).loss.backward()

    def state():
        tensors = [
            (p.tolist(), p.requires_grad, None if p.grad is None else p.grad.tolist()) for p in model.parameters()
        ]
        modes = [(module.training, "forward" in vars(module)) for module in model.modules()]
        process = torch.get_rng_state().tolist(), torch.is_grad_enabled(), torch.get_num_threads()
        return tensors, modes, model.config._attn_implementation, process

    before = state()
    outputs((model, tiny_tokenizer()), rows)
    assert state() == before


def test_whatever_changes_the_outputs_changes_the_identity(project):
    model = with_lora(tiny_model("llama"))
    first = identity(model)
    tiny_tokenizer()(["a", "bb"], padding=True)
    assert identity(model.train()) == first
    seen = [first]
    with model.disable_adapter():
        seen.append(identity(model))
    layer = model.get_base_model().model.layers[0].mlp.up_proj
    for change in (
        lambda: layer.lora_B["default"].weight.data[0, 0].add_(1e-6),
        lambda: layer.base_layer.weight.data[0, 0].add_(1e-6),
        lambda: layer.scale_layer(0.5),
        lambda: layer.register_forward_hook(lambda module, inputs, output: output * 2),
        lambda: model.generation_config.update(eos_token_id=[1, 2]),
        lambda: model.bfloat16(),
    ):
        change()
        seen.append(identity(model))
    assert len(set(seen)) == len(seen)


def test_a_model_without_a_tokenizer_says_how_to_give_one(rows):
    with pytest.raises(UsageError, match=r"\(model, tokenizer\)"):
        slmgate.run(tiny_model("llama"), data=rows)


def test_an_adapter_is_gated_against_its_base_and_never_against_itself(rows):
    base, tokenizer = tiny_model("llama"), tiny_tokenizer()
    untuned = outputs((base, tokenizer), rows)
    tuned = with_lora(base).requires_grad_(False)
    with pytest.raises(UsageError, match="adapter=False"):
        slmgate.gate((tuned, tokenizer), (base, tokenizer), data=rows)
    assert outputs(slmgate.LoadedModel(tuned, tokenizer, adapter=False), rows) == untuned
    assert outputs((tuned, tokenizer), rows) != untuned
    assert not any(parameter.requires_grad for parameter in tuned.parameters())
