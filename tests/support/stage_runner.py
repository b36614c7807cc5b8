"""A runner for the `command` backend that stands for one stage of a chain. Its argument is a JSON file of faults.

It answers "q N" with "a N", and its tokens are the prompt's bytes.
"""

import hashlib
import json
import sys
from pathlib import Path

faults = json.loads(Path(sys.argv[1]).read_text())
greeting = {
    "slmgate": 1,
    "runtime": {"stage": "1"},
    "weights_sha256": hashlib.sha256(faults.get("weights", sys.argv[1]).encode()).hexdigest(),
    "settings": faults,
    "bits_per_weight": faults.get("bits", 16),
    "bos_token_id": 1,
    "stop_token_ids": faults.get("stops"),
}
print(json.dumps(greeting), flush=True)
for line in sys.stdin:
    request = json.loads(line)
    question = request["messages"][-1]["content"]
    with Path("asked.log").open("a") as log:
        print(sys.argv[1], file=log)
    number, prompt = int(question.split()[1]), faults.get("template", "<user>{}\x02").format(question)
    tokens = [1] * faults.get("bos", 1) + [byte + faults.get("shift", 0) for byte in prompt.encode()]
    read = min(len(tokens), faults.get("context", len(tokens)))
    wrong = number < faults.get("wrong", 0) or read < len(tokens)
    text = ("no" if wrong else f"a {number}") + faults.get("ending", "")
    reply = {"text": text, "prompt": prompt, "prompt_token_ids": tokens, "prompt_tokens": read}
    print(json.dumps({"id": request["id"], **reply}), flush=True)
