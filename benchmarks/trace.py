"""Plants six faults, one at a time, in a real chain from a LoRA of the small model, and asks `trace` for each.

python -m benchmarks.trace [FOLDER [CASE...]] keeps its models and its store in FOLDER, so a second run is quick.
It needs llama-server and Ollama on the PATH.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import yaml

import slmgate
from benchmarks.tools import row, table, write_lines
from slmgate.backends.checkpoint import Checkpoint
from slmgate.backends.hub import locate
from slmgate.data.tickets import make_tickets
from slmgate.settings import Place

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "Log the ticket."
EXAMPLES, STEPS, BATCH = 24, 24, 4
OTHER_TEMPLATE = "{% for m in messages %}### {{ m.role }}:\n{{ m.content }}\n\n{% endfor %}### assistant:\n"
CHATML = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"


def tickets(count, seed):
    """The answer is the currency and the order id, in a form that only the fine-tune knows."""
    rows = [ticket for ticket in make_tickets(4 * count, seed) if ticket["slices"] == ["lang:en", "id:short"]]
    return [{"input": t["input"], "expected": "{currency}/{order_id}".format(**t["expected"])} for t in rows]


def train(folder):
    if Path(folder).exists():
        return
    import peft
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    base = locate(BASE, Place())
    tokenizer = AutoTokenizer.from_pretrained(base, padding_side="left")
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules=r".*layers\.(1[89]|2\d)\..*_proj")
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype="float32"), lora)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    rows = tickets(STEPS * BATCH, seed=1)
    for start in range(0, len(rows), BATCH):
        batch = rows[start : start + BATCH]
        chats = [[{"role": "system", "content": SYSTEM}, {"role": "user", "content": r["input"]}] for r in batch]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        answers = [r["expected"] + tokenizer.eos_token for r in batch]
        inputs = tokenizer([p + a for p, a in zip(prompts, answers, strict=True)], padding=True, return_tensors="pt")
        wanted = tokenizer(answers, padding=True, return_tensors="pt")
        labels = wanted.input_ids.masked_fill(wanted.attention_mask == 0, -100)
        logits = model(**inputs, logits_to_keep=labels.shape[1] + 1).logits[:, :-1]
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.peft_config["default"].base_model_name_or_path = BASE
    model.save_pretrained(folder, save_embedding_layers=False)


def build(source, name, quantization="F32", **options):
    slmgate.build(source, quantization=quantization, output=name, **options)
    return name


def exported(checkpoint):
    """The stages after a merged checkpoint."""
    full = build(checkpoint, f"{checkpoint}.F16.gguf", "F16")
    return [full, build(full, f"{checkpoint}.Q8_0.gguf", "Q8_0")]


def with_template(source, name, template):
    if not Path(name).exists():
        command = [sys.executable, "-m", "gguf.scripts.gguf_new_metadata", source, name, "--chat-template", template]
        subprocess.run(command, check=True, capture_output=True)
    return name


def with_stop_token(source, name, token, number):
    if not Path(name).exists():
        shutil.copytree(source, name)
        for file in ("config.json", "generation_config.json", "tokenizer_config.json"):
            change = {"eos_token": token} if file.startswith("tokenizer") else {"eos_token_id": number}
            Path(name, file).write_text(json.dumps(json.loads(Path(name, file).read_text()) | change))
    return name


def sound():
    return ["lora", build("lora", "merged", format="safetensors"), *exported("merged")]


def lost_adapter():
    return ["lora", build(BASE, "unmerged", format="safetensors"), *exported("unmerged")], "unmerged"


def wrong_stop_token():
    faulty = with_stop_token(sound()[1], "endless", "<|endoftext|>", 0)
    return ["lora", faulty, *exported(faulty)], faulty


def wrong_template():
    *before, full, _ = sound()
    faulty = with_template(full, "template.F16.gguf", OTHER_TEMPLATE)
    return [*before, faulty, build(faulty, "template.Q8_0.gguf", "Q8_0")], faulty


def doubled_bos():
    *before, last = sound()
    faulty = with_template(last, "bos.Q8_0.gguf", "{{ bos_token }}" + Checkpoint(Path("merged")).chat_template)
    return [*before, faulty], faulty


def harmful_quantization():
    """Ternary weights. They are meant for models that were trained for them."""
    *before, _ = sound()
    return [*before, build(before[-1], "merged.TQ2_0.gguf", "TQ2_0")], "merged.TQ2_0.gguf"


CASES = {
    "sound": lambda: ([*sound(), "server"], None),
    "lost-adapter": lost_adapter,
    "template": wrong_template,
    "double-bos": doubled_bos,
    "stop-token": wrong_stop_token,
    "quantization": harmful_quantization,
    "cut-prompts": lambda: ([*sound(), "cutting-server"], "cutting-server"),
}


def main(names):
    write_lines(Path("tickets.jsonl"), tickets(EXAMPLES, seed=0))
    Path("chatml.txt").write_text(CHATML)
    served = {"source": "merged.Q8_0.gguf"}
    cutting = {"backend": "ollama", "template": "chatml.txt", "context": 32, "extra_body": {"truncate": True}}
    config = {
        "models": {"server": served | {"backend": "llama-server"}, "cutting-server": served | cutting},
        "tasks": {"tickets": {"data": "tickets.jsonl", "system": SYSTEM, "decoding": {"max_tokens": 14}}},
        "device": {"noise_examples": 8},
    }
    Path("slmgate.yaml").write_text(yaml.safe_dump(config))
    train("lora")
    table("planted", "in", "first bad stage", "causes", "score before and after, %")
    for name in names or CASES:
        chain, planted = CASES[name]()
        found = slmgate.trace(*chain)
        stage = next((stage for stage in found.stages if stage.name == found.first_bad), found.stages[-1])
        scores = f"{stage.rows[0].baseline:.0%} to {stage.rows[0].candidate:.0%}".replace("%", "")
        row(name, planted or "-", found.first_bad or "none", ", ".join(c.kind for c in stage.causes) or "-", scores)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1] if sys.argv[1:] else scratch)
        folder.mkdir(exist_ok=True)
        with chdir(folder):
            main(sys.argv[2:])
