"""The store as plain tables for users' SQL queries.

The views are temporary, so they can gain columns with no migration, and they are all that a query may read.
"""

import sqlite3
from collections import Counter
from contextlib import closing
from typing import Any

from slmgate.errors import UsageError
from slmgate.heldout import is_revealed
from slmgate.store.store import Store

# A variant's id ends in `~KIND-HASH`, and a variant counts in no overall score.
_VARIANT_ID = "*~[a-z]*-" + "[0-9a-f]" * 6
_TOTALS = {
    "n": "count(*)",
    "errors": "count(*) - count(json_extract(body, '$.scores'))",
    "score": f"avg(json_extract(body, '$.scores.score')) FILTER (WHERE example NOT GLOB '{_VARIANT_ID}')",
}
_EXAMPLES_OF_RUNS = """
    stored_runs r CROSS JOIN stored_outcomes o ON o.run = r.id
    CROSS JOIN stored_examples e ON e.dataset_sha256 = json_extract(r.manifest, '$.dataset_sha256') AND e.id = o.example
"""
_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
_STEPS_BETWEEN_SIGNALS = 100_000


def _views() -> dict[str, str]:
    def text(value: str) -> str:
        return value if is_revealed() else f"iif(json_extract(e.body, '$.split') = 'heldout', NULL, {value})"

    def total(name: str) -> str:
        return f"(SELECT {_TOTALS[name]} FROM stored_outcomes WHERE run = r.id) AS {name}"

    # An outcome holds a generation's key or, for one that failed, the generation itself.
    def generated(key: str) -> str:
        return f"json_extract(coalesce(g.body, j.value), '$.{key}')"

    first_output = (
        "(SELECT json_extract(body, '$.text') FROM stored_generations "
        "WHERE key = json_extract(o.body, '$.generations[0]'))"
    )
    return {
        "runs": f"""
            SELECT id, model, task, dataset, time, {total("n")}, {total("errors")}, {total("score")},
                json_extract(manifest, '$.model.backend') AS backend,
                json_extract(manifest, '$.model.pinned') AS pinned,
                json_extract(manifest, '$.model.weights_sha256') AS weights_sha256,
                json_extract(manifest, '$.dataset_sha256') AS dataset_sha256, manifest
            FROM stored_runs r""",
        "outcomes": f"""
            SELECT o.run, r.model, r.task, o.example, coalesce(json_extract(e.body, '$.split'), 'dev') AS split,
                {text("json_extract(e.body, '$.input')")} AS input,
                {text("json_extract(e.body, '$.expected')")} AS expected,
                {text(first_output)} AS output,
                json_extract(o.body, '$.scores.score') AS score,
                {text("json_extract(o.body, '$.extracted')")} AS extracted,
                {text("json_extract(o.body, '$.reason')")} AS reason,
                json_extract(o.body, '$.failure') AS failure,
                {text("json_extract(o.body, '$.error')")} AS error
            FROM {_EXAMPLES_OF_RUNS}""",
        "scores": """
            SELECT o.run, o.example, j.key AS metric, j.value AS value
            FROM stored_outcomes o, json_each(o.body, '$.scores') j""",
        "slices": f"""
            SELECT o.run, o.example, j.value AS slice FROM {_EXAMPLES_OF_RUNS}, json_each(e.body, '$.slices') j""",
        "generations": f"""
            SELECT o.run, o.example, j.key AS repeat, g.key, {text("json_extract(g.body, '$.text')")} AS output,
                coalesce({generated("finish_reason")}, 'stop') AS finish_reason,
                {text(generated("tool_calls"))} AS tool_calls, {generated("prompt_tokens")} AS prompt_tokens,
                {generated("completion_tokens")} AS completion_tokens, {generated("seconds")} AS seconds
            FROM {_EXAMPLES_OF_RUNS}, json_each(o.body, '$.generations') j
            LEFT JOIN stored_generations g ON g.key = j.value""",
    }


def totals(store: Store, run_id: str) -> tuple[int, int, float | None]:
    """A run's number of examples, how many of them have no score, and the mean score of the others."""
    statement = f"SELECT {', '.join(_TOTALS.values())} FROM stored_outcomes WHERE run = ?"
    n, errors, score = store.db.execute(statement, (run_id,)).fetchone()
    return n, errors, score


def query(store: Store, statement: str) -> tuple[list[str], list[tuple[Any, ...]]]:
    """The columns and rows of one SELECT, on a connection of its own that cannot write."""
    views = _views()
    with closing(sqlite3.connect(f"{store.path.absolute().as_uri()}?mode=ro", uri=True)) as db:
        for name, select in views.items():
            db.execute(f"CREATE TEMP VIEW {name} AS {select}")
        # Run this before the authorizer is set: SQLite declares these functions' tables on first use, which is a write.
        db.execute("SELECT 1 FROM json_each('[]'), json_tree('[]')")
        db.set_authorizer(_allow)
        db.set_progress_handler(lambda: 0, _STEPS_BETWEEN_SIGNALS)  # Lets Ctrl-C end a long query.
        try:
            cursor = db.execute(statement)
            rows = cursor.fetchall()
        except sqlite3.Error as error:
            raise UsageError(f"The query fails: {error}. One SELECT may read the views {', '.join(views)}.") from None
    if cursor.description is None:
        raise UsageError("The query is empty.")
    return _distinct([column[0] for column in cursor.description]), rows


def _allow(action: int, table: str | None, column: str | None, _database: str | None, view: str | None) -> int:
    if action == sqlite3.SQLITE_READ:
        allowed = not (column and view is None and str(table).startswith("stored_"))
    else:
        allowed = action in _READING
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


def _distinct(names: list[str]) -> list[str]:
    """A join may give two columns one name; the second becomes `name:2`."""
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name}:{seen[name]}")
    return distinct
