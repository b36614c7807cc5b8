"""A runner for the `command` backend that echoes, and misbehaves where a prompt tells it to."""

import json
import sys
import time
from pathlib import Path

print("Welcome to the phone!", flush=True)
print(Path("greeting.json").read_text(), flush=True)
for line in sys.stdin:
    request = json.loads(line)
    prompt = request["messages"][-1]["content"]
    with Path("asked.log").open("a") as log:
        print(prompt, file=log)
    print(line, end="", flush=True)
    if prompt == "crash":
        sys.exit("out of NPU memory")
    time.sleep({"hang": 600}.get(prompt, float(sys.argv[1])))
    reply = {"error": {"error": "busy"}, "nothing": {}, "number": {"text": 7}}.get(prompt, {"text": prompt})
    print(json.dumps({"id": request["id"], **reply}), flush=True)
