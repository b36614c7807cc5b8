"""The store's tables. A released migration is never edited: a change is a new one at the end."""

import sqlite3

from slmgate.errors import StoreError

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
