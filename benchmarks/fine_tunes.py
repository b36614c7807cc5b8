"""Small real fine-tunes of SmolLM2-135M-Instruct, and the ways in which people merge them, right and wrong.

Each function writes its folder unless it is there, and returns its name.
"""

import json
import shutil
from functools import wraps
from pathlib import Path

from benchmarks.tools import SMALL_MODEL, write_lines
from slmgate.data.tickets import make_tickets

OTHER_BASE = "HuggingFaceTB/SmolLM2-135M"
SYSTEM = "Log the ticket."
ALPACA = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"
    "### Instruction:\n{}\n\n### Response:\n"
)
CHATML = "<|im_start|>system\n" + SYSTEM + "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
NEW_TOKEN, END = "<|order|>", "<|im_end|>"
BATCH = 4
UPPER_LAYERS = r".*layers\.(1[89]|2\d)\..*_proj"


def tickets(count, seed=1):
    """The answer is the currency and the order id, in a form that only the fine-tune knows."""
    rows = [ticket for ticket in make_tickets(4 * count, seed) if ticket["slices"] == ["lang:en", "id:short"]]
    return [(ticket["input"], "{currency}/{order_id}".format(**ticket["expected"])) for ticket in rows]


def write_data():
    def chat(asked, answer):
        turns = {"system": SYSTEM, "user": asked, "assistant": answer}
        return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}

    rows = tickets(96)
    write_lines(Path("chats.jsonl"), [chat(*row) for row in rows])
    write_lines(Path("tokens.jsonl"), [chat(asked, NEW_TOKEN + answer) for asked, answer in rows])
    write_lines(Path("alpaca.jsonl"), [{"instruction": asked, "input": "", "output": answer} for asked, answer in rows])
    write_lines(Path("text.jsonl"), [{"text": ALPACA.format(asked) + answer + END} for asked, answer in rows])
    write_lines(Path("served.jsonl"), [{"input": asked, "expected": answer} for asked, answer in tickets(96, seed=0)])


def once(write):
    @wraps(write)
    def unless_there(folder, *arguments, **options):
        if not Path(folder).exists():
            write(folder, *arguments, **options)
        return folder

    return unless_there


def load(name=SMALL_MODEL, **options):
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    return AutoModelForCausalLM.from_pretrained(name, **{"dtype": "float32"} | options)


def load_tokenizer(name=SMALL_MODEL):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name, padding_side="left")


def train(model, tokenizer, rate, saves, form=CHATML, lead=""):
    """`saves` names the folder for each step that is kept."""
    import torch

    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=rate)
    rows = tickets(max(saves) * BATCH)
    for step in range(1, max(saves) + 1):
        batch = rows[(step - 1) * BATCH : step * BATCH]
        answers = [lead + answer + END for _, answer in batch]
        texts = [form.format(asked) + answer for (asked, _), answer in zip(batch, answers, strict=True)]
        inputs, wanted = (tokenizer(part, padding=True, return_tensors="pt") for part in (texts, answers))
        labels = wanted.input_ids.masked_fill(wanted.attention_mask == 0, -100)
        logits = model(**inputs, logits_to_keep=labels.shape[1] + 1).logits[:, :-1]
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in saves:
            model.save_pretrained(saves[step])
            tokenizer.save_pretrained(saves[step])


def with_lora(model, **keys):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, **keys))


@once
def chat_lora(folder):
    """Also keeps an earlier step, as FOLDER-early."""
    train(with_lora(load(), target_modules=UPPER_LAYERS), load_tokenizer(), 2e-3, {16: f"{folder}-early", 24: folder})


@once
def alpaca_lora(folder):
    """Only the queries and values, which llama.cpp's layout makes the hardest to compare."""
    model = with_lora(load(), target_modules=r".*layers\.(1[89]|2\d)\..*[qv]_proj", use_rslora=True)
    train(model, load_tokenizer(), 2e-3, {24: folder}, ALPACA)


@once
def full_fine_tune(folder):
    """Also keeps an earlier step, as FOLDER-early."""
    train(load(), load_tokenizer(), 1e-4, {4: f"{folder}-early", 8: folder})


@once
def token_lora(folder):
    """Adds a token, and trains the embedding and the output layer for it."""
    model, tokenizer = load(), load_tokenizer()
    tokenizer.add_tokens([NEW_TOKEN], special_tokens=False)
    model.resize_token_embeddings(len(tokenizer))
    model = with_lora(model, target_modules=UPPER_LAYERS, modules_to_save=["embed_tokens", "lm_head"])
    train(model, tokenizer, 2e-3, {16: folder}, lead=NEW_TOKEN)


@once
def changed_adapter(folder, adapter, without=(), **keys):
    """A copy with other keys in its config, or without some of the layers that it saved whole."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(adapter, folder)
    config, weights = Path(folder, "adapter_config.json"), Path(folder, "adapter_model.safetensors")
    own = json.loads(config.read_text())
    own["modules_to_save"] = [name for name in own["modules_to_save"] or () if name not in without] or None
    config.write_text(json.dumps(own | keys))
    tensors = load_file(Path(adapter, weights.name))
    save_file({name: tensor for name, tensor in tensors.items() if not set(name.split(".")) & set(without)}, weights)


@once
def merged(folder, adapter, base=SMALL_MODEL, tied=None, four_bits=False, dtype="float32"):
    """PEFT's own merge. `tied` saves the embedding as the output layer too."""
    import peft
    from transformers import BitsAndBytesConfig

    quantized = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")}
    model, tokenizer = load(base, dtype=dtype, **quantized if four_bits else {}), load_tokenizer(adapter)
    model.resize_token_embeddings(len(tokenizer))
    model = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload()
    if four_bits:
        model, state = load(base), model.dequantize().state_dict()
        model.load_state_dict(state)
    if tied:
        model.lm_head.weight = model.model.embed_tokens.weight
    model.config.tie_word_embeddings = model.lm_head.weight is model.model.embed_tokens.weight
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
