"""Whether a judge is from the same model family as the model that it judges."""

import re
from collections.abc import Iterable

from slmgate.records import Identity

_FAMILIES = re.compile(
    r"(?<![a-z])(?:tiny|code)?(llama(?![-._]?(?:cpp|server))|qwen|gemma|mistral|phi(?![a-z])|smollm|granite|olmo|falcon"
    r"|deepseek|gpt|claude|gemini|glm|internlm|minicpm|lfm|exaone|nemotron|stablelm|pythia)"
)
_OTHER_NAMES = re.compile(r"mixtral|ministral|codestral|magistral")


def kinship(judge: Identity, judge_names: Iterable[str], other: Identity, other_names: Iterable[str]) -> str | None:
    """The evidence that the two share a family. A fine-tune keeps its base's tokenizer and template even if renamed."""
    shared = {"weights_sha256": "weights", "tokenizer_sha256": "tokenizer", "chat_template": "chat template"}
    for field, part in shared.items():
        if getattr(judge, field) and getattr(judge, field) == getattr(other, field):
            return f"they have the same {part}"
    families = _families(judge_names) & _families(other_names)
    return f"both are named {min(families)}" if families else None


def _families(names: Iterable[str]) -> set[str]:
    last_parts = (re.split(r"[/\\]", name.lower().rstrip("/"))[-1] for name in names)
    return {family for part in last_parts for family in _FAMILIES.findall(_OTHER_NAMES.sub("mistral", part))}
