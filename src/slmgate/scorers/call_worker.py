"""Runs one tool call, read from stdin, and writes the result to stdout. It does not import slmgate."""

import dataclasses
import inspect
import json
import math
import os
import resource
import runpy
import sys
from contextlib import suppress
from typing import Any

MAX_FILE_BYTES = 16 * 2**20


def limit(seconds: float, memory_mb: int) -> None:
    bounds = {
        resource.RLIMIT_AS: memory_mb * 2**20,
        resource.RLIMIT_CPU: math.ceil(seconds) + 2,
        resource.RLIMIT_FSIZE: MAX_FILE_BYTES,
        resource.RLIMIT_CORE: 0,
    }
    for kind, bound in bounds.items():
        with suppress(ValueError):  # A lower limit is already set, or the OS has no such limit.
            resource.setrlimit(kind, (bound, bound))


def call(file: str, name: str, arguments: dict[str, Any], state: dict[str, Any]) -> Any:
    functions = runpy.run_path(file)
    if not name:
        return None
    identifier = name.replace(".", "_").replace("-", "_")
    if identifier not in functions:
        raise NameError(f"{file} has no function {identifier}")
    function = functions[identifier]
    with suppress(ValueError):  # Some built-in functions have no signature.
        if "_state" in inspect.signature(function).parameters:
            arguments = arguments | {"_state": state}
    return function(**arguments)


def plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def main() -> None:
    order = json.load(sys.stdin)
    limit(order["seconds"], order["memory_mb"])
    with os.fdopen(os.dup(1), "w") as reply:
        os.dup2(2, 1)  # What the function prints is not its result.
        try:
            result = call(order["file"], order["name"], order["arguments"], order["state"])
            reply.write(json.dumps({"result": result, "state": order["state"]}, default=plain, allow_nan=False))
        except BaseException as error:
            reply.write(json.dumps({"error": f"{type(error).__name__}: {error}"[:300].rstrip(": ")}))


if __name__ == "__main__":
    main()
