"""Tiny random fine-tunes, and their exports by llama.cpp's real converter."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from support.tiny_models import tiny_model

from slmgate.building.convert import name_layers_as_converter_does
from slmgate.building.toolchain import Toolchain

CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<pad>", "<|im_end|>", "<s>", "<|im_start|>", "<|other|>", "<|endoftext|>"]
SIZES = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "initializer_range": 0.1, "bos_token_id": 2}
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "gemma3_text": {"tie_word_embeddings": True},
    "phi3": {"original_max_position_embeddings": 4096},
    "granite": {},
    "granitemoehybrid": {"shared_intermediate_size": 128, "num_experts_per_tok": 0, "mamba_d_head": 16},
    "olmo2": {},
}
# The converter knows tokenizers by a hash, and starts slowly. So one process converts all, with that check replaced.
_CONVERT = """
import runpy, sys
from pathlib import Path
script, *folders = sys.argv[1:]
sys.path[:0] = [str(Path(script).parent), str(Path(script).with_name("gguf-py"))]
import conversion.base
conversion.base.TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
for folder in folders:
    sys.argv = [script, folder, "--outtype", "f16", "--outfile", f"{folder}.gguf"]
    runpy.run_path(script, run_name="__main__")
"""


def chat_tokenizer(*new):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    names = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "zz", "zzz"]
    core = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, [("z", "z")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 2)])
    core.add_special_tokens([*SPECIAL, *new])
    named = {"pad_token": "<pad>", "eos_token": "<|im_end|>", "bos_token": "<s>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=CHATML, **named)


def base_model(name="llama", seed=0, **changes):
    """Its norms are not all ones, as those of a trained model are not."""
    import torch

    model = tiny_model(name, seed, **SIZES | changes)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter) if parameter.ndim == 1 else 0
    return model.bfloat16().float()


def save(model, folder, tokenizer=None):
    model.save_pretrained(folder)
    (tokenizer or chat_tokenizer()).save_pretrained(folder)
    if getattr(model.config, "model_type", None) == "phi3":  # The converter wants Phi-4's class, or a SentencePiece.
        edit_json(Path(folder, "tokenizer_config.json"), tokenizer_class="GPT2Tokenizer")
    return Path(folder)


def with_lora(model, base, size=0.01, seed=1, **keys):
    """`base` is the folder that holds the model. Whatever else the adapter trains is changed too."""
    import peft
    import torch

    torch.manual_seed(1)
    tuned = peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": "all-linear", "lora_alpha": 16} | keys))
    tuned.peft_config["default"].base_model_name_or_path = str(base)
    torch.manual_seed(seed)
    with torch.no_grad():
        for name, parameter in tuned.named_parameters():
            if parameter.requires_grad and ".lora_A." not in name:
                parameter += size * torch.randn_like(parameter)
    return tuned


def convert(*folders):
    """Writes FOLDER.gguf for each."""
    command = [sys.executable, "-c", _CONVERT, Toolchain(None).converter(), *folders]
    done = subprocess.run(command, capture_output=True, text=True)
    assert not done.returncode, done.stderr[-3000:]


def write_families(folder):
    """For each family: NAME-base, NAME-lora, the merged NAME and NAME.gguf. Also a few odd exports."""
    hybrid = FAMILIES["granitemoehybrid"] | {"layer_types": ["mamba", "attention"], "num_local_experts": 2}
    for name, changes in (FAMILIES | {"hybrid": hybrid | {"num_experts_per_tok": 1}}).items():
        model = base_model("granitemoehybrid" if name == "hybrid" else name, **changes)
        base = save(model, folder / f"{name}-base")
        (
            tuned := with_lora(model, base, **{"target_modules": ["q_proj", "in_proj"]} if name == "hybrid" else {})
        ).save_pretrained(folder / f"{name}-lora")
        save(tuned.merge_and_unload(), folder / name)
    shutil.copytree(folder / "granitemoehybrid", folder / "garbled")
    for name in ("granitemoehybrid", "hybrid"):
        name_layers_as_converter_does(folder / name / "config.json")
    save(base_model("gemma3_text", **FAMILIES["gemma3_text"]).half(), folder / "gemma-in-float16")
    edit_json(folder / "garbled/config.json", layer_types=["mamba"] * 2)
    convert(*(folder / name for name in (*FAMILIES, "llama-base", "garbled", "hybrid", "gemma-in-float16")))


def quantized(source, target, kind):
    """A copy whose matrices are in one of the types that the `gguf` package can write."""
    import gguf

    reader, kind = gguf.GGUFReader(source), gguf.GGMLQuantizationType[kind]
    writer = gguf.GGUFWriter(target, reader.get_field("general.architecture").contents())
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.")):
            writer.add_key_value(name, field.contents(), field.types[0], sub_type=field.types[-1])
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.name}"])
    for tensor in reader.tensors:
        if tensor.data.ndim == 2:
            writer.add_tensor(tensor.name, gguf.quantize(tensor.data.astype("float32"), kind), raw_dtype=kind)
        else:
            writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(target)


def edit_json(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))
