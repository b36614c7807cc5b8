"""Each runtime as its manual uses it: transformers|generate_batch|llamacpp|llama_server MODEL CHATS MAX_TOKENS.

Prints the answers as JSON, with the seconds that they took once the model was loaded.
"""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from urllib.request import urlopen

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


def generate_batch(source):
    """transformers' continuous batching, which shares whole pages of a common prefix."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

    tokenizer = AutoTokenizer.from_pretrained(source)
    model = AutoModelForCausalLM.from_pretrained(source, dtype="float32", attn_implementation="sdpa")

    def answer(chats, max_tokens):
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        greedy = GenerationConfig(max_new_tokens=max_tokens, do_sample=False, eos_token_id=tokenizer.eos_token_id)
        pages = ContinuousBatchingConfig(page_size=32, num_blocks=512, max_batch_tokens=256)
        for output in model.generate_batch(prompts, greedy, pages).values():
            yield tokenizer.decode([token for token in output.generated_tokens if token != tokenizer.eos_token_id])

    return answer


def llama_server(source):
    """Its best case: each group of prompts with a common start has a slot of its own, and all slots run at once."""
    from slmgate.backends.embedded.backend import default_threads

    def answer(chats, max_tokens):
        groups = [list(group) for _, group in groupby(chats, key=lambda chat: chat[0]["content"][:100])]
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        flags = f"-np {len(groups)} -c {2048 * len(groups)} -t {default_threads()} --offline --no-warmup"
        command = [os.environ["LLAMA_SERVER"], "-m", source, "--host", "127.0.0.1", "--port", str(port), *flags.split()]

        def ask(slot):
            for chat in groups[slot]:
                body = {"messages": chat, "temperature": 0, "max_tokens": max_tokens, "id_slot": slot}
                with urlopen(f"http://127.0.0.1:{port}/v1/chat/completions", json.dumps(body).encode()) as reply:
                    yield json.load(reply)["choices"][0]["message"]["content"]

        with subprocess.Popen(command, stdout=sys.stderr) as server, ThreadPoolExecutor(len(groups)) as clients:
            try:
                _wait_until_healthy(server, port)
                for answers in clients.map(list, map(ask, range(len(groups)))):
                    yield from answers
            finally:
                server.terminate()

    return answer


def _wait_until_healthy(server, port):
    while server.poll() is None:
        with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
            return
        time.sleep(0.02)


def llamacpp(source):
    """One at a time, on as many threads as slmgate takes. It keeps what a prompt shares with the one before."""
    from llama_cpp import Llama

    from slmgate.backends.embedded.backend import default_threads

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
