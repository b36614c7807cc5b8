"""A real Trainer with a LoRA on a tiny random model."""

from support.tiny_models import tiny_model, tiny_tokenizer


def make_trainer(texts=("one text", "another text", "a third"), **arguments):
    import transformers
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.3)
    model = get_peft_model(tiny_model("llama"), lora)
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in tiny_tokenizer()(list(texts)).input_ids]
    defaults = {"max_steps": 6, "learning_rate": 1e-2, "logging_steps": 1, "per_device_train_batch_size": 2}
    defaults |= {"save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
    settings = transformers.TrainingArguments("out", **defaults | arguments)
    collator = transformers.DataCollatorForSeq2Seq(tiny_tokenizer())
    return transformers.Trainer(model, settings, collator, rows, rows, processing_class=tiny_tokenizer())
