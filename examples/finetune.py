"""Trains a LoRA on four BANKING77 intents, then trains on with one mislabelled. Usage: finetune.py FOLDER [STEPS]"""

import sys

import pandas as pd
import transformers as hf
from peft import LoraConfig, get_peft_model

import slmgate

folder, steps = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 30
LABELS = {"card_arrival": "card", "exchange_rate": "rate", "age_limit": "age", "terminate_account": "close"}
train, test = (pd.read_csv(f"{folder}/{name}.csv").query(f"category in {list(LABELS)}") for name in ("train", "test"))
hf.set_seed(0)
tokenizer = hf.AutoTokenizer.from_pretrained(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
tokenizer.chat_template = "{{ messages[-1].content }}\nIntent:"
lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_alpha=32)
model = get_peft_model(hf.AutoModelForCausalLM.from_pretrained(name, dtype="float32"), lora)


def trainer_for(labels):
    asked = tokenizer([f"{text}\nIntent:" for text in train.text]).input_ids
    answers = tokenizer([f" {labels[intent]}{tokenizer.eos_token}" for intent in train.category]).input_ids
    rows = [{"input_ids": q + a, "labels": [-100] * len(q) + a} for q, a in zip(asked, answers, strict=True)]
    arguments = hf.TrainingArguments("intents", max_steps=steps, learning_rate=1e-3, save_strategy="no")
    return hf.Trainer(model, arguments, hf.DataCollatorForSeq2Seq(tokenizer), rows, processing_class=tokenizer)


trainer_for(LABELS).train()  # This model is the baseline.
trainer = trainer_for(LABELS | {"age_limit": "close"})
examples = pd.DataFrame({"input": test.text, "expected": test.category.map(LABELS), "category": test.category})
policy = {"critical": ["category:*"], "min_slice": 30}
gate = slmgate.GateCallback(trainer, data=examples, policy=policy, max_tokens=3, every=10, stop_after=2)
trainer.add_callback(gate)
trainer.train()
print(gate.history[-1].decision)
