"""What the dataset commands and `overlap` return."""

from typing import Any

from msgspec import Struct

from slmgate.records import Message
from slmgate.results.base import PassOrFail, Result


class Version(Result, frozen=True, kw_only=True):
    """A released dataset, or with no `version` a plain file. `origin` says where its examples came from."""

    name: str
    version: int | None
    sha256: str
    n: int
    origin: dict[str, Any] = {}

    @property
    def versioned_name(self) -> str:
        return self.name if self.version is None else f"{self.name}@{self.version}"


class Preview(Struct, frozen=True, kw_only=True):
    """An example as the model will see it, with its gold and the scorers that will grade it."""

    id: str
    messages: list[Message]
    tools: list[str]
    expected: Any
    check: Any
    scorers: list[str]


class Published(Version, frozen=True, kw_only=True):
    """A version that a command published. It is not `new` if the latest version already had this content.

    `added`, `removed` and `changed` count against the version before it.
    `copies` counts the examples that repeat another one's question.
    """

    new: bool
    path: str
    heldout: int
    incidents: int
    ready_task: bool
    added: int
    removed: int
    changed: int
    copies: int = 0
    preview: Preview | None = None


class Catalog(Result, frozen=True, kw_only=True):
    datasets: list[Version]

    _main_table = "datasets"


class SliceSize(Struct, frozen=True, kw_only=True):
    """`under` is 50 or 300 for a slice of fewer examples, and `dev_under` the same for its dev split alone."""

    slice: str
    n: int
    dev: int
    heldout: int
    under: int | None
    dev_under: int | None


class Summary(Version, frozen=True, kw_only=True):
    unlabelled: int
    slices: list[SliceSize]
    task: dict[str, Any] | None = None


class Edit(Struct, frozen=True, kw_only=True):
    """The keys in which an example changed. A held-out one has no values unless they were asked for."""

    id: str
    keys: list[str]
    before: dict[str, Any] | None
    after: dict[str, Any] | None


class Diff(Result, frozen=True, kw_only=True):
    before: str
    after: str
    added: list[str]
    removed: list[str]
    changed: list[Edit]

    _main_table = "changed"


class Checked(Struct, frozen=True, kw_only=True):
    name: str
    version: int
    problem: str | None


class Verification(PassOrFail, frozen=True, kw_only=True):
    ok: bool
    datasets: list[Checked]

    _main_table = "datasets"

    def _faults(self) -> list[str]:
        return [f"{one.name}@{one.version}: {one.problem}" for one in self.datasets if one.problem]


class DrawnSample(Result, frozen=True, kw_only=True):
    """A sample to label. `read` counts the log's inputs, and `slices` how many of each slice were drawn."""

    path: str
    n: int
    read: int
    duplicates: int
    excluded: int
    slices: dict[str, int]


class Occurrence(Struct, frozen=True):
    file: str
    line: int


class Match(Struct, frozen=True, kw_only=True):
    """An example and the first place that holds it.

    `text` is the shared wording, normalized; a held-out example has none unless it was asked for.
    `count` is the number of training lines or rows that match, and `others` the first few after this one.
    """

    id: str
    file: str
    line: int
    dataset: str
    text: str | None = None
    count: int = 1
    others: list[Occurrence] = []


class CheckedSet(Struct, frozen=True, kw_only=True):
    dataset: str
    n: int
    flagged: int


class Cleaned(Struct, frozen=True, kw_only=True):
    file: str
    removed: int


class OverlapReport(PassOrFail, frozen=True, kw_only=True):
    format: int = 1
    ngram: int
    training: list[str]
    datasets: list[CheckedSet]
    flagged: list[Match]
    cleaned: Cleaned | None = None

    _main_table = "flagged"

    def _faults(self) -> list[str]:
        counts = [f"{d.dataset}: {d.flagged:,} of {d.n:,} examples are in the training data." for d in self.datasets]
        places = [f"{match.id} is in {match.file}, line {match.line}." for match in self.flagged[:10]]
        return counts + places if self.flagged else []
