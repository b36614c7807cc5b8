"""A checkpoint must answer as it does for its owner, or the request must fail."""

import json

import pytest
from msgspec.structs import replace
from support.asking import answers, ask, texts
from support.tiny_models import TEMPLATE, plain_texts, saved, tiny_identity, tiny_model, tiny_tokenizer

import slmgate
from slmgate.backends.embedded.torch_engine import borrowed
from slmgate.backends.likelihoods import continuation_tokens
from slmgate.backends.loaded import InMemory
from slmgate.backends.transformers import Transformers, TransformersSettings
from slmgate.errors import BackendError, UsageError
from slmgate.records import Continuation, Request
from slmgate.runs.model import generation_keys
from slmgate.settings import Place

pytestmark = [pytest.mark.weights, pytest.mark.usefixtures("torch_settings")]

REQUESTS = [ask(f"A beginning that all prompts share, and number {n}.", max_tokens=30) for n in range(4)]
CHOICE = Request([], continuations=tuple(Continuation([], "Yes or no? ", text, text) for text in ("yes", "no")))
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {}}}


def on_disk(folder, **settings):
    """What the backend's worker would hold."""
    backend = Transformers(TransformersSettings(source=str(folder), threads=1, context=256, **settings), Place())
    return backend.loader(backend.files(), backend.identity())


def in_memory(model, tokenizer=None):
    return InMemory(slmgate.LoadedModel(model, tokenizer or tiny_tokenizer(), settings={"threads": 1, "context": 256}))


@pytest.mark.parametrize("ignored", ["attention", "logits_to_keep"])
def test_a_model_whose_forward_was_replaced_as_unsloth_does_gives_its_own_answers(ignored, monkeypatch):
    import torch
    from transformers.models.llama import modeling_llama

    model = tiny_model("llama")
    expected, unpatched = plain_texts(model, REQUESTS), in_memory(model).identity()
    kind = modeling_llama.LlamaAttention if ignored == "attention" else type(model)
    forward = kind.forward

    def own_attention(self, *arguments, **options):
        with monkeypatch.context() as during:
            during.setattr(self.config, "_attn_implementation_internal", "sdpa")
            return forward(self, *arguments, **options)

    def all_logits(self, input_ids, attention_mask=None, past_key_values=None, logits_to_keep=0, **options):
        keep = 0 if torch.is_tensor(logits_to_keep) else logits_to_keep
        return forward(self, input_ids, attention_mask, past_key_values=past_key_values, logits_to_keep=keep, **options)

    monkeypatch.setattr(kind, "forward", own_attention if ignored == "attention" else all_logits)
    assert texts(in_memory(model), REQUESTS) == expected
    assert in_memory(model).identity() != unpatched


def test_rounding_in_bfloat16_is_not_taken_for_a_fault(small_model):
    assert on_disk(small_model, dtype="bfloat16").method().startswith("in packed")


@pytest.mark.parametrize("bits", [4, 8])
def test_an_adapter_on_a_bitsandbytes_base_is_not_rounded_away(bits, tmp_path):
    import peft
    import torch
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    from slmgate.backends.checkpoint import Checkpoint
    from slmgate.building.convert import save_merged

    def base():
        return AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype="float32")

    def logits(model):
        return model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1).detach()

    plain = saved(tiny_model("llama", hidden_size=64, intermediate_size=128, initializer_range=0.1), tmp_path / "plain")
    quantization = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
    saved(AutoModelForCausalLM.from_pretrained(plain, quantization_config=quantization), tmp_path / "base")
    tuned = peft.get_peft_model(base(), peft.LoraConfig(target_modules="all-linear")).eval()
    for name, parameter in tuned.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.005)
    tuned.save_pretrained(tmp_path / "adapter")
    tokens = tiny_tokenizer().encode("A text that is long enough.")
    own = logits(tuned)
    update = (own - logits(base())).norm()

    ours = on_disk(tmp_path / "adapter").log_probabilities(tokens, 1)
    assert (torch.from_numpy(ours) - own).norm() < 0.02 * update

    save_merged(Checkpoint(tmp_path / "base", tmp_path / "adapter"), tmp_path / "merged")
    merged, rounded = AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), base().dequantize()
    layer = "model.layers.0.mlp.up_proj"
    kept = merged.get_submodule(layer).weight - rounded.get_submodule(layer).weight
    assert torch.allclose(kept, tuned.get_base_model().get_submodule(layer).get_delta_weight("default"), atol=1e-6)


@pytest.mark.parametrize("engine", ["batched", "generate"])
def test_logits_that_overflow_fail_the_request(engine, tmp_path):
    model = tiny_model("llama")
    model.get_input_embeddings().weight.data[tiny_tokenizer().encode("?")] = 1e6  # Too large for float16.
    loaded = on_disk(saved(model, tmp_path), dtype="float16", engine=engine)
    (sound,) = answers(loaded, [ask("Fine.", max_tokens=1)])
    (overflowed,) = answers(loaded, [ask("Fine?")])
    ((_, chosen),) = loaded.likelihoods([CHOICE])
    assert (sound.failed, overflowed.failed, chosen.failed) == (False, True, True)
    assert "bfloat16" in overflowed.error
    with pytest.raises(BackendError, match="not numbers"):
        loaded.log_probabilities(tiny_tokenizer().encode("Fine? Yes"), 1)


