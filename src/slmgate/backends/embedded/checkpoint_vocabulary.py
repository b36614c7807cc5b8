"""A transformers tokenizer as a vocabulary."""

from typing import Any


class CheckpointVocabulary:
    """The tokens of a checkpoint.

    Args:
        tokenizer: The checkpoint's tokenizer.
        ends: The `eos_token_id` of its generation config.
        logits_width: How many logits the model gives, if that is more than the tokenizer has tokens.
    """

    def __init__(self, tokenizer: Any, ends: int | list[int] | None, logits_width: int = 0) -> None:
        self._tokenizer = tokenizer
        self._logits_width = logits_width
        self.bos_token: int | None = tokenizer.bos_token_id
        self.adds_bos: bool = tokenizer.encode("a")[0] == self.bos_token
        stops = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
        self.stop_tokens: set[int] = {token for token in stops if token is not None}
        self.special_tokens: dict[str, str] = dict(tokenizer.special_tokens_map)

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def grammar_tokenizer(self) -> Any:
        from llguidance.hf import from_tokenizer

        return from_tokenizer(self._tokenizer, max(len(self._tokenizer), self._logits_width), sorted(self.stop_tokens))


class ModelVocabulary(CheckpointVocabulary):
    """The vocabulary of a transformers model that is loaded."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        width = getattr(model.get_output_embeddings(), "out_features", 0)
        super().__init__(tokenizer, model.generation_config.eos_token_id, width)
        self._model = model
