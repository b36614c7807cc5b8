"""Each runtime as its manual uses it: transformers|llamacpp MODEL CHATS MAX_TOKENS.

Prints the answers as JSON, with the seconds that they took once the model was loaded.
"""

import json
import sys
import time
from pathlib import Path

BATCH = 16


def transformers(source):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(source, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(source, dtype="float32")

    def answer(chats, max_tokens):
        for start in range(0, len(chats), BATCH):
            batch = chats[start : start + BATCH]
            inputs = tokenizer.apply_chat_template(batch, add_generation_prompt=True, padding=True, return_tensors="pt")
            tokens = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
            for row in tokens[:, inputs["input_ids"].shape[1] :].tolist():
                ending = {tokenizer.eos_token_id, tokenizer.pad_token_id}
                yield tokenizer.decode([token for token in row if token not in ending])

    return answer


def llamacpp(source):
    """One at a time, on as many threads as slmgate takes. It keeps what a prompt shares with the one before."""
    from llama_cpp import Llama

    from slmgate.backends.embedded.hardware import default_threads

    model = Llama(source, n_ctx=2048, n_threads=default_threads(), n_threads_batch=default_threads(), verbose=False)

    def answer(chats, max_tokens):
        for chat in chats:
            reply = model.create_chat_completion(chat, temperature=0, max_tokens=max_tokens)
            yield reply["choices"][0]["message"]["content"]

    return answer


runtime, source, chats, max_tokens = sys.argv[1:]
answer = globals()[runtime](source)
started, cpu = time.perf_counter(), time.process_time()
outputs = list(answer(json.loads(Path(chats).read_text()), int(max_tokens)))
print(json.dumps({"outputs": outputs, "seconds": time.perf_counter() - started, "cpu": time.process_time() - cpu}))
