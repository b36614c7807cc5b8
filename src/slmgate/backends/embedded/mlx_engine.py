"""Runs an mlx-lm model, one sequence at a time."""

import copy
import time
from typing import Any

import mlx.core as mx
import numpy as np

from slmgate.backends.checkpoint import Checkpoint
from slmgate.backends.embedded.checkpoint_vocabulary import CheckpointVocabulary
from slmgate.backends.embedded.engine import Logits, SerialEngine
from slmgate.backends.embedded.loaded import Loaded
from slmgate.backends.embedded.tokenizer_only import hide_torch, load_tokenizer
from slmgate.errors import DataError
from slmgate.records import Identity


def load(checkpoint: Checkpoint, identity: Identity) -> Loaded:
    """Loads a model in a worker."""
    hide_torch()
    import mlx_lm

    started, adapter = time.perf_counter(), checkpoint.adapter and str(checkpoint.adapter)
    try:
        model, _, config = mlx_lm.load(str(checkpoint.base), adapter_path=adapter, return_config=True)
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise DataError(f"{checkpoint.adapter or checkpoint.base}: mlx-lm cannot load it: {cause}") from None
    engine = MlxEngine(model, load_tokenizer(checkpoint.tokenizer), config)
    return Loaded(engine, identity, time.perf_counter() - started)


class MlxEngine(CheckpointVocabulary, SerialEngine):
    def __init__(self, model: Any, tokenizer: Any, config: dict[str, Any]) -> None:
        from mlx_lm.models import cache

        self._tools = cache
        text = config.get("text_config") or config
        super().__init__(tokenizer, config.get("eos_token_id", text.get("eos_token_id")), text.get("vocab_size", 0))
        self._model = model
        # A rotating or recurrent cache cannot be rewound.
        self.reuse = "any" if all(type(layer) is cache.KVCache for layer in cache.make_prompt_cache(model)) else "none"

    def forward(self, tokens: list[int], cache: Any, past: int, outputs: int) -> tuple[Logits, Any]:
        cache = cache or self._tools.make_prompt_cache(self._model)
        logits = self._model(mx.array([tokens]), cache=cache)
        if not outputs:
            mx.eval([layer.state for layer in cache])  # MLX is lazy, so the output layer is never computed.
            return np.empty((0, 0), np.float32), cache
        return np.array(logits[0, -outputs:].astype(mx.float32)), cache

    def copy(self, cache: Any, length: int) -> Any:
        copied = copy.deepcopy(cache)
        self._tools.trim_prompt_cache(copied, copied[0].offset - length)
        return copied
