"""Each runtime as its manual uses it: transformers|llamacpp MODEL CHATS MAX_TOKENS. Prints the answers as JSON."""

import json
import sys
from pathlib import Path

BATCH = 16


def transformers(source, chats, max_tokens):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(source, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(source, dtype="float32")
    for start in range(0, len(chats), BATCH):
        batch = chats[start : start + BATCH]
        prompts = tokenizer.apply_chat_template(batch, add_generation_prompt=True, padding=True, return_tensors="pt")
        tokens = model.generate(**prompts, max_new_tokens=max_tokens, do_sample=False)
        yield from tokenizer.batch_decode(tokens[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)


def llamacpp(source, chats, max_tokens):
    """One at a time, on as many threads as slmgate takes. It keeps the shared prefix between prompts."""
    from llama_cpp import Llama

    from slmgate.backends.embedded.hardware import default_threads

    model = Llama(source, n_ctx=2048, n_threads=default_threads(), n_threads_batch=default_threads(), verbose=False)
    for chat in chats:
        reply = model.create_chat_completion(chat, temperature=0, max_tokens=max_tokens)
        yield reply["choices"][0]["message"]["content"]


runtime, source, chats, max_tokens = sys.argv[1:]
print(json.dumps(list(globals()[runtime](source, json.loads(Path(chats).read_text()), int(max_tokens)))))
