"""The records that flow from examples to runs. A new field of a hashed one is classified in `hashing.py`."""

import json
from collections.abc import Generator
from math import exp
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from slmgate.hashing import digest as digest
from slmgate.hashing import hashed

_Result = TypeVar("_Result")

Message = dict[str, Any]
Pinned = Literal["verified", "declared", "unpinned"]
Split = Literal["dev", "heldout", "all"]
VariantKind = Literal["typos", "case", "accents", "punctuation", "whitespace", "option_order"]
FinishReason = Literal["stop", "length", "context_overflow", "content_filter", "malformed_output", "error"]

OVERALL = "overall"
INCIDENT = "incident"
SCORE = "score"
RECALL = "recall"
GOLD_PROBABILITY = "gold_probability"  # An early warning, on which no decision may rest.
CORPUS_METRICS = "corpus_metrics"  # In a scorer's manifest, the formula of each of its corpus metrics.
EACH_CLASS = ".*"  # The end of a corpus metric's name that means one metric per class.


def as_text(value: object) -> str:
    """A string as it is, and any other `value` as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


class Example(Struct, frozen=True, omit_defaults=True):
    """One labelled input. `extra` holds a row's other keys, such as `check` and `tools`."""

    id: str
    input: str | list[Message] = ""
    expected: Any = None
    slices: tuple[str, ...] = ()
    source: str | None = None
    label_version: int = 1
    split: Literal["dev", "heldout"] = "dev"
    extra: dict[str, Any] = {}


class Dataset(Struct, frozen=True):
    """Examples with their content hash. A plain file has no version."""

    name: str
    version: int | None
    sha256: str
    examples: list[Example]

    @property
    def versioned_name(self) -> str:
        return self.name if self.version is None else f"{self.name}@{self.version}"


class Decoding(Struct, frozen=True, forbid_unknown_fields=True):
    """Greedy unless `temperature` is above 0. A `top_k` of 0 means no limit.

    Without a `repetition_penalty`, the model has the one that its checkpoint or its server gives it.
    """

    max_tokens: Annotated[int, Meta(ge=1)] = 512
    temperature: Annotated[float, Meta(ge=0)] = 0.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=0)] = 0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    seed: Annotated[int, Meta(ge=0)] = 0
    stop: tuple[Annotated[str, Meta(min_length=1)], ...] = ()
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None


class Continuation(Struct, frozen=True, omit_defaults=True):
    """A text whose likelihood is wanted. It follows the chat's `messages`, if there are any, and then `context`.

    A task's choice has a `label`, which is the model's answer if this text wins. Its prompt is never cut to fit.
    `ends_turn` adds the model's stop token to the text. `per_character` ranks it by its log-likelihood per character.
    """

    messages: list[Message]
    context: str
    text: str
    label: str | None = None
    ends_turn: bool = False
    per_character: bool = False


class Likelihoods(Struct, frozen=True, omit_defaults=True):
    """Each continuation's log-likelihood, whether greedy decoding would have written it, and any label of it."""

    log_likelihoods: list[float]
    greedy: list[bool]
    labels: list[str] = []


class Request(Struct, frozen=True):
    """What a backend is asked: to answer `messages`, or to give the likelihood of each of `continuations`.

    `logprobs` asks for the log-probability of each token of the answer.
    `task` and `example` only say where the request came from.
    """

    messages: list[Message]
    decoding: Decoding = Decoding()
    tools: list[dict[str, Any]] | None = None
    schema: dict[str, Any] | None = None
    grammar: str | None = None
    repeat: int = 0
    task: str = ""
    example: str = ""
    continuations: tuple[Continuation, ...] = ()
    logprobs: bool = False

    @property
    def kind(self) -> Literal["generate", "likelihood"]:
        return "likelihood" if self.continuations else "generate"

    @property
    def seed(self) -> int:
        """A seed for this request. With one shared seed, every example would get the same random numbers."""
        return int(digest([self.decoding.seed, self.repeat, self.messages])[:7], 16)


class Generation(Struct, frozen=True, omit_defaults=True):
    """A model's raw answer. One that ends in `error` is a failed request, and is neither stored nor scored.

    `tool_calls` are a server's native calls, as `{"name", "arguments"}` with the arguments as they were sent.
    `thinking` says that the chat template opened a reasoning block, so `text` starts inside it.
    `likelihoods` answers a likelihood request, and `text` is then the likeliest continuation, or its label.
    `model` is the name that a server answered as, and `dropped` the decoding settings that it refused.
    `prompt_words` counts the words of a long prompt that was sent to a server, which may have cut it.
    """

    text: str
    finish_reason: FinishReason = "stop"
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    seconds: float | None = None
    error: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    thinking: bool = False
    key: str = ""
    likelihoods: Likelihoods | None = None
    logprobs: list[float] | None = None
    model: str | None = None
    dropped: tuple[str, ...] = ()
    prompt_words: int | None = None

    @classmethod
    def failure(cls, error: str) -> "Generation":
        return cls("", "error", error=error)

    @property
    def failed(self) -> bool:
        return self.finish_reason == "error"


Dialogue = Generator[list[Request], list[Generation], _Result]
"""Yields the requests of its next round, is sent their answers, and returns its result."""


