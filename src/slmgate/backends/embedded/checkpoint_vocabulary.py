"""A transformers tokenizer as a vocabulary."""

from typing import Any


class CheckpointVocabulary:
    def __init__(self, tokenizer: Any, ends: int | list[int] | None) -> None:
        """`ends` is the `eos_token_id` of the checkpoint's generation config."""
        self._tokenizer = tokenizer
        self.bos_token: int | None = tokenizer.bos_token_id
        self.adds_bos: bool = tokenizer.encode("a")[0] == self.bos_token
        stops = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
        self.stop_tokens: set[int] = {token for token in stops if token is not None}
        self.special_tokens: dict[str, str] = dict(tokenizer.special_tokens_map)

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))