def with_bos(template):
    """A tokenizer that puts a BOS before every text, as Llama's does."""
    import copy

    from tokenizers.processors import TemplateProcessing

    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.add_special_tokens({"bos_token": "x0"})
    tokenizer.chat_template = template
    start = [("x0", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="x0 $A", special_tokens=start)
    return tokenizer


@pytest.mark.parametrize(("start", "keys_change"), [("", True), ("{{ bos_token }}", False)])
def test_a_checkpoint_gets_the_tokens_of_apply_chat_template(start, keys_change, tmp_path):
    model, tokenizer, request = tiny_model("llama"), with_bos(start + TEMPLATE), ask("Hi")
    tokenizer.save_pretrained(saved(model, tmp_path))
    expected = tokenizer.apply_chat_template(request.messages)["input_ids"]
    loaded, held = on_disk(tmp_path), in_memory(model, tokenizer)
    assert loaded.render(request).tokens == held.render(request).tokens == expected
    assert continuation_tokens(loaded, Continuation(request.messages, "", "!"))[0][:-1] == expected
    assert ("slmgate-bos" in loaded.identity.runtime) == ("slmgate-bos" in held.identity().runtime) == keys_change
    assert on_disk(tmp_path, chat_template="plain").render(request).tokens == tokenizer.encode("Hi")


@pytest.mark.parametrize("as_files", [True, False])
def test_a_request_with_tools_gets_the_tool_use_template(as_files, tmp_path):
    default = "{{ tools | tojson }}" + TEMPLATE
    model, tokenizer = tiny_model("llama"), with_bos({"default": default, "tool_use": "Tools: " + default})
    saved(model, tmp_path).joinpath("chat_template.jinja").unlink()
    tokenizer.save_pretrained(tmp_path, save_jinja_files=as_files)
    loaded, requests = on_disk(tmp_path), [ask("Hi"), replace(ask("Hi"), tools=[TOOL])]
    for request in requests:
        expected = tokenizer.apply_chat_template(request.messages, request.tools)["input_ids"]
        assert loaded.render(request).tokens == in_memory(model, tokenizer).render(request).tokens == expected
    keys = [generation_keys(replace(loaded.identity, tool_template=one), requests) for one in (None, "other")]
    assert [old == new for old, new in zip(*keys, strict=True)] == [True, False]


@pytest.mark.parametrize("engine", ["batched", "generate"])
def test_the_checkpoints_repetition_penalty_applies_unless_the_task_sets_one(engine, tmp_path):
    model = tiny_model("llama")
    model.generation_config.repetition_penalty = 3.0
    loaded, seen = on_disk(saved(model, tmp_path), engine=engine), []
    assert texts(loaded, REQUESTS) == texts(in_memory(model), REQUESTS) == plain_texts(model, REQUESTS)
    for penalty in (1.0, 1.2, 3.0):
        requests = [replace(r, decoding=replace(r.decoding, repetition_penalty=penalty)) for r in REQUESTS]
        seen.append(tuple(texts(loaded, requests)))
        assert list(seen[-1]) == plain_texts(model, REQUESTS, repetition_penalty=penalty)
    assert len(set(seen)) == 3


def test_a_checkpoints_penalty_changes_the_keys_of_answers_and_not_of_likelihoods(tmp_path):
    (saved(tiny_model("llama"), tmp_path) / "generation_config.json").write_text(json.dumps({"repetition_penalty": 2}))
    identity = on_disk(tmp_path).identity
    without = replace(identity, settings={k: v for k, v in identity.settings.items() if k != "repetition_penalty"})
    keys = [generation_keys(one, [REQUESTS[0], CHOICE]) for one in (identity, without)]
    assert [old == new for old, new in zip(*keys, strict=True)] == [False, True]


def test_a_model_that_deepspeed_has_partitioned_is_refused():
    model = tiny_model("llama")
    for number, parameter in enumerate(model.parameters()):  # This is what ZeRO-3 leaves between steps.
        parameter.ds_id, parameter.data = number, parameter.new_empty(0)
    with pytest.raises(UsageError, match="sharded"):
        in_memory(model).identity()


def test_a_model_on_several_devices_is_not_packed():
    from slmgate.backends.embedded.packed import can_pack

    model = tiny_model("llama")
    assert can_pack(model)
    model.model.layers[1].to("meta")
    assert not can_pack(model)


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_a_step_that_runs_out_of_memory_is_repeated_in_smaller_batches(name):
    import torch

    model, most = tiny_model(name), [10**6]
    expected = plain_texts(model, REQUESTS)
    tokens = tiny_tokenizer().encode("A long text to score. " * 9)
    long = Request([], continuations=(Continuation([], "A", tiny_tokenizer().decode(tokens)),))

    def allocate(_, inputs):
        most[0] -= 40  # Memory runs short in the middle of the work.
        if inputs[0].numel() > max(most[0], floor):
            raise torch.OutOfMemoryError("CUDA out of memory")

    def loaded_with(steps):
        with borrowed(model, tiny_tokenizer(), tiny_identity(batch_tokens=64, concurrency=4)) as loaded:
            most[0] = 64 + 40 * steps
            with model.get_input_embeddings().register_forward_pre_hook(allocate):
                yield loaded

    floor = 16
    for loaded in loaded_with(1):
        assert texts(loaded, REQUESTS) == expected
    scored = [dict(loaded.likelihoods([long]))[0].likelihoods for steps in (2, 99) for loaded in loaded_with(steps)]
    assert scored[0].log_likelihoods == pytest.approx(scored[1].log_likelihoods, rel=1e-4)
    floor = 0
    for loaded in loaded_with(-9):
        with pytest.raises(BackendError, match="out of memory"):
            texts(loaded, REQUESTS)


def test_cudnn_attention_is_off_while_the_model_is_ours():
    import torch

    with borrowed(tiny_model("llama"), tiny_tokenizer(), tiny_identity()):
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()
