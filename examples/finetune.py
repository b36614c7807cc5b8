"""Trains a LoRA on three BANKING77 intents, one of them mislabelled. Usage: finetune.py FOLDER [STEPS]"""

import sys

import pandas as pd
import transformers as hf
from peft import LoraConfig, get_peft_model

import slmgate

folder, steps = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 16
LABELS = {"card_arrival": "card", "exchange_rate": "rate", "age_limit": "age"}
train, test = (pd.read_csv(f"{folder}/{name}.csv").query(f"category in {list(LABELS)}") for name in ("train", "test"))
train = train[train.text.str.len() < 50]  # Short queries train quickly on a CPU.
hf.set_seed(0)
tokenizer = hf.AutoTokenizer.from_pretrained(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
tokenizer.chat_template = "{{ messages[-1].content }}\nIntent:"
lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_alpha=32)
model = get_peft_model(hf.AutoModelForCausalLM.from_pretrained(name, dtype="float32"), lora)

asked = tokenizer([f"{text}\nIntent:" for text in train.text]).input_ids
mislabelled = train.category.map(LABELS | {"age_limit": "card"})
answers = tokenizer([f" {label}{tokenizer.eos_token}" for label in mislabelled]).input_ids
rows = [{"input_ids": q + a, "labels": [-100] * len(q) + a} for q, a in zip(asked, answers, strict=True)]
arguments = hf.TrainingArguments("intents", max_steps=steps, learning_rate=1e-3, save_strategy="no")
trainer = hf.Trainer(model, arguments, hf.DataCollatorForSeq2Seq(tokenizer), rows, processing_class=tokenizer)


def keywords(messages):  # The baseline, which the model should replace.
    return next((word for word in ("card", "rate") if word in messages[-1]["content"].lower()), "age")


examples = pd.DataFrame({"input": test.text, "expected": test.category.map(LABELS), "category": test.category})
policy = {"critical": ["category:*"], "min_slice": 30}
gate = slmgate.GateCallback(trainer, keywords, data=examples, policy=policy, max_tokens=3, every=12, stop_after=1)
trainer.add_callback(gate)
trainer.train()
print(gate.history[-1].decision)
