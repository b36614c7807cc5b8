"""A model in vLLM's offline engine, inside its worker."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from msgspec.structs import replace

from slmgate.backends.base import Timing
from slmgate.backends.checkpoint import Checkpoint
from slmgate.backends.embedded.batching import Job
from slmgate.backends.embedded.checkpoint_vocabulary import CheckpointVocabulary
from slmgate.backends.embedded.prompter import Prompter
from slmgate.backends.embedded.sampling import JSON_LAYOUT
from slmgate.errors import ConfigError
from slmgate.records import Generation, Identity, Request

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


def load(checkpoint: Checkpoint, identity: Identity) -> "LoadedVllm":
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

    def _complete(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Generation]]:
        for job, output in self._outputs(jobs, every_token=False):
            answer = output.outputs[0]
            if answer.finish_reason in ("stop", "length"):
                generation = Generation(answer.text, answer.finish_reason, completion_tokens=len(answer.token_ids))
                yield job, replace(generation, logprobs=_logprobs(answer)) if job.request.logprobs else generation
            else:
                yield job, Generation.failure(f"vLLM ended it with {answer.finish_reason!r}")

    def _outputs(self, jobs: Sequence[Job], *, every_token: bool) -> Iterator[tuple[Job, Any]]:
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

    def _queue(self, name: str, job: Job, every_token: bool) -> None:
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
                repetition_penalty=1.0,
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
