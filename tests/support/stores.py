"""Looks into a store from outside, as it may be in use or left by a killed process."""

import sqlite3
from contextlib import closing, suppress


def stored_generations(folder):
    with suppress(sqlite3.OperationalError), closing(_connect(folder)) as db:
        return dict(db.execute("SELECT key, body FROM stored_generations"))
    return {}


def is_sound(folder):
    with closing(_connect(folder)) as db:
        return db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def _connect(folder):
    return sqlite3.connect(f"file:{folder}/store.sqlite?mode=rw", uri=True)
