"""A runner for the `command` backend, here around llama-cpp-python: python runner.py MODEL.gguf

docs/servers.md has the protocol. Put your own runtime in the place of `Llama`.
"""

import hashlib
import json
import resource
import sys
import time
from pathlib import Path

import llama_cpp
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

CONTEXT = 2048


def say(**line):
    print(json.dumps(line), flush=True)


def answer(model, template, request):
    started = time.perf_counter()
    prompt = template(messages=request["messages"]).prompt
    tokens = model.tokenize(prompt.encode(), special=True)
    reply = {"prompt": prompt, "prompt_token_ids": tokens, "prompt_tokens": len(tokens)}
    if len(tokens) >= CONTEXT:
        return reply | {"finish_reason": "context_overflow"}
    if request["cold"]:
        model.reset()
    written, times, ended = [], [], False
    for token in model.generate(tokens, temp=0, repeat_penalty=1):
        times.append(time.perf_counter() - started)
        if ended := token == model.token_eos():
            break
        written.append(token)
        if len(written) >= min(request["max_tokens"], CONTEXT - len(tokens)):
            break
    return reply | {
        "text": model.detokenize(written).decode(errors="replace"),
        "finish_reason": "stop" if ended else "length",
        "completion_tokens": len(times),
        "first_token_seconds": times[0],
        "last_token_seconds": times[-1],
        "peak_memory_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,  # Linux counts in KiB.
    }


def main(path):
    model = llama_cpp.Llama(str(path), n_ctx=CONTEXT, verbose=False)
    text = model.metadata["tokenizer.chat_template"]
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    say(
        slmgate=1,
        runtime={"llama-cpp-python": llama_cpp.__version__},
        weights_sha256=sha256,
        settings={"threads": model.n_threads},
        chat_template=text,
        context=CONTEXT,
        file_bytes=path.stat().st_size,
        bos_token_id=model.token_bos(),
        supports=["cold"],
    )
    # The tokenizer adds the BOS, so the template gets none.
    template = Jinja2ChatFormatter(text, model.detokenize([model.token_eos()], special=True).decode(), bos_token="")
    for line in sys.stdin:
        request = json.loads(line)
        say(id=request["id"], **answer(model, template, request))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
