"""A request's parameters, adapted to what one server accepts. It is learnt from the server's own error messages."""

import re
from collections.abc import Mapping
from typing import Any

# Leaving one of these out can change the answer, so each is recorded with it.
RECORDED = ("seed", "strict", "temperature")

_DISPENSABLE: list[str] = ["logprobs", "stop", "seed", "temperature"]  # The least missed comes first.
_DECODING = {"max_tokens", "num_predict", "temperature", "top_p", "frequency_penalty", "presence_penalty", "seed"}
_REFUSAL = re.compile(
    r"unsupported|not support|no longer support|unknown|unrecogni[sz]ed|unexpected|deprecated|extra.(inputs|forbidden)"
    r"|not (permitted|allowed|enabled)|only .{0,20}(default|allowed|supported)|may only be",
    re.IGNORECASE,
)


class Accepted:
    """What a server has refused so far.

    Args:
        neutral: The parameters that are sent only to switch something off, each with the value that does so.
        fixed: The keys that the user set in `extra_body`. They are never left out.
    """

    def __init__(self, neutral: Mapping[str, Any], fixed: Mapping[str, Any]) -> None:
        self._neutral = {"top_p": 1.0, "frequency_penalty": 0, "presence_penalty": 0, **neutral}
        self._fixed = set(fixed)
        self._refused: set[str] = set()

    def adapt(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """Leaves out what the server refuses. A sampling setting that the task has switched on always stays."""
        if not self._refused:
            return dict(parameters)
        kept = {
            key: value
            for key, value in parameters.items()
            if key not in self._refused or (key in self._neutral and value != self._neutral[key])
        }
        if "max_tokens" in self._refused:
            kept["max_completion_tokens"] = parameters["max_tokens"]
        return kept

    def learn(self, message: str, sent: Mapping[str, Any]) -> bool:
        """Reads an error message, and returns whether the request is worth sending again in another form.

        A message may quote more keys than it refuses, so the changes that cost least are tried first.
        """
        named = [key for key in sent if key not in self._fixed and _names(message, key)]
        refused = [key for key in named if key in self._neutral and sent[key] == self._neutral[key]]
        if not refused and "max_tokens" in sent and "max_completion_tokens" in message and _REFUSAL.search(message):
            refused = ["max_tokens"]
        if not refused and "strict" in sent and re.search(r"invalid schema|\bstrict\b", message, re.IGNORECASE):
            refused = ["strict"]
        if not refused and _REFUSAL.search(message):
            refused = [key for key in _DISPENSABLE if key in named][:1]
        self._refused.update(refused)
        return bool(refused)


def overridden(extra_body: Mapping[str, Any]) -> list[str]:
    """The task's decoding settings that `extra_body` replaces."""
    keys = {*extra_body, *(extra_body.get("options") or ())}
    return sorted(keys & _DECODING)


def merged(body: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The body with the changes applied as a JSON merge patch: objects are merged, and null deletes a key."""
    result = dict(body)
    for key, value in changes.items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, dict) and isinstance(result.get(key), dict):
            result[key] = merged(result[key], value)
        else:
            result[key] = value
    return result


def _names(message: str, key: str) -> bool:
    """Providers write a key in snake case or camel case. Gemini says only "Penalty" for both penalties."""
    spelling = key.replace("_", "_?")
    if key in ("frequency_penalty", "presence_penalty"):
        spelling += "|penalty"
    return bool(re.search(rf"(?<!\w)(?:{spelling})(?!\w)", message, re.IGNORECASE))
