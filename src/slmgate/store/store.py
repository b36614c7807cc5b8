"""Generations by key, and runs and decisions by id, in one SQLite file that several processes may share."""

import hashlib
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import msgspec
from msgspec.structs import replace

from slmgate.errors import StoreError, UsageError
from slmgate.files.images import FOLDER, images_in, keep_images, look_in
from slmgate.records import Example, Generation, Manifest, Outcome, Run
from slmgate.results.decision import Decision
from slmgate.results.ledger import Entry, Failures

MIGRATIONS = (
    """
    CREATE TABLE stored_generations (key TEXT PRIMARY KEY, body TEXT NOT NULL);
    CREATE TABLE stored_examples (
        dataset_sha256 TEXT NOT NULL, id TEXT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (dataset_sha256, id));
    CREATE TABLE stored_runs (
        id TEXT PRIMARY KEY, model TEXT NOT NULL, task TEXT NOT NULL, dataset TEXT NOT NULL, time TEXT NOT NULL,
        manifest TEXT NOT NULL, outcomes_sha256 TEXT NOT NULL);
    CREATE TABLE stored_outcomes (
        run TEXT NOT NULL, position INTEGER NOT NULL, example TEXT NOT NULL, body TEXT NOT NULL,
        PRIMARY KEY (run, position)) WITHOUT ROWID;
    CREATE TABLE stored_attempts (server TEXT PRIMARY KEY, attempt TEXT NOT NULL)
    """,
    # A decision that is made again gets another entry, and shares its body with the first.
    """
    CREATE TABLE stored_decisions (id TEXT PRIMARY KEY, body BLOB NOT NULL);
    CREATE TABLE stored_entries (
        decision TEXT NOT NULL, time TEXT NOT NULL, candidate TEXT NOT NULL, body TEXT NOT NULL,
        UNIQUE (decision, time));
    CREATE INDEX entries_by_candidate ON stored_entries (candidate);
    CREATE INDEX stored_outcomes_by_example ON stored_outcomes (run, example)
    """,
    # The ledger brings the decisions in `unmigrated` up to date when it is opened. The empty id stands for format 1's.
    """
    CREATE TABLE stored_failures (
        weights TEXT NOT NULL, name TEXT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (weights, name));
    CREATE TABLE stored_unmigrated AS SELECT decision FROM stored_entries UNION SELECT ''
    """,
)
FORMAT = len(MIGRATIONS)


def stored_format(db: sqlite3.Connection) -> int:
    found: int = db.execute("PRAGMA user_version").fetchone()[0]
    if found > FORMAT:
        raise StoreError(f"it has format {found}, and this slmgate reads up to {FORMAT}. Upgrade slmgate")
    return found


def migrate(db: sqlite3.Connection) -> None:
    """Brings the tables up to date, inside the caller's transaction."""
    for migration in MIGRATIONS[stored_format(db) :]:
        for statement in migration.split(";"):
            db.execute(statement)
    db.execute(f"PRAGMA user_version = {FORMAT}")


P = ParamSpec("P")
T = TypeVar("T")

_BUSY_SECONDS = 120
_KEYS_PER_QUERY = 900
_OUTCOMES_AT_ONCE = 10_000
_SHORTEST_ID = 6
_HEADER = "SELECT id, model, task, dataset, time, manifest FROM stored_runs"


class _StoredOutcome(msgspec.Struct, omit_defaults=True):
    """An outcome with its generations as keys. A failed generation has no key, and is stored inline."""

    generations: list[str | Generation] = []
    scores: dict[str, float] = {}
    extracted: Any = None
    reason: str | None = None
    failure: str | None = None
    error: str | None = None
    counts: dict[str, dict[str, float]] = {}


