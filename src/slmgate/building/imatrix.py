"""An importance matrix: for each weight matrix, how large each of its inputs is on the team's own texts.

llama-cpp-python does not ship llama-imatrix, so this watches the same multiplications through llama.cpp's callback,
and writes the same file.
"""

import ctypes
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from slmgate.backends.embedded.backend import default_threads
from slmgate.backends.embedded.process import run_in_worker
from slmgate.errors import BackendError
from slmgate.files.writing import replacing
from slmgate.progress import log

_CHUNK_TOKENS, _MOST_TOKENS = 512, 16_384


def make_imatrix(model: Path, texts: Sequence[str], target: Path) -> None:
    """Writes the importance matrix of an unquantized GGUF. It reads the texts in order, up to a limit of tokens."""
    log.info("Making an importance matrix.")
    with replacing(target) as draft:
        run_in_worker("Making an importance matrix", collect, model, list(texts), draft)


class _Tensor(ctypes.Structure):
    """ggml's `struct ggml_tensor`, up to its name."""


_Tensor._fields_ = [
    ("type", ctypes.c_int),
    ("buffer", ctypes.c_void_p),
    ("sizes", ctypes.c_int64 * 4),
    ("strides", ctypes.c_size_t * 4),
    ("op", ctypes.c_int),
    ("op_params", ctypes.c_int32 * 16),
    ("flags", ctypes.c_int32),
    ("sources", ctypes.POINTER(_Tensor) * 10),
    ("view_source", ctypes.c_void_p),
    ("view_offset", ctypes.c_size_t),
    ("data", ctypes.c_void_p),
    ("name", ctypes.c_char * 64),
]


class _Collector:
    def __init__(self, ggml: Any) -> None:
        self.sums: dict[str, Any] = {}
        self.counts: Counter[str] = Counter()
        self._ggml = ggml
        ggml.ggml_op_desc.restype, ggml.ggml_get_name.restype = ctypes.c_char_p, ctypes.c_void_p

    def __call__(self, address: int, asking: bool, _: object) -> bool:
        """llama.cpp first asks whether a node is wanted, and calls again when it has computed it."""
        node = _Tensor.from_address(address)
        if asking:
            # With another layout of the struct, nothing is collected, and `collect` says so.
            known_layout = self._ggml.ggml_get_name(ctypes.byref(node)) == address + _Tensor.name.offset
            multiplies = known_layout and self._ggml.ggml_op_desc(ctypes.byref(node)) == b"MUL_MAT"
            return bool(multiplies and node.sources[0].contents.name.startswith(b"blk."))
        name, inputs = node.sources[0].contents.name.decode(), node.sources[1].contents
        if inputs.type == gguf.GGMLQuantizationType.F32:
            sizes, strides = inputs.sizes[::-1], inputs.strides[::-1]
            span = 4 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
            memory = memoryview((ctypes.c_char * span).from_address(inputs.data))
            values = np.ndarray(sizes, np.float32, memory, strides=strides)
            rows = values.reshape(-1, sizes[-1])
            self.sums[name] = self.sums.get(name, 0) + np.square(rows, dtype=np.float64).sum(axis=0)
            self.counts[name] += len(rows)
        return True


def collect(model_file: Path, texts: list[str], target: Path) -> None:
    """Runs in a worker, on the CPU, so that the tensors can be read."""
    import llama_cpp as llama

    llama.llama_backend_init()
    model_options, options = llama.llama_model_default_params(), llama.llama_context_default_params()
    model_options.n_gpu_layers = 0
    collector = _Collector(ctypes.CDLL(str(next(Path(llama.__file__).parent.glob("lib/*ggml-base*")))))
    options.cb_eval = callback = llama.ggml_backend_sched_eval_callback(collector)
    options.n_ctx = options.n_batch = options.n_ubatch = _CHUNK_TOKENS
    options.n_threads = options.n_threads_batch = default_threads()
    options.op_offload = False
    model = llama.llama_model_load_from_file(os.fsencode(model_file), model_options)
    if not (model and (context := llama.llama_init_from_model(model, options))):
        raise BackendError(f"{model_file}: llama.cpp cannot load it.")
    batch, chunks = llama.llama_batch_init(_CHUNK_TOKENS, 0, 1), _chunks(llama, model, texts)
    for chunk in chunks:
        batch.n_tokens = len(chunk)
        for at, token in enumerate(chunk):
            # The last layer is computed only for the tokens whose logits are asked for.
            batch.token[at], batch.pos[at], batch.n_seq_id[at], batch.seq_id[at][0] = token, at, 1, 0
            batch.logits[at] = True
        llama.llama_memory_clear(llama.llama_get_memory(context), True)
        if llama.llama_decode(context, batch):
            raise BackendError(f"{model_file}: llama.cpp could not run the texts for the importance matrix.")
    del callback
    if not collector.sums:
        raise BackendError(
            "This llama-cpp-python gave no importances. Make them with llama-imatrix, and use --imatrix."
        )
    _write(target, collector, len(chunks))


def _chunks(llama: Any, model: Any, texts: list[str]) -> list[list[int]]:
    vocabulary, room, chunks = llama.llama_model_get_vocab(model), _MOST_TOKENS, []
    for data in map(str.encode, texts):
        buffer = (llama.llama_token * (3 * len(data) + 8))()  # A space may become three byte tokens.
        tokens = buffer[: min(llama.llama_tokenize(vocabulary, data, len(data), buffer, len(buffer), True, True), room)]
        chunks += [tokens[start : start + _CHUNK_TOKENS] for start in range(0, len(tokens), _CHUNK_TOKENS)]
        room -= len(tokens)
    return chunks


def _write(target: Path, collector: _Collector, chunks: int) -> None:
    writer = gguf.GGUFWriter(target, "imatrix")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["slmgate"])
    writer.add_uint32("imatrix.chunk_count", chunks)
    writer.add_uint32("imatrix.chunk_size", _CHUNK_TOKENS)
    for name, sums in sorted(collector.sums.items()):
        writer.add_tensor(f"{name}.in_sum2", sums.astype(np.float32)[None])
        writer.add_tensor(f"{name}.counts", np.array([[collector.counts[name]]], np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
