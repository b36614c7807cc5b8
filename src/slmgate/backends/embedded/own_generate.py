"""Runs a transformers model through its own `generate`, with none of slmgate's caching."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from slmgate.backends.embedded.batching import AnyWork
from slmgate.backends.embedded.checkpoint_vocabulary import ModelVocabulary
from slmgate.backends.embedded.engine import BATCH_CACHE_TOKENS
from slmgate.backends.embedded.loaded import Decoder
from slmgate.backends.embedded.work import Generating, Work
from slmgate.records import Identity, Request

# The task sets these, whatever the checkpoint's generation config says.
_ONE_GREEDY_ANSWER = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}
# These make `generate` decode as the other engines do.
_NO_PENALTIES = {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "min_length": 0}
_LOGIT_ROWS = 256


class OwnGenerate(Decoder):
    """Sampling, grammars and stops are slmgate's. With `engine: generate`, the checkpoint's penalties apply."""

    def __init__(self, model: Any, tokenizer: Any, identity: Identity, load_seconds: float) -> None:
        super().__init__(ModelVocabulary(model, tokenizer), identity, load_seconds)
        self._model = model
        self._is_seq2seq: bool = model.config.is_encoder_decoder
        self._padding: int = tokenizer.pad_token_id or 0
        self._options = _ONE_GREEDY_ANSWER | ({} if identity.settings.get("engine") == "generate" else _NO_PENALTIES)
        # An encoder's input ends in the tokenizer's end token.
        adds_eos = self._is_seq2seq and tokenizer.encode("a")[-1] == tokenizer.eos_token_id
        self._suffix: list[int] = [tokenizer.eos_token_id] if adds_eos else []

    def method(self) -> str:
        return "through its own `generate`, " + ("in batches" if self._is_seq2seq else "one sequence at a time")

    def _room(self, request: Request, prompt_tokens: int) -> int:
        if not self._is_seq2seq:
            return super()._room(request, prompt_tokens)
        fits = prompt_tokens + len(self._suffix) <= self._context
        return min(request.decoding.max_tokens, self._context) if fits else 0

    def _run(self, works: Sequence[AnyWork], concurrency: int, *, cold: bool = False) -> Iterator[AnyWork]:
        waiting = sorted(works, key=lambda work: len(work.tokens))
        while waiting:
            size = min(concurrency, BATCH_CACHE_TOKENS // len(waiting[-1].tokens) or 1) if self._is_seq2seq else 1
            batch, waiting = waiting[-size:], waiting[:-size]
            with torch.no_grad():
                if answers := [work for work in batch if isinstance(work, Generating)]:
                    self._generate(answers)
                else:
                    for work in batch:
                        self._score(work)
            yield from batch

    def _generate(self, works: Sequence[Generating]) -> None:
        def choose(_: Any, scores: Any) -> Any:
            """Leaves only the token that the request's own sampler picks."""
            chosen = torch.full_like(scores, -torch.inf)
            for row, work in enumerate(works):
                if not work.completion.finish_reason:
                    work.completion.extend(scores[row].float().cpu().numpy())
                    work.first_token_at = work.first_token_at or time.perf_counter()
                chosen[row, work.completion.tokens[-1]] = 0
            return chosen

        def finished(tokens: Any, *_: Any, **__: Any) -> Any:
            return torch.tensor([bool(work.completion.finish_reason) for work in works], device=tokens.device)

        for work in works:
            work.started = time.perf_counter()
        self._model.generate(
            **self._inputs([work.tokens for work in works]),
            max_new_tokens=max(work.completion.room for work in works),
            logits_processor=[choose],
            stopping_criteria=[finished],
            pad_token_id=self._padding,
            use_cache=True,
            **self._options,
        )

    def _score(self, work: Work) -> None:
        if self._is_seq2seq:
            start = self._model.generation_config.decoder_start_token_id
            answer = torch.tensor([[start, *work.tokens[work.first_output + 1 :]]], device=self._model.device)
            inputs = self._inputs([work.tokens[: work.first_output + 1]]) | {"decoder_input_ids": answer}
        else:
            inputs = self._inputs([work.tokens])
        logits = self._model(**inputs, use_cache=False).logits[0, work.first_output - len(work.tokens) :]
        for row in range(0, len(logits), _LOGIT_ROWS):
            work.read(logits[row : row + _LOGIT_ROWS].float().cpu().numpy(), work.first_output + row)

    def _inputs(self, prompts: Sequence[list[int]]) -> dict[str, Any]:
        """Pads on the right, which suits an encoder. A decoder-only model gets one prompt at a time."""
        rows = [torch.tensor([*prompt, *self._suffix], device=self._model.device) for prompt in prompts]
        return {
            "input_ids": torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=self._padding),
            "attention_mask": torch.nn.utils.rnn.pad_sequence(list(map(torch.ones_like, rows)), batch_first=True),
        }