_decode_generation = msgspec.json.Decoder(Generation).decode
decode_example = msgspec.json.Decoder(Example).decode
decode_outcome = msgspec.json.Decoder(_StoredOutcome).decode


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _explained(method: Callable[Concatenate["Store", P], T]) -> Callable[Concatenate["Store", P], T]:
    @wraps(method)
    def call(store: "Store", /, *arguments: P.args, **options: P.kwargs) -> T:
        try:
            return method(store, *arguments, **options)
        except (sqlite3.Error, OSError, zlib.error, msgspec.DecodeError, StoreError) as error:
            if isinstance(error.__cause__, sqlite3.Error | OSError | msgspec.DecodeError | StoreError):
                raise
            raise StoreError(
                f"The store {store.path} cannot be used: {error}. Set SLMGATE_HOME to use another folder."
            ) from error

    return call


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / "store.sqlite"
        self._open()
        look_in(folder / FOLDER)

    @_explained
    def _open(self) -> None:
        is_ours = self.folder.name == ".slmgate" or not self.folder.exists()
        self.folder.mkdir(parents=True, exist_ok=True)
        if is_ours and not (ignored := self.folder / ".gitignore").exists():
            ignored.write_text("*\n")  # It holds held-out examples and traffic.
        self.db = sqlite3.connect(self.path, timeout=_BUSY_SECONDS, isolation_level=None)
        # With a write-ahead log, this survives a crash of slmgate. A power cut can lose only the newest outputs.
        self.db.execute("PRAGMA synchronous = NORMAL")
        # Keys are random, so each output changes another page. Fewer checkpoints write each page fewer times.
        self.db.execute("PRAGMA wal_autocheckpoint = 10000")
        self.db.execute("PRAGMA cache_size = -32000")
        if stored_format(self.db) < FORMAT:
            from filelock import FileLock

            # Changing the journal does not wait for other processes, as a transaction would.
            with FileLock(self.folder / "store.lock"):
                self.db.execute("PRAGMA journal_mode = WAL")
                with self.transaction():
                    migrate(self.db)

    def close(self) -> None:
        self.db.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        if self.db.in_transaction:
            yield
            return
        self.db.execute("BEGIN IMMEDIATE")
        with self.db:
            yield

    @_explained
    def generations(self, keys: Iterable[str]) -> dict[str, Generation]:
        """Those of the keys that are stored."""
        wanted = sorted(set(keys))
        found = {}
        for start in range(0, len(wanted), _KEYS_PER_QUERY):
            some = wanted[start : start + _KEYS_PER_QUERY]
            query = f"SELECT key, body FROM stored_generations WHERE key IN ({','.join('?' * len(some))})"
            for key, body in self.db.execute(query, some):
                found[key] = replace(_decode_generation(body), key=key)
        return found

    @_explained
    def add_generation(self, key: str, generation: Generation) -> Generation:
        """Commits the generation. If its key is already stored, returns the earlier generation instead."""
        body = _json(replace(generation, key=""))
        added = self.db.execute("INSERT OR IGNORE INTO stored_generations VALUES (?, ?)", (key, body)).rowcount
        return replace(generation, key=key) if added else self.generations([key])[key]

    @_explained
    def last_attempt(self, server: str) -> str | None:
        """The latest attempt that stored an output of a server whose weights are not verified."""
        row = self.db.execute("SELECT attempt FROM stored_attempts WHERE server = ?", (server,)).fetchone()
        return str(row[0]) if row else None

    @_explained
    def keep_attempt(self, server: str, attempt: str) -> None:
        self.db.execute("INSERT OR REPLACE INTO stored_attempts VALUES (?, ?)", (server, attempt))

    @_explained
    def save_run(self, run: Run) -> None:
        """Its keyed generations must be stored already. A run saved again keeps its first names and time."""
        assert run.manifest is not None
        bodies = [_json(_stored(outcome)) for outcome in run.outcomes]
        sha256 = hashlib.sha256("\n".join(bodies).encode()).hexdigest()
        query = "SELECT 1 FROM stored_runs WHERE id = ? AND outcomes_sha256 = ?"
        if self.db.execute(query, (run.id, sha256)).fetchone():
            return
        examples = [outcome.example for outcome in run.outcomes]
        keep_images(images_of(run), self.folder / FOLDER)
        with self.transaction():
            self.db.execute(
                "INSERT INTO stored_runs VALUES (?, ?, ?, ?, ?, ?, ?) "
                "ON CONFLICT (id) DO UPDATE SET outcomes_sha256 = excluded.outcomes_sha256",
                (run.id, run.model, run.task, run.dataset, run.time, _json(run.manifest), sha256),
            )
            self.db.executemany(
                "INSERT OR IGNORE INTO stored_examples VALUES (?, ?, ?)",
                ((run.manifest.dataset_sha256, example.id, _json(example)) for example in examples),
            )
            self.db.execute("DELETE FROM stored_outcomes WHERE run = ?", (run.id,))
            self.db.executemany(
                "INSERT INTO stored_outcomes VALUES (?, ?, ?, ?)",
                ((run.id, position, examples[position].id, body) for position, body in enumerate(bodies)),
            )

    @_explained
    def headers(self) -> list[Run]:
        """Every run without its outcomes, oldest first."""
        return [_header(row) for row in self.db.execute(f"{_HEADER} ORDER BY time, rowid")]

    @_explained
    def find_run(self, prefix: str) -> str | None:
        """The id of the run that starts with `prefix`."""
        if len(prefix) < _SHORTEST_ID:
            return None
        query = "SELECT id FROM stored_runs WHERE substr(id, 1, ?) = ?"
        ids: list[str] = [row[0] for row in self.db.execute(query, (len(prefix), prefix))]
        if len(ids) > 1:
            raise UsageError(f"Several runs start with {prefix}: {', '.join(ids)}.")
        return ids[0] if ids else None

    @_explained
    def load_run(self, prefix: str) -> Run:
        if (run_id := self.find_run(prefix)) is None:
            raise UsageError(f"The store {self.folder} has no run {prefix!r}. `slmgate runs` lists them.")
        run = _header(self.db.execute(f"{_HEADER} WHERE id = ?", (run_id,)).fetchone())
        return replace(run, outcomes=list(self.outcomes(run)))

    def outcomes(self, run: Run) -> Iterator[Outcome]:
        """The outcomes of the run with this header, in their order. Only a few are in memory at a time."""
        assert run.manifest is not None
        for start in range(0, run.manifest.selection.n, _OUTCOMES_AT_ONCE):
            yield from self._some_outcomes(run, start, min(start + _OUTCOMES_AT_ONCE, run.manifest.selection.n))

    @_explained
    def _some_outcomes(self, run: Run, start: int, end: int) -> list[Outcome]:
        assert run.manifest is not None
        rows = self.db.execute(
            "SELECT e.body, o.body FROM stored_outcomes o "
            "CROSS JOIN stored_examples e ON e.dataset_sha256 = ? AND e.id = o.example "
            "WHERE o.run = ? AND o.position >= ? AND o.position < ? ORDER BY o.position",
            (run.manifest.dataset_sha256, run.id, start, end),
        )
        stored = [(decode_example(example), decode_outcome(body)) for example, body in rows]
        keys = {key for _, outcome in stored for key in outcome.generations if isinstance(key, str)}
        generations = self.generations(keys)
        if len(stored) != end - start or len(generations) != len(keys):
            raise StoreError(f"a part of run {run.id} is missing")
        return [restored(example, outcome, generations) for example, outcome in stored]

    @_explained
    def add_decision(self, entry: Entry, decision: Decision) -> None:
        """Stores a decision and its entry in the ledger, both or neither."""
        body = zlib.compress(msgspec.json.encode(decision), 1)
        with self.transaction():
            self.db.execute("INSERT OR IGNORE INTO stored_decisions VALUES (?, ?)", (entry.id, body))
            self.db.execute(
                "INSERT OR IGNORE INTO stored_entries VALUES (?, ?, ?, ?)",
                (entry.id, entry.time, entry.candidate_fingerprint, _json(entry)),
            )

    @_explained
    def entries(self, candidate: str | None = None) -> list[Entry]:
        """The ledger's entries, oldest first: all of them, or those of the `candidate` with this fingerprint."""
        chosen, values = ("", ()) if candidate is None else ("WHERE candidate = ?", (candidate,))
        rows = self.db.execute(f"SELECT body FROM stored_entries {chosen} ORDER BY time, rowid", values)
        return [msgspec.json.decode(body, type=Entry) for (body,) in rows]

    @_explained
    def add_failures(self, weights: str, name: str, failures: Failures) -> None:
        """Keeps the `failures` of some `weights` under a `name`, unless that is kept already."""
        self.db.execute("INSERT OR IGNORE INTO stored_failures VALUES (?, ?, ?)", (weights, name, _json(failures)))

    @_explained
    def failures(self, weights: str) -> dict[str, Failures]:
        """All that is kept on these `weights`, by name."""
        rows = self.db.execute("SELECT name, body FROM stored_failures WHERE weights = ?", (weights,))
        return {name: msgspec.json.decode(body, type=Failures) for name, body in rows}

    @contextmanager
    def migrating(self) -> Iterator[set[str]]:
        """Yields the ids of the decisions of older formats, once. The block is one transaction."""
        if not self.db.execute("SELECT 1 FROM stored_unmigrated").fetchone():
            yield set()
            return
        with self.transaction():
            yield {id for (id,) in self.db.execute("SELECT decision FROM stored_unmigrated")}
            self.db.execute("DELETE FROM stored_unmigrated")

    @_explained
    def find_decision(self, prefix: str) -> Decision | None:
        """The decision whose id starts with `prefix`."""
        query = "SELECT id, body FROM stored_decisions WHERE substr(id, 1, ?) = ?"
        found = self.db.execute(query, (len(prefix), prefix)).fetchall() if len(prefix) >= _SHORTEST_ID else []
        if len(found) > 1:
            raise UsageError(f"Several decisions start with {prefix}: {', '.join(row[0] for row in found)}.")
        return msgspec.json.decode(zlib.decompress(found[0][1]), type=Decision) if found else None


def images_of(run: Run) -> list[str]:
    """The names of the images that a `run` showed its model."""
    shots = run.manifest.prompting.fewshot if run.manifest else []
    return images_in(shots, *(outcome.example.input for outcome in run.outcomes))


def _header(row: Sequence[str]) -> Run:
    run_id, model, task, dataset, time, manifest = row
    decoded = msgspec.json.decode(manifest, type=Manifest)
    return Run(id=run_id, model=model, task=task, dataset=dataset, time=time, manifest=decoded, outcomes=[])


def _stored(outcome: Outcome) -> _StoredOutcome:
    generations = [generation.key or generation for generation in outcome.generations]
    return _StoredOutcome(
        generations, outcome.scores, outcome.extracted, outcome.reason, outcome.failure, outcome.error, outcome.counts
    )


def restored(example: Example, stored: _StoredOutcome, by_key: dict[str, Generation]) -> Outcome:
    generations = [by_key[entry] if isinstance(entry, str) else entry for entry in stored.generations]
    return Outcome(
        example,
        generations,
        stored.scores,
        stored.extracted,
        stored.reason,
        stored.failure,
        stored.error,
        stored.counts,
    )
