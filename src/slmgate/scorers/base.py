"""The `Scorer` base class, which built-in scorers and plugins extend."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta, Struct

from slmgate.errors import ConfigError
from slmgate.records import Answer as Answer
from slmgate.records import Dialogue, Example, Score
from slmgate.settings import Place


class Unscored(Struct, frozen=True):
    """A failure of the scorer itself. It does not mean that the answer is wrong."""

    error: str


class Context(Struct, frozen=True):
    """Where a scorer was configured, its task's JSON requirements, and the whole dataset.

    `prompted` gives an example with its input as the task's `system` and `prompt` word it, if the task has either.
    """

    place: Place = Place()
    schema: dict[str, Any] | None = None
    allow_wrapping: bool = False
    examples: Sequence[Example] = ()
    prompted: Callable[[Example], Example] | None = None

    def read(self, written: str) -> bytes:
        """A file that the scorer's settings name."""
        try:
            return self.place.path(written).read_bytes()
        except OSError as error:
            raise ConfigError(f"{self.place}: cannot read {written}: {error.strerror}.") from None


class ScorerSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A scorer's keys in slmgate.yaml. Each scorer adds its own."""

    type: str
    name: Annotated[str, Meta(min_length=1)] | None = None
    main: bool = False


class Scorer:
    """Grades one answer at a time. Increase `version` whenever a change would give some answer a different score."""

    version: ClassVar[int]
    Settings: ClassVar[type[ScorerSettings]] = ScorerSettings

    def __init__(self, settings: ScorerSettings, context: Context) -> None:
        self.settings = settings
        self.context = context

    def score(self, example: Example, answer: Answer) -> Score | Unscored:
        raise NotImplementedError

    def canonical(self, example: Example, answer: Answer) -> Hashable:
        """What this scorer takes the answer to be. Answers with equal forms get the same scores, whatever the gold is.

        Args:
            example: The input that was answered. Its `expected` is never read, and may be None.
            answer: The answer, without its reasoning.
        """
        return answer.text, msgspec.json.encode(answer.tool_calls or []).decode()

    def validate(self, example: Example) -> None:
        """Raises ValueError, saying why, for an example that cannot be graded. It runs before any inference."""

    def details(self, example: Example) -> Iterable[str]:
        """The names in `Score.details` for this example, whatever the answer."""
        return ()

    def corpus_metrics(self) -> Mapping[str, str]:
        """Each metric's formula over the sums of `Score.counts`. A name that ends in `.*` gives one for each class."""
        return {}

    def lower_is_better(self) -> Iterable[str]:
        """The details and corpus metrics that count faults, with `score` for the value itself."""
        return ()

    def manifest(self) -> dict[str, Any]:
        """All that can change a score, with files as their hashes."""
        return {**msgspec.to_builtins(self.settings), "version": self.version}


def expected_of(example: Example) -> Any:
    if example.expected is None or (isinstance(example.expected, str) and not example.expected.strip()):
        raise ValueError("it has no `expected`")
    return example.expected


class AskingScorer(Scorer):
    """A scorer that asks a model. Its requests are batched, stored and resumed like any others."""

    @property
    def model(self) -> str:
        """The model to ask: a name from the config, or a source."""
        raise NotImplementedError

    @property
    def pairwise(self) -> bool:
        """Whether it needs both sides' answers, so that a single run gets no score from it."""
        return False

    def grade(self, example: Example, answer: Answer, task: str) -> Dialogue[Score | Unscored]:
        """Asks the model about one answer."""
        raise NotImplementedError
