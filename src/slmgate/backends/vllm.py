"""Checkpoints through vLLM's offline engine, AWQ and GPTQ ones included."""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta
from msgspec.structs import replace

from slmgate.backends.base import BackendSettings, Timing
from slmgate.backends.checkpoint import Checkpoint, find_checkpoint, read_json
from slmgate.backends.embedded.backend import (
    ENGINE_VERSION,
    Embedded,
    EmbeddedSettings,
    common_settings,
    find_gpu,
    versions,
    with_templates,
)
from slmgate.backends.embedded.prompter import JSON_LAYOUT, CheckpointVocabulary, Prompted, Prompter
from slmgate.backends.transformers import TORCH_GPU_PROBE
from slmgate.errors import ConfigError, MissingExtraError
from slmgate.files.digests import matching
from slmgate.records import Generation, Identity, Request
from slmgate.settings import Place

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_ENFORCED = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    # A scheduler in another process would start on whichever requests had reached it first.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
_UNLESS_SET = {"VLLM_LOGGING_LEVEL": "WARNING", "VLLM_CPU_KVCACHE_SPACE": "4", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
_PASSED_ON = (
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "tensor_parallel_size",
    "enable_prefix_caching",
    "enforce_eager",
    "gpu_memory_utilization",
    "trust_remote_code",
)

# Older AWQ and GPTQ tools write their settings beside config.json, and vLLM reads them there.
_QUANTIZATION_FILES = ("quant_config.json", "quantize_config.json", "hf_quant_config.json")
# The variables that choose vLLM's kernels. Its other variables hold paths, ports and keys.
_KERNEL_SWITCH = re.compile(r"VLLM_(BATCH_INVARIANT|DISABLED_KERNELS|FLOAT32_\w+|MARLIN_\w+|(ROCM_)?USE_\w+)")


def _load(checkpoint: Checkpoint, identity: Identity) -> LoadedVllm:
    settings = identity.settings
    os.environ.update(_UNLESS_SET | dict(os.environ) | _ENFORCED, OMP_NUM_THREADS=str(settings["threads"]))
    import torch
    from vllm import LLM

    started = time.perf_counter()
    torch.set_num_threads(settings["threads"])
    try:
        llm = LLM(
            str(checkpoint.base),
            max_model_len=settings["context"],
            max_num_seqs=settings["concurrency"],
            max_num_batched_tokens=max(settings["batch_tokens"], settings["concurrency"]),
            tokenizer_mode="hf",
            generation_config="vllm",
            structured_outputs_config={"backend": "guidance"},
            seed=0,
            **{name: settings[name] for name in _PASSED_ON},
        )
    except ValueError as error:
        raise ConfigError(
            f"{checkpoint.base}: vLLM cannot load it with these settings: {' '.join(str(error).split()):.600}"
        ) from None
    return LoadedVllm(llm, identity, time.perf_counter() - started)


class LoadedVllm(Prompter):
    """Works like `LLM.chat`, but queues all requests at once and yields each one as it finishes."""

    def __init__(self, llm: Any, identity: Identity, load_seconds: float) -> None:
        ends = llm.model_config.try_get_generation_config().get("eos_token_id")
        super().__init__(CheckpointVocabulary(llm.get_tokenizer(), ends), identity, load_seconds)
        self._llm = llm
        self._ids = map(str, count())

    def time(self, request: Request, cold: bool) -> Timing | None:
        if cold and not self._llm.reset_prefix_cache():
            return None
        started = time.perf_counter()
        if (job := self._job(0, request, self.render(request))) is None:
            return None
        steps = [(time.perf_counter() - started, output) for _, output in self._outputs([job], every_token=True)]
        (first, _), (last, output) = steps[0], steps[-1]
        return Timing(first, last, len(job.prompt), len(output.outputs[0].token_ids), output.num_cached_tokens)

    def _complete(self, jobs: Sequence[Prompted]) -> Iterator[tuple[Prompted, Generation]]:
        for job, output in self._outputs(jobs, every_token=False):
            answer = output.outputs[0]
            if answer.finish_reason in ("stop", "length"):
                generation = Generation(answer.text, answer.finish_reason, completion_tokens=len(answer.token_ids))
                yield job, replace(generation, logprobs=_logprobs(answer)) if job.request.logprobs else generation
            else:
                yield job, Generation.failure(f"vLLM ended it with {answer.finish_reason!r}")

    def _outputs(self, jobs: Sequence[Prompted], *, every_token: bool) -> Iterator[tuple[Prompted, Any]]:
        engine, queued = self._llm.llm_engine, {}
        try:
            for job, name in zip(jobs, self._ids, strict=False):
                self._queue(name, job, every_token)
                queued[name] = job
            while engine.has_unfinished_requests():
                for output in engine.step():
                    yield queued.pop(output.request_id) if output.finished else queued[output.request_id], output
        finally:
            engine.abort_request(list(queued))

    def _queue(self, name: str, job: Prompted, every_token: bool) -> None:
        from vllm.exceptions import VLLMValidationError
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        request, decoding = job.request, job.request.decoding
        try:
            sampling = SamplingParams(
                max_tokens=job.room,
                temperature=decoding.temperature,
                top_p=decoding.top_p,
                top_k=decoding.top_k,
                min_p=decoding.min_p,
                seed=request.seed,
                logprobs=0 if request.logprobs else None,
                repetition_penalty=self._penalty(request),
                presence_penalty=0.0,
                frequency_penalty=0.0,
                stop=list(decoding.stop),
                stop_token_ids=sorted(self._vocabulary.stop_tokens),
                # Some models mark a tool call or their reasoning with special tokens.
                skip_special_tokens=False,
                spaces_between_special_tokens=False,
                structured_outputs=_constraint(request),
                output_kind=RequestOutputKind.CUMULATIVE if every_token else RequestOutputKind.FINAL_ONLY,
            )
            self._llm.llm_engine.add_request(name, {"type": "token", "prompt_token_ids": job.prompt}, sampling)
        except (ValueError, VLLMValidationError) as error:
            raise ConfigError(f"vLLM refuses example {request.example!r}: {error}") from None


def _logprobs(answer: Any) -> list[float]:
    return [found[token].logprob for token, found in zip(answer.token_ids, answer.logprobs, strict=True)]


def _constraint(request: Request) -> Any:
    from vllm.sampling_params import StructuredOutputsParams

    if request.schema is not None:
        return StructuredOutputsParams(json={"x-guidance": JSON_LAYOUT, **request.schema})
    return None if request.grammar is None else StructuredOutputsParams(grammar=request.grammar)


class VllmSettings(EmbeddedSettings, frozen=True, kw_only=True):
    concurrency: Annotated[int, Meta(ge=1)] = 256
    batch_tokens: Annotated[int, Meta(ge=32)] = 8192
    max_model_len: Annotated[int, Meta(ge=2)] | None = None
    dtype: Literal["float32", "float16", "bfloat16"] | None = None
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    tensor_parallel_size: Annotated[int, Meta(ge=1)] = 1
    enable_prefix_caching: bool = True
    enforce_eager: bool = False
    gpu_memory_utilization: Annotated[float, Meta(gt=0, le=1)] = 0.9
    trust_remote_code: bool = False


class Vllm(Embedded):
    Settings: ClassVar[type[BackendSettings]] = VllmSettings
    loader = staticmethod(_load)
    settings: VllmSettings
    # vLLM builds a Python object for each token's probability, which is too slow for a whole vocabulary.
    log_probabilities = None  # type: ignore[assignment]
    likelihoods = None  # type: ignore[assignment]

    def __init__(self, settings: VllmSettings, place: Place) -> None:
        if len({settings.context, settings.max_model_len} - {None}) > 1:
            raise ConfigError(f"{place / 'max_model_len'}: it is another name for `context`. Set one of the two.")
        super().__init__(replace(settings, context=settings.context or settings.max_model_len), place)

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        checkpoint = find_checkpoint(self.settings.source, self.place, revision=self.settings.revision)
        if checkpoint.adapter:
            raise ConfigError(
                f"{self.place}: {self.settings.source} is an adapter. Merge it into its base for vLLM, "
                "or use the transformers backend."
            )
        return checkpoint

    @property
    def gpus(self) -> int:
        return self.settings.tensor_parallel_size

    def files(self) -> Checkpoint:
        return self._checkpoint

    def weight_files(self) -> list[Path]:
        return self._checkpoint.weight_files

    def pin(self) -> Identity:
        runtime = _vllm_version() | versions("vllm", "torch", "transformers", "tokenizers", "llguidance")
        checkpoint, settings = self._checkpoint, self.settings
        hashes = checkpoint.hashes()
        gpu = find_gpu(TORCH_GPU_PROBE, "torch").partition(" ")[2]
        identity = Identity(
            backend="vllm",
            pinned="verified",
            **hashes,
            runtime=runtime | ENGINE_VERSION,
            settings={
                **common_settings(settings, checkpoint.trained_context, checkpoint.repetition_penalty),
                "device": "cuda" if gpu else "cpu",
                "gpu": gpu or None,
                "dtype": settings.dtype or checkpoint.saved_dtype,
                "quantization": settings.quantization,
                "kv_cache_dtype": settings.kv_cache_dtype,
                "tensor_parallel_size": settings.tensor_parallel_size,
                "enable_prefix_caching": settings.enable_prefix_caching,
                "enforce_eager": settings.enforce_eager,
                # It sizes the cache, and so decides which sequences are decoded together.
                "gpu_memory_utilization": settings.gpu_memory_utilization,
                "trust_remote_code": settings.trust_remote_code,
                "environment": {name: value for name, value in os.environ.items() if _KERNEL_SWITCH.fullmatch(name)},
            },
            quantization=_quantization(checkpoint),
        )
        return with_templates(identity, settings, self.place, checkpoint.chat_templates, checkpoint.added_bos)


def _vllm_version() -> dict[str, str]:
    try:
        return versions("vllm", "vllm")
    except MissingExtraError:
        return versions("vllm", "vllm-cpu")


def _quantization(checkpoint: Checkpoint) -> dict[str, Any] | None:
    found: dict[str, Any] = {}
    for file in matching(checkpoint.base, _QUANTIZATION_FILES):
        found |= read_json(file)
    found |= checkpoint.config.get("quantization_config") or {}
    return {key: value for key, value in found.items() if not key.endswith("_path")} or None