class Answer(Struct, frozen=True):
    """What a generation says once its reasoning is taken out.

    `logprobs` has the log-probability of each generated token, reasoning included, if the task asked for them.
    `choices` has the log-probability of each label among all of them, if the model chose by likelihood.
    """

    text: str
    tool_calls: list[dict[str, Any]] | None = None
    logprobs: list[float] | None = None
    choices: dict[str, float] | None = None

    @property
    def confidence(self) -> float | None:
        """The probability of this answer, or None if the backend gave no probabilities."""
        if self.choices:
            return exp(self.choices[self.text]) if self.text in self.choices else 0.0
        return exp(min(sum(self.logprobs), 0.0)) if self.logprobs else None


class Score(Struct, frozen=True):
    """A scorer's verdict. `failure` names the kind of mistake in a word or two, and `reason` gives the details.

    `counts` are what the scorer's corpus metrics sum over the examples. `hits.spam` is a count of the class `spam`.
    """

    value: float
    extracted: Any = None
    reason: str | None = None
    failure: str | None = None
    details: dict[str, float] = {}
    counts: dict[str, float] = {}


class Outcome(Struct, frozen=True):
    """An example in a run: one generation to a repeat (in an episode, to a step), and each metric's mean.

    An example that could not be scored has no scores, and `error` says why. `counts` holds each scorer's counts
    for its corpus metrics, under the scorer's name or type.
    """

    example: Example
    generations: list[Generation] = []
    scores: dict[str, float] = {}
    extracted: Any = None
    reason: str | None = None
    failure: str | None = None
    error: str | None = None
    counts: dict[str, dict[str, float]] = {}

    @property
    def output(self) -> str | None:
        return self.generations[0].text if self.generations else None


class Hardware(Struct, frozen=True, kw_only=True):
    """A machine. `product` is the name of a board or a phone."""

    system: str
    cpu: str
    cores: int | None
    memory_bytes: int
    gpus: list[str] = []
    product: str | None = None


class Identity(Struct, frozen=True, kw_only=True):
    """Everything except the requests that can change a model's outputs. It holds no path, name or secret.

    `attempt` is random for weights that are not verified, so that their outputs are never reused by accident.
    `answers_by` names the further fields of a request that select the answer, as an id does in a file of outputs.
    `hardware` is a target's, so that one device's outputs never stand in for another's.
    `tool_template` takes the place of `chat_template` in a request with tools.
    """

    backend: str
    pinned: Pinned
    weights_sha256: str | None = None
    adapter_sha256: str | None = None
    tokenizer_sha256: str | None = None
    runtime: dict[str, str] = {}
    settings: dict[str, Any] = {}
    chat_template: str | None = None
    template_args: dict[str, Any] = {}
    quantization: dict[str, Any] | None = None
    attempt: str | None = None
    answers_by: list[str] = []
    tool_template: str | None = None
    hardware: Hardware | None = None

    @property
    def sha256(self) -> str:
        return digest(hashed(self))

    @property
    def merged_weights_sha256(self) -> str | None:
        """One hash for the weights with their adapter, so that two adapters on one base get different hashes."""
        return digest([self.weights_sha256, self.adapter_sha256]) if self.adapter_sha256 else self.weights_sha256


class Choosing(Struct, frozen=True, kw_only=True):
    """The texts among which a model chooses by likelihood.

    With `options` and `letters` the answer is an option's letter, and with `option_texts` it is the option's text.
    """

    among: Literal["labels", "options", "option_texts", "letters"]
    labels: tuple[str, ...] = ()
    per_character: bool = False
    delimiter: str | None = None


class Prompting(Struct, frozen=True, kw_only=True):
    """How a task's examples become requests. `fewshot` holds the shots as finished messages."""

    system: str | None = None
    prompt: str | None = None
    fewshot: list[Message] = []
    decoding: Decoding = Decoding()
    schema: dict[str, Any] | None = None
    grammar: str | None = None
    repeats: int = 1
    choose: Choosing | None = None
    logprobs: bool = False

    @property
    def sha256(self) -> str:
        """A hash for the ledger. It leaves out the seed, because sampling with a new seed is only another try."""
        unseeded = replace(self, decoding=replace(self.decoding, seed=0))
        return digest([hashed(unseeded), msgspec.json.encode(self.schema)])


class Selection(Struct, frozen=True):
    """Which of a dataset's examples a run holds."""

    split: Split
    limit: int | None
    n: int
    ids_sha256: str


class Manifest(Struct, frozen=True, kw_only=True):
    """Every input of a run. Its hash is the run's id. `dropped` are decoding settings that a server refused.

    `hardware` is what the outputs were generated on, if that is known. Only a target's is hashed, as a part of `model`.
    """

    model: Identity
    prompting: Prompting
    dataset_sha256: str
    selection: Selection
    scorers: list[dict[str, Any]]
    dropped: tuple[str, ...] = ()
    hardware: Hardware | None = None

    @property
    def run_id(self) -> str:
        # The order of a schema's keys affects decoding, and `digest` ignores order.
        return digest([hashed(self), msgspec.json.encode(self.prompting.schema)])[:16]


class Run(Struct, frozen=True, kw_only=True):
    """One model on one task. A run read from a file of scores has no manifest.

    `model`, `task` and `dataset` are names for people. `time` is ISO 8601, in UTC.
    `generated` and `reused` count the outputs that this call asked for and found stored.
    """

    id: str
    model: str
    task: str
    outcomes: list[Outcome]
    manifest: Manifest | None = None
    dataset: str = ""
    time: str = ""
    generated: int = 0
    reused: int = 0
