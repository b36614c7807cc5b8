"""Finds the prompts that a server silently cut, from the token counts that it reports."""

from collections.abc import Iterable

from slmgate.backends.messages import text_of_part
from slmgate.records import Generation, Request

# No server's context is smaller, so a lower count is a placeholder.
_SMALLEST_CONTEXT = 32
# A word takes at least one token in all but a few tokenizers.
_FEWEST_TOKENS_A_WORD = 0.75
_WORDS_THAT_MUST_SHOW = 100


def count_words(request: Request) -> int | None:
    """The words of a prompt long enough to be cut. A template may drop the assistant's, so those do not count."""
    contents = [message.get("content") for message in request.messages if message.get("role") != "assistant"]
    words = sum(len(content.split()) if isinstance(content, str) else _words_in_parts(content) for content in contents)
    return words if words > _WORDS_THAT_MUST_SHOW else None


def _words_in_parts(content: object) -> int:
    return sum(len((text_of_part(part) or "").split()) for part in content) if isinstance(content, list) else 0


def describe_cuts(generations: Iterable[Generation]) -> str | None:
    """Says how many prompts were cut and gives the longest as an example, or returns None if none was."""
    counts = [
        (generation.prompt_words, generation.prompt_tokens or 0)
        for generation in generations
        if generation.prompt_words and generation.finish_reason != "context_overflow"
    ]
    counts = [(words, tokens) for words, tokens in counts if tokens >= _SMALLEST_CONTEXT]
    ceiling = max((tokens for _, tokens in counts), default=0)
    at_ceiling = [words for words, tokens in counts if tokens == ceiling]
    is_limit = len(at_ceiling) > 2 and max(at_ceiling) - min(at_ceiling) > max(_WORDS_THAT_MUST_SHOW, ceiling / 10)
    cut = [
        (words, tokens)
        for words, tokens in counts
        if tokens < _FEWEST_TOKENS_A_WORD * words or (is_limit and tokens == ceiling)
    ]
    if not cut:
        return None
    words, tokens = max(cut)
    prompts = "1 prompt" if len(cut) == 1 else f"{len(cut):,} prompts"
    return f"silently cut {prompts}. For example, {words:,} words were sent and {tokens:,} tokens were counted"
