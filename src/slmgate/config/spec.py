"""The sections of slmgate.yaml."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from slmgate.config.device import DeviceSpec
from slmgate.config.policy import Count, Fraction, Policy
from slmgate.errors import UsageError
from slmgate.records import Decoding, Split, VariantKind
from slmgate.settings import Place

LOCK_NAME = "slmgate.lock"
PACK_NAME = "slmgate.baseline.slmpack"


class CanarySpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`tasks` names lm-evaluation-harness tasks, groups or tags, either built in or from `task_folder`."""

    tasks: Annotated[tuple[str, ...], Meta(min_length=1)] = ("hellaswag", "arc_easy")
    limit: Count | None = None
    fewshot: Annotated[int, Meta(ge=0)] | None = None
    task_folder: str | None = None
    metric: str | None = None
    max_drop: Fraction | None = None
    block: bool = False


Among = Literal["labels", "options", "letters"] | Annotated[tuple[str | int | bool, ...], Meta(min_length=2)]


class ChooseSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The model's answer is the most likely of some texts. It generates nothing.

    Attributes:
        among: The dataset's `labels`, the texts of each example's `options`, their `letters`, or a list of labels.
        per_character: Whether each log-likelihood is divided by the length of its text before they are compared.
        delimiter: The text before each choice. By default it is a space for a `plain` template, and otherwise empty.
    """

    among: Among
    per_character: bool = False
    delimiter: str | None = None

    @property
    def uses_options(self) -> bool:
        return self.among in ("options", "letters")


class ConfidenceSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Measures how well the probability of an answer predicts whether it is right.

    Attributes:
        threshold: The lowest confidence at which the product uses an answer.
        bins: The number of equal ranges of confidence for the calibration error.
    """

    threshold: Annotated[float, Meta(gt=0, le=1)] | None = None
    bins: Annotated[int, Meta(ge=1, le=100)] = 10


Criterion = Literal["answer", "calls", "state"]


class EpisodeSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How a conversation is played and graded.

    Attributes:
        score: What must be right in a turn. With several, all must be.
        turns: Which of the user's turns the model answers.
        history: Whose earlier replies the model sees: its own, or the example's.
        max_steps: The most replies of the model to one turn of the user.
        execute: The tools' implementation, as for the `tool_calls` scorer. Without it, the example gives the results.
        arguments: Comparators for the calls' arguments, as for the `tool_calls` scorer.
    """

    score: Criterion | Annotated[tuple[Criterion, ...], Meta(min_length=1)] = "answer"
    turns: Literal["all", "last"] = "all"
    history: Literal["own", "gold"] = "own"
    max_steps: Count = 8
    execute: dict[str, Any] | None = None
    arguments: dict[str, Any] = {}

    @property
    def criteria(self) -> tuple[Criterion, ...]:
        return (self.score,) if isinstance(self.score, str) else self.score


class PromptSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The part of a task that a model may override."""

    system: str | None = None
    prompt: str | None = None
    fewshot: str | None = None
    decoding: Decoding = Decoding()
    constrain: bool = False
    grammar: str | None = None
    choose: Among | ChooseSpec | None = None

    @property
    def choosing(self) -> ChooseSpec | None:
        """`choose` in its long form."""
        return ChooseSpec(among=self.choose) if isinstance(self.choose, str | tuple) else self.choose


class ColumnsSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How a task reads its data: the options of `data add`, and the columns that it leaves unused on purpose."""

    id: str | None = None
    input: str | None = None
    expected: str | None = None
    slices: tuple[str, ...] = ()
    rows: str | None = None
    header: tuple[str, ...] = ()
    sheet: str | None = None
    separator: str | None = None
    encoding: str | None = None
    ignore: tuple[str, ...] = ()


class TaskSpec(PromptSpec, frozen=True, kw_only=True):
    data: str
    columns: ColumnsSpec = ColumnsSpec()
    schema: str | None = None
    allow_wrapping: bool = False
    scorers: tuple[str | dict[str, Any], ...] = ()
    logprobs: bool = False
    confidence: ConfidenceSpec | None = None
    repeats: Count = 1
    episode: EpisodeSpec | None = None
    variants: tuple[VariantKind, ...] = ()
    variant_seed: int = 0
    cluster: str | None = None
    smoke: bool = False
    gate: dict[str, Any] = {}


class SuitePolicy(Struct, frozen=True, forbid_unknown_fields=True):
    """What a suite may loosen, for pull requests. A gate under it does not count for `promote`."""

    max_unproven_drop: Fraction | UnsetType | None = UNSET


class SuiteSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    tasks: tuple[str, ...]
    split: Split = "dev"
    limit: Count | None = None
    canary: tuple[str, ...] | CanarySpec | None = None
    gate: SuitePolicy = SuitePolicy()


class ModelSpec(Struct, frozen=True, kw_only=True):
    """A model's keys that mean the same for every backend. The rest are the backend's `options`."""

    source: str
    backend: str | None = None
    unpinned: bool = False
    training_data: tuple[str, ...] = ()
    tasks: dict[str, dict[str, Any]] = {}
    options: dict[str, Any] = {}


class Config(Struct, frozen=True, kw_only=True):
    """A whole slmgate.yaml. Without a file, everything has its default.

    `values` holds the models and rows that were given from Python, keyed by their references.
    `overrides` holds the keys of the policy that the suite, the flags and `policy=` set for one call.
    """

    place: Place = Place()
    models: dict[str, ModelSpec] = {}
    defaults: dict[str, dict[str, Any]] = {}
    tasks: dict[str, TaskSpec] = {}
    suites: dict[str, SuiteSpec] = {}
    gate: Policy = Policy()
    device: DeviceSpec = DeviceSpec()
    values: dict[str, Any] = {}
    overrides: dict[str, Any] = {}

    @property
    def root(self) -> Path:
        return self.place.folder

    def refuse_overwriting(self, output: str | Path, *inputs: str | Path) -> None:
        """Raises if a command's `output` is a file that the project rests on, or one of the command's `inputs`."""
        named = [LOCK_NAME, PACK_NAME, *(name for task in self.tasks.values() for name in (task.data, task.fewshot))]
        named += [name for model in self.models.values() for name in (model.source, *model.training_data)]
        own = [self.place.file, *(self.place.path(name) for name in named if name), *inputs]
        if Path(output).is_file() and os.path.realpath(output) in map(os.path.realpath, filter(None, own)):
            raise UsageError(f"{output} is an input of this project or command. Name another file, or delete it first.")

    @property
    def store_folder(self) -> Path:
        return Path(os.environ.get("SLMGATE_HOME") or self.root / ".slmgate")
