"""A runner for the `command` backend around ExecuTorch. It needs `pip install executorch transformers`.

    python executorch_runner.py export CHECKPOINT FOLDER    writes FOLDER/model.pte for XNNPACK, and the tokenizer
    python executorch_runner.py run FOLDER                  answers slmgate's requests

docs/servers.md has the protocol. It decodes greedily, and runs on Linux.
"""

import hashlib
import json
import resource
import sys
import time
from importlib.metadata import version
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

CONTEXT = 512


def export(checkpoint, folder):
    """The program takes one token and its position, and keeps its cache inside."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower
    from transformers.integrations.executorch import convert_and_export_with_cache

    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32").eval()
    model.generation_config.save_pretrained(folder)
    AutoTokenizer.from_pretrained(checkpoint).save_pretrained(folder)
    model.generation_config = GenerationConfig(
        use_cache=True, cache_implementation="static", cache_config={"batch_size": 1, "max_cache_len": CONTEXT}
    )
    program = convert_and_export_with_cache(model)
    lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    (folder / "model.pte").write_bytes(lowered.to_executorch().buffer)


def say(**line):
    print(json.dumps(line), flush=True)


def answer(forward, tokenizer, stops, request):
    started = time.perf_counter()
    prompt = tokenizer.apply_chat_template(request["messages"], add_generation_prompt=True, tokenize=False)
    tokens = tokenizer.encode(prompt, add_special_tokens=False)
    reply = {"prompt": prompt, "prompt_token_ids": tokens, "prompt_tokens": len(tokens)}
    if len(tokens) >= CONTEXT:
        return reply | {"finish_reason": "context_overflow"}

    def next_token(token, position):
        return int(forward.execute([torch.tensor([[token]]), torch.tensor([position])])[0].argmax())

    for position, token in enumerate(tokens):
        token = next_token(token, position)
    written, times = [], [time.perf_counter() - started]
    while token not in stops:
        written.append(token)
        if len(written) >= min(request["max_tokens"], CONTEXT - len(tokens)):
            break
        token = next_token(token, len(tokens) + len(written) - 1)
        times.append(time.perf_counter() - started)
    return reply | {
        "text": tokenizer.decode(written),
        "finish_reason": "stop" if token in stops else "length",
        "completion_tokens": len(times),
        "first_token_seconds": times[0],
        "last_token_seconds": times[-1],
        "peak_memory_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,  # Linux counts in KiB.
    }


def run(folder):
    from executorch.runtime import Runtime

    path, tokenizer = folder / "model.pte", AutoTokenizer.from_pretrained(folder)
    program = Runtime.get().load_program(path)
    forward = program.load_method("forward")
    ends = GenerationConfig.from_pretrained(folder).eos_token_id
    stops = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    vocabulary = hashlib.sha256((folder / "tokenizer.json").read_bytes()).hexdigest()
    say(
        slmgate=1,
        runtime={"executorch": version("executorch")},
        weights_sha256=sha256,
        settings={"tokenizer_sha256": vocabulary, "stop_tokens": sorted(stops)},
        chat_template=tokenizer.chat_template,
        context=CONTEXT,
        file_bytes=path.stat().st_size,
        bos_token_id=tokenizer.bos_token_id,
        stop_token_ids=sorted(stops),
        supports=["cold"],  # Every request starts at position 0, so each one is cold.
    )
    for line in sys.stdin:
        request = json.loads(line)
        say(id=request["id"], **answer(forward, tokenizer, stops, request))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["export", checkpoint, folder]:
            export(checkpoint, Path(folder))
        case ["run", folder]:
            run(Path(folder))
        case _:
            sys.exit(__doc__)
