"""Tiny random models of real architectures, with a byte-level tokenizer that needs no download."""

from functools import cache

from slmgate.records import Identity

TEMPLATE = "{{ messages | map(attribute='content') | join('|') }}"
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.5,
    "tie_word_embeddings": False,
}
TOKENS = {"vocab_size": 264, "bos_token_id": None, "eos_token_id": 1, "pad_token_id": 0}
_WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 16}
_GRANITE_4 = {"num_local_experts": 0, "shared_intermediate_size": 48, "position_embedding_type": "rope"} | _MAMBA
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 3.0, 5.0, 9.0]}
OWN = {
    "gemma2": _WINDOWS,
    "gemma3_text": _WINDOWS,
    "gemma4_text": _WINDOWS
    | {"num_hidden_layers": 4, "layer_types": _WINDOWS["layer_types"] * 2}
    | {"global_head_dim": 16, "num_kv_shared_layers": 2, "vocab_size_per_layer_input": 264}
    | {"hidden_size_per_layer_input": 8, "initializer_range": 0.2},
    "gemma4_text:experts": _WINDOWS
    | {"global_head_dim": 16, "hidden_size_per_layer_input": 0, "initializer_range": 0.2, "attention_k_eq_v": True}
    | {"num_global_key_value_heads": 1, "enable_moe_block": True}
    | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    "gpt_oss": _WINDOWS | _EXPERTS,
    "granite": {"attention_multiplier": 0.2, "residual_multiplier": 0.5},
    "granitemoehybrid": _GRANITE_4 | {"layer_types": ["attention"] * 2},
    "granitemoehybrid:experts": _GRANITE_4 | _EXPERTS | {"layer_types": ["attention"] * 2},
    "granitemoehybrid:mamba": _GRANITE_4 | {"layer_types": ["mamba", "attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "llama:dynamic": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 400},
    "mistral": {"sliding_window": 8},
    "phi3": {"sliding_window": 8},
    "phi3:longrope": {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 100},
    "qwen2": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen3_5_text": {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "head_dim": 32}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "full_attention_interval": 2},
    "qwen3_moe": _EXPERTS | {"moe_intermediate_size": 16},
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WRAPPERS = {
    "gemma3": ("gemma3_text", _VISION | {"image_size": 32, "patch_size": 2}),
    "gemma4": ("gemma4_text", None),
    "mistral3": ("ministral3", _VISION | {"model_type": "pixtral", "image_size": 32, "head_dim": 8}),
    "qwen3_5": ("qwen3_5_text", {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 32}),
}


@cache
def tiny_tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    names = ["<pad>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"x{n}" for n in range(6))]
    core = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>", chat_template=TEMPLATE)


def tiny_model(name, seed=0, **changes):
    """`name` is a model type, a key of `OWN` or a key of `WRAPPERS`."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    torch.manual_seed(seed)
    if name not in WRAPPERS:
        config = AutoConfig.for_model(name.partition(":")[0], **SIZES | TOKENS | OWN.get(name, {}) | changes)
        return AutoModelForCausalLM.from_config(config).eval()
    text, vision = WRAPPERS[name]
    text_config = {"model_type": text} | SIZES | TOKENS | OWN.get(text, {}) | changes
    wrapper = {"initializer_range": 0.5, "tie_word_embeddings": False}
    config = AutoConfig.for_model(name, text_config=text_config, vision_config=vision, **wrapper)
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.generation_config.update(eos_token_id=1, pad_token_id=0)
    return model


def saved(model, folder):
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def tiny_identity(**settings):
    defaults = {"threads": 1, "dtype": "float32", "trust_remote_code": False, "device": "cpu"}
    defaults |= {"batch_tokens": 32, "context": 512, "concurrency": 3}
    return Identity(backend="", pinned="verified", settings=defaults | settings, chat_template=TEMPLATE)


def plain_texts(model, requests, **options):
    """What transformers' own `generate` answers, one request at a time."""
    tokenizer, texts = tiny_tokenizer(), []
    for request in requests:
        prompt = tokenizer.apply_chat_template(request.messages, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=request.decoding.max_tokens, do_sample=False, **options)[0]
        start = 1 if model.config.is_encoder_decoder else prompt["input_ids"].shape[1]
        texts.append(tokenizer.decode([token for token in tokens[start:].tolist() if token != 1]))
    return texts
