"""The sections of slmgate.yaml."""

import os
from pathlib import Path
from typing import Any

from msgspec import Struct

from slmgate.config.canary import CanarySpec
from slmgate.config.choosing import Among, ChooseSpec, ConfidenceSpec
from slmgate.config.device import DeviceSpec
from slmgate.config.episode import EpisodeSpec
from slmgate.config.policy import Count, Policy
from slmgate.data.variants import VariantKind
from slmgate.records import Decoding, Split
from slmgate.settings import Place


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


class SuiteSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    tasks: tuple[str, ...]
    split: Split = "dev"
    limit: Count | None = None
    canary: tuple[str, ...] | CanarySpec | None = None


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
    """

    place: Place = Place()
    models: dict[str, ModelSpec] = {}
    defaults: dict[str, dict[str, Any]] = {}
    tasks: dict[str, TaskSpec] = {}
    suites: dict[str, SuiteSpec] = {}
    gate: Policy = Policy()
    device: DeviceSpec = DeviceSpec()
    values: dict[str, Any] = {}

    @property
    def root(self) -> Path:
        return self.place.folder

    @property
    def store_folder(self) -> Path:
        return Path(os.environ.get("SLMGATE_HOME") or self.root / ".slmgate")
