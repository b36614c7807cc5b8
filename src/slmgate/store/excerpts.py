"""Reads parts of a stored run. Loading a large run whole takes seconds, which a page cannot wait for."""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec import Struct

from slmgate.records import SCORE, Outcome, Run
from slmgate.store.store import Store, decode_example, decode_outcome, restored

_OF_RUN = (
    "FROM stored_outcomes o CROSS JOIN stored_examples e ON e.dataset_sha256 = ? AND e.id = o.example WHERE o.run = ?"
)
_OUTPUTS = (
    "(SELECT group_concat(g.body, ',') FROM json_each(o.body, '$.generations') j "
    "CROSS JOIN stored_generations g ON g.key = j.value)"
)


class Excerpt(Struct, gc=False):
    """An outcome without its texts. `score` is None if it could not be scored."""

    position: int
    id: str
    slices: tuple[str, ...]
    heldout: bool
    score: float | None
    failure: str | None
    scores: dict[str, float]
    counts: dict[str, dict[str, float]] | None


class _Tags(Struct, gc=False):
    id: str
    slices: tuple[str, ...] = ()
    split: str = "dev"


class _Grade(Struct, gc=False):
    scores: dict[str, float] = {}
    failure: str | None = None
    counts: dict[str, dict[str, float]] | None = None


class _Texts(Struct, gc=False):
    """The keys of an example, an outcome or a generation that a person would search."""

    id: str = ""
    input: object = None
    expected: object = None
    slices: tuple[str, ...] = ()
    text: str = ""
    tool_calls: object = None
    reason: str | None = None
    error: str | None = None


def revisions(store: Store) -> dict[str, str]:
    """For each run, a hash that changes when the run is saved again with other outcomes."""
    return dict(store.db.execute("SELECT id, outcomes_sha256 FROM stored_runs"))


def entries(store: Store, run: Run) -> list[Excerpt]:
    """Every outcome of the run whose header is given, in order."""
    tags_of, grade_of = msgspec.json.Decoder(_Tags).decode, msgspec.json.Decoder(_Grade).decode
    found = []
    query = f"SELECT o.position, e.body, o.body {_OF_RUN} ORDER BY o.position"
    for position, example, outcome in store.db.execute(query, _keys(run)):
        tags, grade = tags_of(example), grade_of(outcome)
        heldout, score = tags.split == "heldout", grade.scores.get(SCORE)
        found.append(Excerpt(position, tags.id, tags.slices, heldout, score, grade.failure, grade.scores, grade.counts))
    return found


def questions(store: Store, run: Run) -> dict[str, str]:
    """Each example's input and gold, by its id."""
    query = f"SELECT o.example, json_extract(e.body, '$.input', '$.expected', '$.extra') {_OF_RUN}"
    return dict(store.db.execute(query, _keys(run)))


def texts(store: Store, run: Run) -> Iterator[tuple[int, str]]:
    """Each outcome's position and all its text: id, slices, input, gold, outputs and reason."""
    decode = msgspec.json.Decoder(list[_Texts]).decode
    records = f"'[' || e.body || ',' || o.body || coalesce(',' || {_OUTPUTS}, '') || ']'"
    for position, joined in store.db.execute(f"SELECT o.position, {records} {_OF_RUN}", _keys(run)):
        example, outcome, *generations = decode(joined)
        parts = [example.id, *example.slices, example.input, example.expected, outcome.reason, outcome.error]
        for generation in generations:
            parts += generation.text, generation.tool_calls
        yield position, "\n".join([part if type(part) is str else _spelled(part) for part in parts if part is not None])


def outcomes_at(store: Store, run: Run, positions: Sequence[int]) -> list[Outcome]:
    """The whole outcomes at these positions."""
    query = f"SELECT e.body, o.body {_OF_RUN} AND o.position = ?"
    rows = (store.db.execute(query, (*_keys(run), position)).fetchone() for position in positions)
    stored = [(decode_example(example), decode_outcome(outcome)) for example, outcome in rows]
    generations = store.generations(key for _, one in stored for key in one.generations if isinstance(key, str))
    return [restored(example, outcome, generations) for example, outcome in stored]


def _spelled(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


def _keys(run: Run) -> tuple[str, str]:
    assert run.manifest is not None
    return run.manifest.dataset_sha256, run.id
